"""Finds and loads the user's code, with clear errors where it cannot."""

import importlib
import importlib.machinery
import importlib.util
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from opdiff._errors import OpdiffError
from opdiff._sources import check_source, is_path, named_function, no_function

_MACHINERY = tuple(str(Path(file).parent) for file in (torch.__file__, Path(__file__).parent))


def describe_error(error: BaseException) -> str:
    """An error from the user's code on one line, with where it happened instead of a traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith((*_MACHINERY, "<"))]
    own = [frame for frame in own if "site-packages" not in frame.filename] or own
    where = f" ({Path(own[-1].filename).name}:{own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{where}"


def load(name: str) -> ModuleType:
    """Import a file by path, or a module by name."""
    try:
        if is_path(name):
            return _load_file(Path(name))
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(name)
    except OpdiffError:
        raise
    except (Exception, SystemExit) as error:
        raise OpdiffError(f"Importing {name} raised {describe_error(error)}") from None


def _load_file(path: Path) -> ModuleType:
    check_source(path)
    path = path.absolute()
    sys.path.insert(0, str(path.parent))
    name = f"_opdiff_{path.stem}" if path.stem in sys.modules else path.stem
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Not through cached bytecode, which misses an edit made within the same second.
    exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    return module


@dataclass(frozen=True, slots=True)
class Function:
    """`FILE.py:FUNCTION`, or `package.module:FUNCTION`."""

    file: str
    name: str

    def __str__(self) -> str:
        return f"{self.file}:{self.name}"

    def resolve(self) -> Callable[[], Any]:
        module = load(self.file)
        if not callable(function := getattr(module, self.name, None)):
            every = {name: f for name, f in vars(module).items() if type(f).__name__ == "function"}
            own = [name for name, f in every.items() if f.__module__ == module.__name__]
            raise no_function(self.file, self.name, own or every)
        return function  # type: ignore[no-any-return]


def as_function(text: str) -> Function | None:
    """None where the text names a script."""
    found = named_function(text)
    return found and Function(*found)
