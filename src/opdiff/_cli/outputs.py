"""The files that `--json`, `--html` and `--csv` ask for."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from opdiff._cli.terminal import print_file
from opdiff._destinations import check_destination, write_text
from opdiff._errors import OpdiffError

if TYPE_CHECKING:
    from opdiff._report import Report

HtmlFile = Annotated[
    Path | None,
    Option("--html", metavar="FILE", help="Also write the report as one self-contained web page."),
]
CsvFile = Annotated[
    Path | None,
    Option("--csv", metavar="FILE", help="Also write every op as a row for a spreadsheet."),
]
_STANDARD_OUTPUT = Path("-")


class Outputs:
    """A comparison can take minutes, so this finds out first whether its files can be written."""

    def __init__(self, coming: Path | None = None, **paths: Path | None) -> None:
        self._paths = {kind: path for kind, path in paths.items() if path is not None}
        taken: dict[str, str] = {}
        for kind, path in self._paths.items():
            if path != _STANDARD_OUTPUT:
                check_destination(path, kind, coming)
            if (first := taken.setdefault(os.path.realpath(path), kind)) != kind:
                raise OpdiffError(f"--{first} and --{kind} both name {path}. Give each its own.")

    @property
    def takes_standard_output(self) -> bool:
        return _STANDARD_OUTPUT in self._paths.values()

    def write(self, report: "Report") -> None:
        """One that fails does not cost the others."""
        from opdiff._report.report import as_text

        failures = []
        for kind, path in self._paths.items():
            try:
                if path == _STANDARD_OUTPUT:
                    print_file(as_text(report, kind))
                else:
                    write_text(path, kind, as_text(report, kind))
            except OpdiffError as error:
                failures.append(str(error))
        if failures:
            raise OpdiffError(" ".join(failures))
