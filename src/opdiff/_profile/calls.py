"""The call that is profiled: a model, its arguments and a target, repeatable from one state."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from opdiff._capture.compiled import dynamo
from opdiff._devices.backend import backend_of
from opdiff._devices.targets import Target, parse_target
from opdiff._errors import OpdiffError
from opdiff._profile.state import Snapshot
from opdiff._run.compiling import Compiling
from opdiff._run.loading import describe_error
from opdiff._run.models import Built, as_tuple, moved


@dataclass(frozen=True, slots=True)
class Call:
    """With no target, the model runs as and where it is."""

    built: Built
    target: Target | None = None
    method: str = "forward"
    compiling: Compiling = Compiling()  # noqa: RUF009
    no_grad: bool = False

    def roots(self) -> dict[str, nn.Module]:
        """The model under the name "", or for a function, the modules that it refers to."""
        model = self.built.model
        if isinstance(owner := getattr(inspect.unwrap(model), "__self__", model), nn.Module):
            return {"": owner}
        named = _referred_to(model) | self.built.kwargs
        named |= {f"args[{at}]": item for at, item in enumerate(self.built.args)}
        return {name: item for name, item in named.items() if isinstance(item, nn.Module)}

    def entry(self) -> Callable[..., Any]:
        entry: Any = self.built.model
        if self.method != "forward":
            entry = getattr(entry, self.method, None)
        if not callable(entry):
            kind = type(self.built.model).__name__
            raise OpdiffError(f"{kind} has no method {self.method!r}.")
        compiled = self.compiling.compile(entry, self.target) if self.target else None
        return entry if compiled is None else compiled


def _referred_to(function: Any) -> dict[str, Any]:
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        given = {f"partial[{at}]": item for at, item in enumerate(function.args)}
        called = getattr(function.func, "__self__", function.func)
        return {"partial": called} | _referred_to(function.func) | given | function.keywords
    if not inspect.isfunction(function):
        return dict(getattr(getattr(function, "__self__", function), "__dict__", {}))
    with contextlib.suppress(ValueError):  # a cell that is still empty
        found = inspect.getclosurevars(function)
        return {**found.globals, **found.nonlocals}
    return {}


class Runner:
    """Runs a call again and again. `rewind` first, so that each run is the same."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._entry = call.entry()
        self.roots = call.roots()
        self._snapshot = Snapshot(list(self.roots.values()), (call.built.args, call.built.kwargs))
        self.accelerators = self._snapshot.accelerators
        if not self.accelerators and call.target and call.target.device().type != "cpu":
            self.accelerators = [call.target.device()]
        self.device = next(iter(self.accelerators), torch.device("cpu"))
        self.label = str(call.target or self.device)
        self._arguments = call.built.args, call.built.kwargs

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._snapshot.restore)
            if self._call.no_grad:
                stack.enter_context(torch.no_grad())
            if self._call.target:
                stack.enter_context(self._call.target.settings())
            if self._call.compiling.eager:
                stack.enter_context(dynamo.running_eagerly())
            yield

    def rewind(self) -> None:
        self._snapshot.rewind()
        built = self._call.built
        own: dict[int, Tensor] = {}
        self._arguments = (
            tuple(_cut_loose(item, own) for item in built.args),
            {name: _cut_loose(item, own) for name, item in built.kwargs.items()},
        )
        self.synchronize()

    def run(self) -> Any:
        target, (args, kwargs) = self._call.target, self._arguments
        with target.autocast() if target else contextlib.nullcontext():
            return self._entry(*args, **kwargs)

    def synchronize(self) -> None:
        for device in self.accelerators:
            backend_of(device).synchronize()


def _cut_loose(item: Any, own: dict[int, Tensor]) -> Any:
    """An argument with a history gets a new one, so that the caller's graph stays untouched."""
    if not (isinstance(item, Tensor) and item.grad_fn):
        return item
    if id(item) not in own:
        own[id(item)] = item.detach().requires_grad_().clone()
    return own[id(item)]


def parse_targets(targets: str | Sequence[str]) -> list[tuple[Target, Compiling]]:
    """Beside a compiled target, a plain one means eager, whatever the model asks for."""
    parsed = [parse_target(text) for text in ([targets] if isinstance(targets, str) else targets)]
    if len(parsed) > 2:
        raise OpdiffError(f"A profile takes one target or two, not {len(parsed)}.")
    is_either = any(target.backend for target in parsed)
    return [(target, Compiling(eager=is_either and not target.backend)) for target in parsed]


def calls_of(
    model: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None,
    method: str,
    targets: str | Sequence[str],
) -> Iterator[Call]:
    """For the Python forms. One at a time, since each target may hold a copy of the model."""
    if not (callable(model) or method != "forward"):
        raise OpdiffError(f"Pass a module or a function to profile, not a {type(model).__name__}.")
    if isinstance(args, Mapping) and kwargs is None:
        args, kwargs = (), args
    built = Built(model, () if args is None else as_tuple(args), dict(kwargs or {}))
    if not targets:
        yield Call(built, None, method)
    for target, compiling in parse_targets(targets):
        yield Call(_copy_on(built, target), target, method, compiling)


def _copy_on(built: Built, target: Target) -> Built:
    device = target.device()
    loose = {
        id(leaf): leaf.detach().requires_grad_()
        for leaf in tree_leaves((built.args, built.kwargs))
        if isinstance(leaf, Tensor) and leaf.grad_fn  # which deepcopy refuses
    }
    try:
        return moved(copy.deepcopy(built, loose), target, device)
    except (RuntimeError, TypeError) as error:
        raise OpdiffError(f"Copying the model to {target} raised {describe_error(error)}") from None


def check_count(name: str, count: object, least: int) -> None:
    if not (isinstance(count, int) and count >= least):
        raise OpdiffError(f"{name} must be a whole number, {least} or more, not {count!r}.")


def check_choice(name: str, choice: str, choices: Mapping[str, Any]) -> None:
    if choice not in choices:
        raise OpdiffError(f"Unknown {name} {choice!r}. Choose from {', '.join(choices)}.")
