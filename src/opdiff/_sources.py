"""What can be told of the user's code without running it, and so without importing torch."""

import ast
import importlib.util
import os
import re
import symtable
from collections.abc import Iterable, Iterator
from pathlib import Path

from opdiff._errors import OpdiffError

_MAKES_NAMES = re.compile(r"import\s*\*|__getattr__|\b(globals|locals|vars|exec|setattr)\s*\(")


def check_source(path: Path) -> None:
    """Before anything is written or started."""
    try:
        source = path.read_bytes()
    except FileNotFoundError:
        raise OpdiffError(f"{path} does not exist.") from None
    except OSError as error:
        raise OpdiffError(f"{path} cannot be read: {error.strerror}.") from None
    if source.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise OpdiffError(f"{path} is saved as UTF-16, which Python cannot run. Save it as UTF-8.")
    if path.suffix == ".ipynb" or b"\0" in source:
        raise OpdiffError(f"{path} is not a Python script.")
    try:
        compile(source, str(path), "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise OpdiffError(f"{path} is not valid Python: {error}.") from None


def is_path(name: str) -> bool:
    return name.endswith(".py") or not all(part.isidentifier() for part in name.split("."))


def named_function(text: str) -> tuple[str, str] | None:
    """The file or module, and the name, of `FILE.py:FUNCTION`. None where it names a script."""
    file, colon, name = text.rpartition(":")
    if not (colon and name.isidentifier()) or os.path.isfile(text):  # noqa: PTH113
        return None
    if is_path(file):
        check_source(Path(file))
        _check_defined(file, name)
    return file, name


def no_function(file: str, name: str, others: Iterable[str]) -> OpdiffError:
    return OpdiffError(f"{file} has no function {name!r}. It has: {', '.join(others) or 'none'}.")


def _check_defined(file: str, name: str) -> None:
    """Otherwise the other side would be recorded first."""
    source = importlib.util.decode_source(Path(file).read_bytes())
    module = symtable.symtable(source, file, "exec")
    if name not in _bound(module) and not _MAKES_NAMES.search(source):
        body = ast.parse(source).body
        raise no_function(file, name, (n.name for n in body if isinstance(n, ast.FunctionDef)))


def _bound(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if symbol.is_global() and (symbol.is_assigned() or symbol.is_imported()):
            yield symbol.get_name()
    for child in table.get_children():
        yield from _bound(child)
