"""Every hook into torch's compiler stack.

On each call, a graph first runs eagerly as Dynamo traced it, on copies, and the random generators
are put back. That twin is recorded as ordinary ops, so it aligns with any other trace. Then the
compiled code runs. Lines added to Inductor's Python wrapper copy each buffer after its kernel, and
no kernel changes. Backends that still call aten ops are tapped at the dispatcher. Backward is
recorded alike, from hooks on the graph's autograd node. A warm function compiles again, past the
caches, and has its old graphs back afterwards; they count towards Dynamo's recompile limit.
"""
