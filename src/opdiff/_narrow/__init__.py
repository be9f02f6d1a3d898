"""Recompiles pieces of a wrong graph, to find the fewest ops, the guilty one, and the stage.

Each trial cuts nodes out of the graph, and gives them copies of what eager computed. The set grows
from the wrong buffer's nodes until it fails, then shrinks by bisection and by single nodes. The
culprit makes the set's first wrong value, unless changing one node's argument, widening its result
or leaving it out makes eager give the compiled answer.
"""
