"""Turns a dump into one trace per rank. Nothing is replaced until every rank has been read."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from opdiff._errors import OpdiffError
from opdiff._import.calls import read_calls
from opdiff._import.files import Steps, find_ranks
from opdiff._import.writing import StepWriter
from opdiff._trace.schema import FIRST_STEP, IMPORTED_FROM
from opdiff._trace.writer import TraceWriter, check_destination

_OF_STATISTICS = (
    "An msProbe dump of statistics holds only each tensor's maximum, minimum, mean and norm. They "
    "cannot show swapped or transposed elements, a few wrong ones, or which side is wrong."
)
_OF_EVERY_DUMP = (
    "An msProbe dump leaves ops out: often views, casts and the optimizer, and in backward all "
    "but the last node of each call. A fault there shows only at a later op, if at all."
)


class Imported(NamedTuple):
    path: Path
    ops: int
    steps: int
    remarks: list[str]


def import_dump(
    dump: Path,
    output: Path,
    *,
    rank: int | None,
    with_tensors: bool,
    overwrite: bool,
    progress: Callable[[str, int, int], None],
) -> list[Imported]:
    """With several ranks, `output` is a folder."""
    try:
        plan = _plan(dump, output, rank, overwrite)
        output.parent.mkdir(parents=True, exist_ok=True)
        beside = output if output.is_dir() else output.parent
        with tempfile.TemporaryDirectory(prefix=".opdiff-", dir=beside) as scratch:
            drafts = {
                path: _convert(steps, Path(scratch, path.name), with_tensors, progress)
                for path, steps in plan.items()
            }
            for path, draft in drafts.items():
                path.parent.mkdir(exist_ok=True)
                draft.path.replace(path)
    except OSError as error:
        raise OpdiffError(f"{error.filename or output}: {error.strerror}.") from None
    return [draft._replace(path=path) for path, draft in drafts.items()]


def _plan(dump: Path, output: Path, rank: int | None, overwrite: bool) -> dict[Path, Steps]:
    ranks = find_ranks(dump)
    if rank is not None:
        if rank not in ranks:
            held = ", ".join(map(str, sorted(r for r in ranks if r is not None))) or "none"
            raise OpdiffError(f"{dump} has no rank {rank}. Its ranks: {held}.")
        ranks = {rank: ranks[rank]}
    plan = {output / f"rank{r}.h5" if len(ranks) > 1 else output: s for r, s in ranks.items()}
    if len(ranks) > 1 and output.exists() and not output.is_dir():
        raise OpdiffError(f"{dump} has {len(ranks)} ranks: give -o a folder, or choose a --rank.")
    for path in plan:
        check_destination(path, overwrite)
        if path.suffix in (".json", ".pt", ".py"):
            raise OpdiffError(f"{path} is no name for a trace. Give -o one such as run.h5.")
    return plan


def _convert(
    steps: Steps, path: Path, with_tensors: bool, progress: Callable[[str, int, int], None]
) -> Imported:
    writer = TraceWriter(path, overwrite=False)
    try:
        written = StepWriter(writer, with_tensors)
        numbers: list[int] = []
        for done, (number, folder) in enumerate(steps.items()):
            progress("Importing steps", done, len(steps))
            written.write(folder, read_calls(folder))
            if written.steps > len(numbers):
                numbers.append(number)
        if not numbers:
            raise OpdiffError(
                f"{folder / 'dump.json'} holds no call with a tensor output. Check msProbe's "
                "`scope`, `list` and `data_mode`, and that the program called debugger.stop()."
            )
        remarks = _remarks(written, numbers)
        writer.note("environment", {IMPORTED_FROM: "msProbe", FIRST_STEP: numbers[0]})
        for text in remarks:
            writer.note("remark", {"text": text})
        writer.finish(None)
    finally:
        writer.abandon()
    return Imported(path, writer.op_count, len(numbers), remarks)


def _remarks(written: StepWriter, numbers: list[int]) -> list[str]:
    remarks = [_OF_EVERY_DUMP] if written.tensors else [_OF_STATISTICS, _OF_EVERY_DUMP]
    if written.missing or (written.tensors and written.summarised):
        remarks.append(
            f"Tensors with no file in the dump, of which only statistics are compared: "
            f"{written.summarised:,} of {written.summarised + written.tensors:,}."
        )
    if numbers != list(range(len(numbers))):
        listed = ", ".join(map(str, numbers[:8])) + ", ..." * (len(numbers) > 8)
        remarks.append(f"Steps count from 0 here. In the dump they are {listed}.")
    return remarks
