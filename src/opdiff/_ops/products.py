"""The ops whose float32 operands a device may round to fewer bits, as TF32 and HF32 do."""

from typing import Literal, NamedTuple

from opdiff._ops.tables import names

Kind = Literal["matmul", "conv"]


class Product(NamedTuple):
    """`operands` names the arguments that are multiplied. One that is only added keeps its bits."""

    kind: Kind
    operands: tuple[str, ...]


def _each(text: str, kind: Kind, *operands: str) -> dict[str, Product]:
    functional = names(text)
    return dict.fromkeys([*functional, *(f"{n}_" for n in functional)], Product(kind, operands))


PRODUCTS: dict[str, Product] = {
    **_each("mm bmm mv dot matmul", "matmul", "self", "mat2", "vec", "tensor", "other"),
    **_each("addmm _addmm_activation addmv", "matmul", "mat1", "mat2", "mat", "vec"),
    **_each("baddbmm addbmm", "matmul", "batch1", "batch2"),
    **_each("matmul_backward", "matmul", "grad", "self", "other"),
    **_each("linear", "matmul", "input", "weight"),
    **_each(
        """
        convolution convolution_backward conv1d conv2d conv3d conv_transpose1d conv_transpose2d
        conv_transpose3d
        """,
        "conv",
        "grad_output",
        "input",
        "weight",
    ),
}
