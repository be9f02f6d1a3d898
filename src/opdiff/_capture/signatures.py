"""What the recorder needs to know about an op before it runs, worked out once per overload."""

from dataclasses import dataclass
from typing import Any

import torch

from opdiff._ops import collectives, tables
from opdiff._ops.products import PRODUCTS
from opdiff._ops.traits import functional_name

_ENUM_TYPES = ("ScalarType", "Layout", "MemoryFormat")  # their defaults read as plain integers
_TRAINING_FLAGS = ("training", "use_input_stats")


@dataclass(frozen=True, slots=True, eq=False)
class Signature:
    name: str
    overload: str = "default"
    kind: str = "op"
    parameters: tuple[str, ...] = ()
    defaults: tuple[tuple[str, Any], ...] = ()
    writes: tuple[str, ...] = ()
    views: bool = False
    allocates: bool = False
    scatters: bool = False
    seeded: bool = False
    may_draw: bool = True
    multiplies: bool = False
    is_custom: bool = False  # so it may write only a part of its outputs
    is_ordinary: bool = False  # it neither writes to an argument, nor allocates, nor draws
    is_self_contained: bool = False  # on real numbers, its kernel needs no dispatch key above it

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name, in the schema's order, with defaults filled in."""
        if not self.parameters:
            return {f"arg{place}": item for place, item in enumerate(args)} | kwargs
        given = dict(self.defaults) | dict(zip(self.parameters, args, strict=False)) | kwargs
        return {name: given[name] for name in self.parameters if name in given}

    def written_names(self, arguments: dict[str, Any]) -> tuple[str, ...]:
        undeclared = tables.UNDECLARED_WRITES.get(self.name, ())
        if undeclared and all(arguments.get(flag, True) for flag in _TRAINING_FLAGS):
            return self.writes + undeclared
        return self.writes


_known: dict[int, tuple[Signature | None, Any]] = {}  # by id, since an op is hashed in Python


def signature_of(func: Any) -> Signature | None:
    """None for an op that is not worth a record."""
    if (found := _known.get(id(func))) is None:
        found = _known[id(func)] = _describe(func), func
    return found[0]


def _describe(func: Any) -> Signature | None:
    if isinstance(func, torch._ops.HigherOrderOperator):
        return Signature(f"higher_order.{func.name()}")
    if func.namespace in tables.UNRECORDED_NAMESPACES:
        return None
    # A subclass is asked for its sizes through ops that the dispatcher itself does not know.
    if not torch._C._dispatch_has_kernel(func.name()):
        return None
    schema = func._schema
    if (name := schema.name.replace("::", ".")) in tables.UNRECORDED:
        return None
    only_metadata = torch.Tag.inplace_view in func.tags or name in (
        "aten.set_",
        "aten.record_stream",
    )
    seeded = torch.Tag.nondeterministic_seeded in func.tags
    written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    # A composite such as `to` or `reshape` may alias its input, or may return a copy.
    may_copy = func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return Signature(
        name=name,
        overload=schema.overload_name or "default",
        kind="collective" if func.namespace in collectives.NAMESPACES else "op",
        parameters=tuple(a.name for a in schema.arguments),
        defaults=tuple(
            (a.name, a.default_value)
            for a in schema.arguments
            if a.has_default_value() and not any(t in str(a.real_type) for t in _ENUM_TYPES)
        ),
        writes=() if only_metadata else tuple(written),
        views=only_metadata or (func.is_view and not may_copy),
        allocates=functional_name(name) in tables.ALLOCATIONS,
        scatters=functional_name(name) in tables.SCATTERS and written == ["self"],
        seeded=seeded,
        may_draw=seeded or func.namespace != "aten",
        multiplies=name in PRODUCTS,
        is_custom=func.namespace not in ("aten", "prims", *collectives.NAMESPACES),
        is_ordinary=func.namespace == "aten"
        and not (written or seeded or may_copy or name in tables.UNDECLARED_WRITES)
        and functional_name(name) not in tables.ALLOCATIONS,
        is_self_contained=func.namespace == "aten"
        and (func.is_view or torch.Tag.pointwise in func.tags or name in PRODUCTS),
    )
