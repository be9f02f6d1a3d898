"""Which op was held against which, and what came of each row."""

from array import array

import numpy as np
from typing_extensions import Self

from opdiff._trace.schema import Table

UNJUDGED, COMPARED, IDENTICAL = "", "compared", "identical"
UNPAIRED = "unpaired"


class Alignment:
    """Columns, since there may be millions of rows. A side that has no op in a row holds -1.

    A row's state is a position in `states`: one of the first three above, or why it was skipped.
    """

    def __init__(self) -> None:
        self.reference, self.candidate, self.state = array("i"), array("i"), array("i")
        self.states = {UNJUDGED: 0, COMPARED: 1, IDENTICAL: 2}
        self.ratings = array("d")  # triples: row, own error, budget

    @classmethod
    def of(cls, reference: Table, candidate: Table) -> Self:
        made = cls()
        made.reference.frombytes(reference.astype(np.intc).tobytes())
        made.candidate.frombytes(candidate.astype(np.intc).tobytes())
        made.state.frombytes(np.zeros(len(candidate), np.intc).tobytes())
        return made

    def __len__(self) -> int:
        return len(self.state)

    def settle(self, rows: int | slice | Table, state: str) -> None:
        np.frombuffer(self.state, np.intc)[rows] = self.states.setdefault(state, len(self.states))

    def are(self, *states: str) -> Table:
        """For each row, whether it is in one of these states."""
        return np.isin(self.state, [self.states.get(state, -1) for state in states])

    def rate(self, rows: Table, errors: Table, budgets: Table) -> None:
        """Rows whose op was replayed, but has no `Difference` to say so."""
        triples = np.stack([rows, errors, budgets], 1)
        self.ratings.frombytes(triples[~np.isnan(errors)].astype(np.float64).tobytes())
