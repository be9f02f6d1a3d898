"""The mistakes that can be made in one expression. Each rule yields its replacements."""

import ast
import copy
from dataclasses import dataclass

OPERATORS = {
    ast.Add: [ast.Sub, ast.Mult],
    ast.Sub: [ast.Add],
    ast.Mult: [ast.Div, ast.Add],
    ast.Div: [ast.Mult],
    ast.FloorDiv: [ast.Div, ast.Mod],
    ast.Pow: [ast.Mult],
    ast.MatMult: [ast.Mult],
}
COMPARISONS = {
    ast.Lt: [ast.LtE, ast.Gt],
    ast.LtE: [ast.Lt, ast.GtE],
    ast.Gt: [ast.GtE, ast.Lt],
    ast.GtE: [ast.Gt, ast.LtE],
    ast.Eq: [ast.NotEq],
    ast.NotEq: [ast.Eq, ast.GtE],
}
SIBLINGS = [
    ("sum", "mean"),
    ("amax", "amin", "mean"),
    ("min", "max"),
    ("sigmoid", "tanh"),
    ("erf", "tanh"),
    ("silu", "gelu", "relu"),
    ("SiLU", "GELU"),
    ("logsigmoid", "softplus"),
    ("softmax", "log_softmax"),
    ("logsumexp", "amax"),
    ("tril", "triu"),
    ("sin", "cos"),
    ("sqrt", "rsqrt"),
    ("exp", "exp2", "expm1"),
    ("log", "log2", "log1p"),
    ("square", "abs"),
    ("var", "std"),
    ("zeros", "ones"),
    ("zeros_like", "ones_like"),
    ("new_zeros", "new_ones"),
    ("add_", "sub_", "copy_"),
    ("mul_", "div_"),
    ("addcdiv_", "addcmul_"),
    ("index_add", "index_copy"),
    ("mse_loss", "l1_loss", "smooth_l1_loss"),
    ("LayerNorm", "RMSNorm"),
    ("eval", "train"),
]
# Any variable could stand for any other, and such mutants would outnumber all the rest.
NEAREST_VARIABLES = 2


@dataclass(frozen=True)
class Site:
    """An expression, where it stands, and the variables bound before it, latest first."""

    node: ast.expr
    parent: ast.AST
    variables: tuple[str, ...]
    attributes: tuple[str, ...]
    is_index: bool
    has_backward: bool


def _with(node, **fields):
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _parsed(text):
    return ast.parse(text, mode="eval").body


def number(node):
    """The value of a numeric literal, sign included, or None."""
    match node:
        case ast.Constant(value=value) if type(value) in (int, float):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=value)):
            return -value
    return None


def operator(site):
    if isinstance(site.node, ast.BinOp):
        for other in OPERATORS.get(type(site.node.op), []):
            yield _with(site.node, op=other())


def operands(site):
    match site.node:
        case ast.BinOp(left=left, right=right, op=op) if not isinstance(op, ast.Add | ast.Mult):
            yield _with(site.node, left=right, right=left)
        case ast.Call(args=[*rest, first, second]):
            yield _with(site.node, args=[*rest, second, first])
        case ast.List(elts=[first, second]) | ast.Tuple(elts=[first, second]):
            yield _with(site.node, elts=[second, first])


def comparison(site):
    if isinstance(site.node, ast.Compare):
        for other in COMPARISONS.get(type(site.node.ops[0]), []):
            yield _with(site.node, ops=[other(), *site.node.ops[1:]])


def slight_constant(site):
    """Both changes are near or under bfloat16's rounding, and far over float32's."""
    value = number(site.node)
    in_arithmetic = isinstance(site.parent, ast.BinOp) and not site.is_index
    if isinstance(value, float) or (value is not None and in_arithmetic):
        for change in (0.01, -0.001):
            yield _parsed(repr(float(f"{value * (1 - change) if value else change:.9g}")))


def gross_constant(site):
    value = number(site.node)
    if isinstance(value, float):
        for other in (value / 2, value * 10) if value else (1.0,):
            yield _parsed(repr(float(f"{other:.9g}")))
    elif isinstance(site.node, ast.Constant) and isinstance(site.node.value, bool):
        yield ast.Constant(not site.node.value)


def off_by_one(site):
    """Every integer (dims, sizes, bounds), and whatever else is an index or a bound."""
    value = number(site.node)
    if isinstance(value, int):
        yield from (_parsed(repr(value + step)) for step in (1, -1))
    elif site.is_index and isinstance(site.node, ast.Name | ast.Subscript):
        yield from (ast.BinOp(site.node, op, ast.Constant(1)) for op in (ast.Add(), ast.Sub()))


def slice_side(site):
    if isinstance(site.node, ast.Slice) and (site.node.lower is None) != (site.node.upper is None):
        yield _with(site.node, lower=site.node.upper, upper=site.node.lower)


def drop_term(site):
    if isinstance(site.node, ast.BinOp):
        yield from (site.node.left, site.node.right)


def drop_negation(site):
    if isinstance(site.node, ast.UnaryOp):
        yield site.node.operand


def drop_call(site):
    node = site.node
    if isinstance(node, ast.Attribute) and node.attr in ("T", "mT"):
        yield node.value
    elif isinstance(node, ast.Call) and isinstance(site.parent, ast.Expr):
        yield ast.Constant(None)
    elif isinstance(node, ast.Call):
        owner = getattr(node.func, "value", None)
        is_method = owner and ast.unparse(owner) not in ("torch", "F", "nn", "math", "self")
        yield from [owner] if is_method else node.args[:1]


def drop_keyword(site):
    for keyword in getattr(site.node, "keywords", []):
        yield _with(site.node, keywords=[k for k in site.node.keywords if k is not keyword])


def sibling(site):
    if isinstance(site.node, ast.Call):
        function = site.node.func
        field = "attr" if isinstance(function, ast.Attribute) else "id"
        for family in SIBLINGS:
            if getattr(function, field, None) in family:
                for name in family:
                    yield _with(site.node, func=_with(function, **{field: name}))


def variable(site):
    match site.node:
        case ast.Name(id=name) if name in site.variables:
            for other in _nearest(name, site.variables):
                yield _with(site.node, id=other)
        case ast.Attribute(value=ast.Name(id="self"), attr=name) if name in site.attributes:
            for other in _nearest(name, site.attributes):
                yield _with(site.node, attr=other)


def _nearest(name, names):
    """Variables that are bound together tend to have one shape, so that the mutant runs."""
    others = [other for other in names if other != name]
    others.sort(key=lambda other: abs(names.index(other) - names.index(name)))
    return others[:NEAREST_VARIABLES]


def detach(site):
    is_value = isinstance(site.node, ast.Name | ast.Call | ast.BinOp)
    if site.has_backward and is_value and isinstance(site.parent, ast.BinOp | ast.Assign):
        yield ast.Call(ast.Attribute(site.node, "detach", ast.Load()), [], [])


RULES = [
    operator,
    operands,
    comparison,
    slight_constant,
    gross_constant,
    off_by_one,
    slice_side,
    drop_term,
    drop_negation,
    drop_call,
    drop_keyword,
    sibling,
    variable,
    detach,
]
