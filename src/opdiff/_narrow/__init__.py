"""Recompiles pieces of a wrong graph, to find the fewest ops, the guilty one, and the stage."""
