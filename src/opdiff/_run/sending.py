"""Packs a job for the fresh process that will run it. No file is ever pickled or unpickled."""

import io
import linecache
import marshal
import pickle
import sys
from collections import ChainMap
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, ClassVar

import cloudpickle

from opdiff._errors import OpdiffError
from opdiff._run.loading import describe_error


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle drops the file name of code, and a report needs it. Both ends run one Python."""

    dispatch_table: ClassVar[Any] = ChainMap(
        {CodeType: lambda code: (marshal.loads, (marshal.dumps(code),))},
        cloudpickle.Pickler.dispatch_table,
    )


def _is_importable(module: ModuleType) -> bool:
    """A test runner or `importlib` may have loaded it from a place that is not on the path."""
    file = Path(getattr(module, "__file__", None) or "").resolve()
    places = (Path(entry, *module.__name__.split(".")).resolve() for entry in sys.path)
    return any(file in (place.with_suffix(".py"), place / "__init__.py") for place in places)


def pack(job: object, function: object) -> bytes:
    module = sys.modules.get(getattr(function, "__module__", ""))
    is_users = module and not module.__name__.startswith(("opdiff.", "__main__", "functools"))
    by_value = module if module and is_users and not _is_importable(module) else None
    try:
        if by_value:
            cloudpickle.register_pickle_by_value(by_value)
        _Pickler(payload := io.BytesIO()).dump(job)
    except Exception as error:  # whatever the closure holds decides what pickling raises
        raise OpdiffError(f"The function cannot be sent to a fresh process: {error}") from None
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(by_value)
    # A notebook's cells have no file, and so no time of modification.
    cells = {name: e for name, e in linecache.cache.items() if len(e) == 4 and e[1] is None}
    # FX numbers the code that it generates from 0 in each process.
    cells = {name: e for name, e in cells.items() if not name.startswith("<eval_with_key>")}
    return pickle.dumps((sys.path, cells, payload.getvalue()))


def unpack(message: bytes) -> Any:
    sys.path[:], cells, payload = pickle.loads(message)
    linecache.cache.update(cells)
    try:
        return pickle.loads(payload)
    except Exception as error:
        reason = describe_error(error)
        raise OpdiffError(f"A fresh process cannot load the function: {reason}") from None
