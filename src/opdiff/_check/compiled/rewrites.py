"""Which values of a rewritten graph are past rounding, or a tolerance, from the original's."""

from collections.abc import Sequence

from opdiff._check.compiled.distances import (
    THOROUGH,
    against_eager,
    is_plainly_equal,
    measure,
    probe,
)
from opdiff._check.compiled.inspection import Inspection
from opdiff._evidence.metrics import Tolerance
from opdiff._graph.calls import Sighting


def wrong_among(
    inspection: Inspection, sightings: Sequence[Sighting], tolerance: Tolerance
) -> list[bool]:
    """Those that cannot be judged count as right: ask `why_not_judged` about them."""
    wrong, doubtful = set(), []
    for sighting in sightings:
        twin, seen, _ = sighting
        if (twin.shape, twin.dtype) != (seen.shape, seen.dtype):
            wrong.add(sighting)
        elif seen.skipped or not twin.numel or inspection.why_not_judged(twin):
            continue
        elif tolerance.is_given:
            wrong |= {sighting} if against_eager(sighting, tolerance).share_off else set()
        elif not is_plainly_equal(twin, sighting):
            doubtful.append(sighting)
    parts = inspection.parts_behind(*(sighting.twin for sighting in doubtful))
    wrong.update(each.sighting for each in probe(measure(doubtful, parts, {}), THOROUGH))
    return [sighting in wrong for sighting in sightings]
