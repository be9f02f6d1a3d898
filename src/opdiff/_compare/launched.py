"""The processes that share a comparison under torchrun. They meet in the launcher's store."""

import array
import base64
import dataclasses
import datetime
import functools
import io
import json
import os
import zlib
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import numpy as np

from opdiff import _findings
from opdiff._errors import OpdiffError
from opdiff._findings.alignment import Alignment

_PIECE = 1 << 22  # the store refuses a value over 8 MiB
_PATIENCE = datetime.timedelta(days=7)  # the launcher ends the job if a process dies
_CLASSES: dict[str, Any] = {
    kind.__name__: kind
    for kind in vars(_findings).values()
    if isinstance(kind, type) and dataclasses.is_dataclass(kind)
}


def _encoded(item: Any) -> Any:
    """As JSON, which unlike a pickle can build nothing but findings."""
    if item is None or isinstance(item, int | float | str):
        return item
    if isinstance(item, complex):
        return ["complex", item.real, item.imag]
    if isinstance(item, array.array):
        return ["array", item.typecode, item.tolist()]
    if isinstance(item, np.ndarray):
        np.save(saved := io.BytesIO(), item, allow_pickle=False)
        return ["table", base64.b64encode(saved.getvalue()).decode()]
    if isinstance(item, Alignment):
        return ["alignment", _encoded(vars(item))]
    if type(item).__name__ in _CLASSES:
        fields = dataclasses.fields(item)
        return [type(item).__name__, *(_encoded(getattr(item, field.name)) for field in fields)]
    if isinstance(item, Mapping):
        return ["dict", *map(_encoded, item.items())]
    if isinstance(item, Sequence):
        return ["list" if isinstance(item, list) else "tuple", *map(_encoded, item)]
    return str(item)


def _decoded(data: Any) -> Any:
    match data:
        case ["complex", real, imaginary]:
            return complex(real, imaginary)
        case ["array", code, numbers]:
            return array.array(code, numbers)
        case ["table", text]:
            return np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False)
        case ["alignment", columns]:
            vars(alignment := Alignment()).update(_decoded(columns))
            return alignment
        case [str(kind), *members]:
            items = list(map(_decoded, members))
            plain: dict[str, Any] = {"dict": dict, "list": list, "tuple": tuple}
            return plain[kind](items) if kind in plain else _CLASSES[kind](*items)
    return data


def is_launched() -> bool:
    """By torchrun itself, which starts a session for each process. A child of one is not."""
    is_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    return is_torchrun and hasattr(os, "getsid") and os.getsid(0) == os.getpid()


class Helped(Exception):
    """This process has done its share, and the first one goes on alone."""


class Launched:
    """An executor. Each process takes every so many tasks, and the first gathers the answers."""

    def __init__(self) -> None:
        self.place, self._count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._sent = 0

    def map(self, work: Callable[[int], Any], costs: Sequence[float]) -> Generator[Any, None, None]:
        """Raises `Helped` in all processes but the first."""
        if self.place:
            for task in range(self.place, len(costs), self._count):
                self._send([work(task)])
            raise Helped
        for task in range(len(costs)):
            turn, sender = divmod(task, self._count)
            if isinstance(answer := self._receive(sender, turn) if sender else [work(task)], str):
                raise OpdiffError(answer)
            yield answer[0]

    def give_up(self, error: OpdiffError) -> None:
        """Leaves it to the first process to tell the user, so that it is said once."""
        self._send(str(error))

    @functools.cached_property
    def _store(self) -> Any:
        # Not at the top: some builds of torch have no distributed package.
        from torch._C._distributed_c10d import PrefixStore
        from torch.distributed.rendezvous import rendezvous

        try:
            root, _, _ = next(rendezvous("env://", timeout=_PATIENCE))
        except (RuntimeError, ValueError) as error:
            raise OpdiffError(f"The processes of this comparison cannot meet: {error}") from None
        store = PrefixStore(f"opdiff/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", root)
        store.set_timeout(_PATIENCE)
        return store

    def _send(self, item: list[Any] | str) -> None:
        key, data = f"{self.place}/{self._sent}", json.dumps(_encoded(item)).encode()
        starts = range(0, len(data := zlib.compress(data, 1)), _PIECE)
        for piece, start in enumerate(starts):
            self._store.set(f"{key}/{piece}", data[start : start + _PIECE])
        self._store.set(key, str(len(starts)))
        self._store.get(key)  # returns once all of it has arrived
        self._sent += 1

    def _receive(self, sender: int, turn: int) -> Any:
        pieces = range(int(self._store.get(key := f"{sender}/{turn}")))
        data = b"".join(self._store.get(f"{key}/{piece}") for piece in pieces)
        for piece in pieces:
            self._store.delete_key(f"{key}/{piece}")
        return _decoded(json.loads(zlib.decompress(data)))
