"""Encodes an op's scalar arguments and its result, once for each distinct call."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Parameter

from opdiff._capture.signatures import Signature
from opdiff._trace import schema
from opdiff._trace.arguments import encode
from opdiff._trace.writer import TraceWriter

_MOST_REMEMBERED = 1 << 16  # an optimizer's scalars are new in each step
_SCALARS = frozenset({int, float, bool, type(None)})


class Form(NamedTuple):
    """A call without its tensors. `written` are the positions of those that it writes."""

    identity: tuple[int, int, int]
    arguments: int
    written: list[int]


class Forms:
    def __init__(self, writer: TraceWriter) -> None:
        self._writer = writer
        self._forms: dict[tuple[Any, ...], Form] = {}
        self._outcomes: dict[str, int] = {}
        self.one_tensor = self.outcome({"tensor": 0}, [])

    def of(
        self, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Form, list[Tensor]]:
        tensors: list[Tensor] = []
        parts = [signature, *kwargs]
        for item in (*args, *kwargs.values()) if kwargs else args:
            kind = type(item)
            if kind is Tensor or kind is Parameter:
                tensors.append(item)
                parts.append(kind)
            elif kind in _SCALARS or (kind is list and item and type(item[0]) is int):
                parts.append(repr(item))  # 1, 1.0 and True are equal, and so are 0.0 and -0.0
            else:
                parts.append(repr(encode(item, tensors)))
        if (form := self._forms.get(key := (len(args), *parts))) is None:
            if len(self._forms) > _MOST_REMEMBERED:
                self._forms.clear()
            form = self._forms[key] = self._describe(signature, signature.bind(args, kwargs))
        return form, tensors

    def _describe(self, signature: Signature, arguments: dict[str, Any]) -> Form:
        tensors: list[Tensor] = []
        written: list[int] = []
        encoded = {}
        written_names = signature.written_names(arguments)
        for name, argument in arguments.items():
            first = len(tensors)
            encoded[name] = encode(argument, tensors)
            if name in written_names:
                written += range(first, len(tensors))
        name_and_overload = map(self._writer.string, (signature.name, signature.overload))
        identity: Any = (*name_and_overload, schema.KINDS.index(signature.kind))
        return Form(identity, self._writer.json(encoded), written)

    def outputs(self, form: Form, inputs: list[Tensor], result: Any) -> tuple[list[Tensor], int]:
        """What the op returned, then any other argument that it wrote; and that as an outcome."""
        if type(result) is Tensor and not form.written:
            return [result], self.one_tensor
        tensors: list[Tensor] = []
        returned = encode(result, tensors)
        position_of = {id(tensor): position for position, tensor in enumerate(tensors)}
        written = []
        for at in form.written:
            if id(inputs[at]) not in position_of:
                position_of[id(inputs[at])] = len(tensors)
                tensors.append(inputs[at])
            written.append([at, position_of[id(inputs[at])]])
        return tensors, self.outcome(returned, written)

    def outcome(self, returned: Any, written: list[list[int]]) -> int:
        data = {"returned": returned, "written": written}
        key = repr(data)  # several times quicker than making the JSON
        if (number := self._outcomes.get(key)) is None:
            if len(self._outcomes) > _MOST_REMEMBERED:
                self._outcomes.clear()
            number = self._outcomes[key] = self._writer.json(data)
        return number
