"""Refuses a bad argument before torch is imported, which takes seconds."""

import os
from collections.abc import Iterable
from pathlib import Path

from opdiff._devices.spelling import words_of
from opdiff._errors import OpdiffError
from opdiff._ops.registry import check_tolerances
from opdiff._sources import check_source, named_function


def check_arguments(
    *,
    traces: Iterable[Path] = (),
    programs: Iterable[str] = (),
    targets: Iterable[str | None] = (),
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:  # the first process speaks for all, once they have met
        return
    check_tolerances(rtol, atol)
    for path in traces:
        try:
            path.stat()
        except FileNotFoundError:
            raise OpdiffError(f"{path} does not exist.") from None
        except OSError:  # opening it will say more
            continue
    for program in programs:
        if named_function(program) is None and program.endswith(".py"):
            check_source(Path(program))
    for target in filter(None, targets):
        words_of(target)
