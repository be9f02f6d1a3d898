"""How much of a program a recording keeps."""

from dataclasses import dataclass

from typing_extensions import Self

from opdiff._capture.storing import parse_size
from opdiff._errors import OpdiffError
from opdiff._trace.filters import Filter, GivenNumbers, Numbers


def check_level(level: str) -> None:
    if level not in ("full", "sketch"):
        raise OpdiffError(f"Unknown level {level!r}. Use 'full' or 'sketch'.")


@dataclass(frozen=True, slots=True)
class Extent:
    """`zoom` are the ops whose tensors a sketch trace stores whole."""

    level: str = "full"
    chosen: Filter = Filter()  # noqa: RUF009
    max_size: int | None = None
    zoom: Numbers | None = None

    @classmethod
    def parse(
        cls, level: str, chosen: Filter, max_size: int | str | None, zoom: GivenNumbers = None
    ) -> Self:
        check_level(level)
        windows = Numbers.parse(zoom, "The ops to zoom in on")
        return cls("sketch" if windows else level, chosen, parse_size(max_size), windows)
