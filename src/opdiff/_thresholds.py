"""The numbers that verdicts turn on. Those of a kernel's rounding budget are in `_check`.

Distances are relative L2 unless a comment says otherwise.
"""

# The same program

# Twins this close are one program. It leaves room for a constant that is held in float32.
SAME_PROGRAM = 1e-6
# Of a result that is mostly its input, as a weight is after a step, this share of the change. It
# leaves room for where an optimizer puts its epsilon.
SAME_CHANGE = 1e-4
# Where only an argument or data differs, no constant needs room. float64's noise is far below.
SAME_CALL = 1e-10
# A few elements that differ by less than this share of their tensor do not set programs apart.
NEGLIGIBLE = 1e-9
# Two float64 numbers this close are one quantity. Any looser, and large tensors collide by chance.
SAME_NUMBER = 1e-11
# Beside the largest result of its kind, one this small is zero in exact arithmetic.
ZERO = 1e-12
# A twin that went on from recorded values may be off by this many times their own error.
BLUR = 4

# Harmless rounding

# Results further apart than this are ruined, whether or not one line is to blame.
RUINED = 0.25
# From this gap on, a line is blamed if it gives `DOMINANT` times what all the others do.
NOTICEABLE = 0.01
DOMINANT = 4

# Ops that cannot be replayed, and sketches

# Values further apart than this are not one quantity with noise on it.
RELATED = 0.3
# From one generator state, draws further apart than this come from another algorithm.
UNRELATED = 0.5
# How much an op of which nothing is known may magnify the difference of its inputs.
AMPLIFICATION = 16
# A rewrite that is undone makes a gap fall at once, while a fault is only slowly diluted.
# A residual stream dilutes at once too, so a sum must do far more.
FALL, FALL_IN_A_SUM = 8, 1000

# A job against a single process

# Recorded values this close may be one quantity, even in 16 bits. That only chooses what the twins
# compare and which line is named, and never makes a match.
ALIKE = 0.05
