"""Which op was held against which, and what came of each row."""

import math
from array import array

UNJUDGED, COMPARED, IDENTICAL = "", "compared", "identical"


class Alignment:
    """Columns, since there may be millions of rows. A side that has no op in a row holds -1.

    A row's state is a position in `states`: one of the three above, or why it was skipped.
    """

    def __init__(self) -> None:
        self.reference, self.candidate, self.state = array("i"), array("i"), array("i")
        self.states = {UNJUDGED: 0, COMPARED: 1, IDENTICAL: 2}
        self.ratings = array("d")  # triples: row, own error, budget

    def __len__(self) -> int:
        return len(self.state)

    def add(self, reference: int | None, candidate: int | None) -> None:
        self.reference.append(-1 if reference is None else reference)
        self.candidate.append(-1 if candidate is None else candidate)
        self.state.append(0)

    def compared(self, position: int, state: str = COMPARED) -> None:
        """`position` counts rows from 1."""
        if position:
            self.state[position - 1] = self.states[state]

    def skipped(self, reason: str) -> None:
        """Of the last row. Skips that are counted after the walk leave a judged row as it is."""
        if self.state and not self.state[-1]:
            self.state[-1] = self.states.setdefault(reason, len(self.states))

    def rated(self, error: float | None, budget: float | None) -> None:
        """Of the last row, where its op was replayed but has no `Difference` to say so."""
        if error is not None:
            self.ratings.extend((len(self) - 1, error, math.nan if budget is None else budget))
