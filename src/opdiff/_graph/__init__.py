"""One trace as a dataflow graph, with its leaves and its results."""
