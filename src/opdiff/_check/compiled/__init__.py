"""Holds compiled code to its eager twin.

A buffer is matched to a twin's value by line, module, size and content. The ops since the last
right buffers are rerun in float64, exactly and with noise wherever an op may round. A value is
right if it lies about as near to the exact rerun, or to eager, as the noisy reruns do. It then
replaces the twin's value, so errors do not pile up. A buffer that looks wrong may be a step inside
a decomposed op: it counts only if the compiled code went on from it, and no output made it good.
"""
