"""The processes that share a comparison under torchrun. They meet in the launcher's store."""

import array
import dataclasses
import datetime
import json
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opdiff import _findings
from opdiff._errors import OpdiffError
from opdiff._findings import Outcome
from opdiff._findings.alignment import Alignment

Outcomes = dict[int, Outcome]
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
        case ["alignment", columns]:
            vars(alignment := Alignment()).update(_decoded(columns))
            return alignment
        case [str(kind), *members]:
            items = list(map(_decoded, members))
            plain: dict[str, Any] = {"dict": dict, "list": list, "tuple": tuple}
            return plain[kind](items) if kind in plain else _CLASSES[kind](*items)
    return data


def alone(tasks: Sequence[int], judge: Callable[[Sequence[int]], Outcomes]) -> Outcomes | None:
    return judge(tasks)


def is_launched() -> bool:
    """By torchrun itself, which starts a session for each process. A child of one is not."""
    is_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    return is_torchrun and hasattr(os, "getsid") and os.getsid(0) == os.getpid()


def _meet() -> tuple[Any, int, int]:
    """The store, this process's place, and how many there are."""
    # Not at the top: some builds of torch have no distributed package.
    from torch._C._distributed_c10d import PrefixStore
    from torch.distributed.rendezvous import rendezvous

    try:
        root, place, count = next(rendezvous("env://", timeout=_PATIENCE))
    except (RuntimeError, ValueError) as error:
        raise OpdiffError(f"The processes of this comparison cannot meet: {error}") from None
    store = PrefixStore(f"opdiff/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", root)
    store.set_timeout(_PATIENCE)
    return store, place, count


def shared(tasks: Sequence[int], judge: Callable[[Sequence[int]], Outcomes]) -> Outcomes | None:
    """All outcomes in the first process, and None in the others."""
    store, place, count = _meet()
    outcomes = judge(tasks[place::count])
    if place:
        _send(store, place, outcomes)
        return None
    for sender in range(1, count):
        if isinstance(received := _receive(store, sender), str):
            raise OpdiffError(received)
        outcomes |= received
    return dict(sorted(outcomes.items()))


def give_up(error: OpdiffError) -> None:
    """Leaves it to the first process to tell the user, so that it is said once."""
    store, place, _ = _meet()
    _send(store, place, str(error))


def _send(store: Any, place: int, item: Outcomes | str) -> None:
    data = zlib.compress(json.dumps(_encoded(item)).encode(), 1)
    starts = range(0, len(data), _PIECE)
    for piece, start in enumerate(starts):
        store.set(f"{place}/{piece}", data[start : start + _PIECE])
    store.set(str(place), str(len(starts)))
    store.get(str(place))  # returns once all of it has arrived


def _receive(store: Any, place: int) -> Any:
    pieces = range(int(store.get(str(place))))
    data = b"".join(store.get(f"{place}/{piece}") for piece in pieces)
    return _decoded(json.loads(zlib.decompress(data)))
