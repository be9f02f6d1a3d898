"""Ways to spoil a trace or a dump. Each takes a `random.Random`, and says what it did."""

import contextlib
import io
import json
import zipfile

import numpy as np
import torch
import xxhash

from opdiff._ops import replayable
from opdiff._trace import recipes
from opdiff._trace.arguments import decode
from opdiff._trace.limits import parse_json
from opdiff._trace.schema import RECIPE

NUMBERS = [
    0,
    1,
    -1,
    2,
    3,
    7,
    64,
    -100,
    4096,
    50_000,
    1 << 20,
    1 << 27,
    2**31 - 1,
    1 << 40,
    2**63 - 1,
]
DTYPES = "bool uint8 int64 float16 float64 complex64 float8_e4m3fn uint16 bits8 uint4 qint8 strided"
ODD = [
    None, True, "", "é\ud800\x1b[2J", 0.5, -1e308, 1e9, 1 << 70, -(1 << 63), 10**400, [], [[]], {},
    [1 << 30] * 4, ["x"], float("nan"), {"float": "nan"}, {"float": "inf"}, {"tensor": 0},
    [{"tensor": 0}], {"complex": ["1", "2"]}, {"torch": "int8"}, {"device": "nowhere:9"},
    {"dict": {}}, {"object": "Thing"},
]  # fmt: skip
NAMES = [
    *sorted(replayable.EXACT | replayable.ARITHMETIC),
    "opdiff.graph", "opdiff.buffer", "opdiff.graph_outputs", "opdiff.unseen_graph", "aten.item",
    "npu.npu_fusion_attention", "aten.native_dropout", "aten.multinomial", "aten.from_file",
    "c10d.allreduce_", "", ".", "__class__.__init__",
]  # fmt: skip
TOPICS = "environment end remark doubt golden kernel source rank filter".split()  # noqa: SIM905


def spoiled_json(random, data, depth=0):
    """Changes one place, and more often a deep one."""
    if isinstance(data, dict | list) and data and random.random() < (0.85 if depth else 0.97):
        data = data.copy()
        key = random.choice(list(data) if isinstance(data, dict) else range(len(data)))
        if random.random() < 0.15:
            del data[key]
        else:
            data[key] = spoiled_json(random, data[key], depth + 1)
        return data
    if type(data) in (int, float) and random.random() < 0.7:
        return type(data)(random.choice(NUMBERS))
    if isinstance(data, list) and random.random() < 0.4:
        return data * random.choice([2, 40])
    if random.random() < 0.08:
        for _ in range(random.choice([20, 300, 450])):
            data = [data]
        return data
    return random.choice(ODD)


def bytes_of(random, data):
    data, at = bytearray(data), random.randrange(len(data))
    match random.randrange(4):
        case 0:
            return data[:at]
        case 1:
            data[at : at + 8] = random.choice(NUMBERS).to_bytes(8, "little", signed=True)
        case 2:
            data[at:at] = data[random.randrange(len(data)) :][:200]
        case _:
            for _ in range(random.choice([1, 1, 30])):
                data[random.randrange(len(data))] ^= 1 << random.randrange(8)
    return data


def _row(random, trace, name):
    return trace[name][random.randrange(len(trace[name]))]


def _op(random, trace):
    """Mostly one that is no view, since those are only passed through."""
    for _ in range(4):
        index = random.randrange(len(trace["ops"]))
        if (trace["values"]["writer"] == index).any():
            break
    return trace["ops"][index]


def cell(random, trace):
    """Often a nearby or another row's number, which passes a check of its range."""
    name = random.choice(["ops", "values"] * 3 + [n for n, t in trace.tables.items() if len(t)])
    table = trace[name]
    column = random.choice(table.dtype.names) if table.dtype.names else slice(None)
    cells, at = table[column], random.randrange(len(table))
    near = [int(cells[at]) + 1, int(cells[at]) - 1, *[int(random.choice(cells))] * 3, at, -1]
    number = random.choice([*near, random.choice(NUMBERS)])
    cells[at : None if random.random() < 0.15 else at + 1] = np.uint64(number % 2**64).astype(
        cells.dtype
    )
    return f"{name}[{at}].{column} = {number}"


def operand(random, trace):
    at = random.randrange(len(trace["operands"]))
    trace["operands"][at] = random.choice(trace["operands"][: at + 3])
    return f"operands[{at}]"


def arguments(random, trace):
    op, column = _op(random, trace), random.choice(["arguments"] * 8 + ["outcome"])
    op[column] = trace.add_string(data := spoiled_json(random, trace.json(op[column])))
    return f"{trace.string(op['name'])} {column} = {data!r:.300}"


def every_call(random, trace):
    """An argument of many ops, in ways that the reader accepts, so that the judges meet them."""
    for op in trace["ops"]:
        if random.random() < 0.4:
            data = spoiled_json(random, trace.json(op["arguments"]))
            with contextlib.suppress(ValueError, AttributeError):
                decode(list(parse_json(json.dumps(data)).values()), op["inputs"])
                op["arguments"] = trace.add_string(data)
    return "many arguments"


def every_tensor(random, trace):
    """Other ranks, sizes and dtypes that still fit their buffers."""
    for value in trace["values"]:
        if random.random() < 0.15:
            data = trace.json(value["layout"])
            shape, strides = data["shape"], data["strides"]
            changes = random.choice([
                {"shape": shape[1:], "strides": strides[1:]},
                {"shape": [], "strides": []},
                {"shape": [2, *shape], "strides": [0, *strides]},
                {"shape": [random.randint(0, size) for size in shape]},
                {"shape": shape[::-1], "strides": strides[::-1]},
                {"dtype": random.choice(["bool", "uint8", "float8_e4m3fn", "bits8", "uint4"])},
                {"skipped": "sparse"},
            ])  # fmt: skip
            trace.update(value, "layout", **changes)
    return "many layouts"


def sizes(random, trace):
    """Every number in one argument of an op becomes large."""

    def numeric(item):
        members = item if isinstance(item, list) and item else [item]
        return all(type(member) in (int, float) for member in members)

    choices = [
        (op, name, item)
        for op in trace["ops"]
        for name, item in trace.json(op["arguments"]).items()
        if numeric(item)
    ]
    if not choices:
        return "nothing"
    op, name, item = random.choice(choices)
    large = random.choice([300, 4000, 20_000, 1 << 20, 1 << 29, -(1 << 29)])
    item = [type(n)(large) for n in item] if isinstance(item, list) else type(item)(large)
    trace.update(op, "arguments", **{name: item})
    return f"{trace.string(op['name'])} {name} = {item}"


def every_name(random, trace):
    for op in trace["ops"]:
        if random.random() < 0.3:
            op["name"] = trace.add_string(random.choice(NAMES).encode())
            op["overload"] = (
                trace.add_string(b"default") if random.random() < 0.7 else op["overload"]
            )
    return "many names"


def layout(random, trace):
    value = random.choice(trace.operands(_op(random, trace)) or trace["values"])
    data, large = trace.json(value["layout"]), random.choice([3000, 1 << 14, 1 << 19, 1 << 30])
    shape, strides = data["shape"], data["strides"]
    data = random.choice([
        spoiled_json(random, data),
        spoiled_json(random, data),
        data | {"shape": [large] * len(shape), "strides": [0] * len(shape)},
        data | {"shape": [large, *shape[1:]], "strides": [0, *strides[1:]]},
        data | {"shape": [large, large, 0], "strides": [1, 1, 1]},
        data | {"shape": [large] * len(shape), "skipped": "sparse"},
        data | {"shape": shape[1:], "strides": strides[1:]},
        data | {"dtype": random.choice(DTYPES.split())},
        data | {random.choice(["conj", "neg"]): True},
    ])  # fmt: skip
    is_everywhere, old = random.random() < 0.3, value["layout"]
    value["layout"] = trace.add_string(data)
    if is_everywhere:
        trace["values"]["layout"][trace["values"]["layout"] == old] = value["layout"]
    return f"layout {'of many ' * is_everywhere}= {data!r:.300}"


def elements(random, trace):
    """Indices and counts among them must not decide what a kernel touches or allocates."""
    integers = [v["buffer"] for v in trace["values"] if b"int64" in trace.string(v["layout"])]
    pool = [b for b in integers if b >= 0] if random.random() < 0.6 else []
    if not len(trace["buffers"]):
        return "nothing"
    buffer = random.choice(pool or range(len(trace["buffers"])))
    data, number = trace.stored(buffer), random.choice(NUMBERS)
    word = number.to_bytes(8, "little", signed=True)
    at = random.randrange(max(len(data) // 8, 1)) * 8
    filled = word * len(data) if random.random() < 0.3 else data[:at] + word + data[at + 8 :]
    trace.store(buffer, filled[: len(data)])
    return f"buffer {buffer} holds {number}"


def _inputs(random, trace, wanted=b""):
    """Of up to 12 ops, one stored input each, with its layout. So that many kernels meet one."""
    found = []
    for op in trace["ops"]:
        values = trace.operands(op)[: op["inputs"]]
        if values := [
            v for v in values if v["buffer"] >= 0 and wanted in trace.string(v["layout"])
        ]:
            found.append(random.choice(values))
    return [(v, trace.json(v["layout"])) for v in random.sample(found, min(len(found), 12))]


def indices(random, trace):
    """One element or all, just or far outside what they index."""
    for value, _ in _inputs(random, trace, b"int64"):
        data = trace.stored(value["buffer"])
        numbers = np.frombuffer(data, "<i8", len(data) // 8)
        if len(numbers):
            number = random.choice([-1, -2, int(numbers.max()) % 1000 + 1, 1 << 24, -(1 << 40)])
            numbers[random.choice([slice(None), random.randrange(len(numbers))])] = number
            trace.store(value["buffer"], data)
    return "indices"


def shapes(random, trace):
    """One dimension is cut short, or is expanded, so the tensor still fits its buffer."""
    for value, data in _inputs(random, trace):
        if shape := data["shape"]:
            dim = random.randrange(len(shape))
            size = random.choice([0, 1, shape[dim] // 2, shape[dim] + 1, shape[dim] * 64])
            data["strides"][dim] *= size <= shape[dim]
            shape[dim] = size
            trace.update(value, "layout", **data)
    return "shapes"


def strides(random, trace):
    """Mostly within the buffer: overlapping, expanded or in another order."""
    for value, data in _inputs(random, trace):
        old = data["strides"]
        steps = [[random.randint(0, stride) for stride in old], [0] * len(old), [1] * len(old)]
        if random.random() < 0.05:
            steps = [random.sample(old, len(old)), [s * random.choice(NUMBERS) for s in old]]
        trace.update(value, "layout", strides=random.choice(steps))
    return "strides"


def alike(random, trace):
    """The ops of one line are spoiled in one way, so that they are still judged as a batch."""
    mutation = random.choice([every_call, every_name, every_tensor, shapes, strides, sizes])
    keys = trace["ops"][["name", "site", "arguments", "inputs", "outputs"]].tolist()
    done, firsts = mutation(random, trace), {}
    for key, op in zip(keys, trace["ops"], strict=True):
        first = firsts.setdefault(key, op)
        for column in ("name", "overload", "arguments"):
            op[column] = first[column]
        for value, model in zip(trace.operands(op), trace.operands(first), strict=True):
            value["layout"] = model["layout"]
    return f"alike: {done}"


def recipe(random, trace):
    """With a right checksum of its own, so that it is followed."""
    buffers = trace["buffers"]
    if not len(made := np.flatnonzero(buffers["base"] == RECIPE)):
        return "nothing"
    number, kind = int(random.choice(made)), random.randrange(5)
    row, data = buffers[number], trace.stored(number)
    old, rest = recipes.Recipe(*recipes.HEADER.unpack_from(data)[1:]), data[recipes.HEADER.size :]
    near = [number, number - 1, random.randrange(len(buffers)), 4, 8, random.choice(NUMBERS)]
    digest, new = (row["hash_high"], row["hash_low"]), old
    if kind < 2:
        new = old._replace(**{random.choice(old._fields): random.choice(near)})
    elif kind == 2:
        rest = bytes_of(random, rest or bytes(64))
    elif kind == 3:
        row["size"] = random.choice([row["size"] + random.choice([1, 4, 1024]), 1 << 24, *NUMBERS])
    else:  # zeros, which cost the file next to nothing
        row["size"] = size = random.choice([int(row["size"]), 1 << 24])
        new, rest = recipes.Recipe(recipes.MOSTLY_ZEROS), bytes(size // 1024 + size % 1024)
        digest = divmod(xxhash.xxh3_128_intdigest(bytes(size)), 1 << 64)
    trace.store(number, new.packed(bytes(rest)))
    row["hash_high"], row["hash_low"] = digest
    return f"buffer {number} of {row['size']} bytes is {new}, change {kind}"


def note(random, trace):
    row = _row(random, trace, "notes")
    row["content"] = trace.add_string(data := spoiled_json(random, trace.json(row["content"])))
    if random.random() < 0.3:
        row["topic"] = trace.add_string(random.choice(TOPICS).encode())
    return f"note {trace.string(row['topic'])} = {data!r:.300}"


def swell(random, trace):
    """Few bytes that many rows refer to."""
    count, kind = random.choice([3000, 60_000]), random.randrange(5)
    if kind == 0:
        first = len(trace["stacks"])
        last = trace.append("stacks", [(first + at - 1, 0) for at in range(count)])
        trace["ops"]["site"] = trace["ops"]["stack"] = last - np.arange(len(trace["ops"]))
    elif kind == 1 and len(trace["buffers"]):
        first, base = len(trace["buffers"]), _row(random, trace, "buffers").copy()
        trace.append("buffers", [(first, base["size"], base["id"], 0, 0, 0, 0)])
        trace.store(first, bytes(8))  # a patch with no runs
        chain = np.repeat(trace["buffers"][first:], count)
        chain["id"] += 1 + np.arange(count)
        chain["base"] = chain["id"] - 1
        last = trace.append("buffers", chain)
        trace["values"]["buffer"][trace["values"]["buffer"] == base["id"]] = last
    elif kind == 2:
        first = len(trace["operands"])
        trace.append("operands", np.zeros(count, "i8"))
        trace["ops"]["operands"], trace["ops"]["inputs"] = first, count - trace["ops"]["outputs"]
    elif kind == 3:
        columns = "ops.module", "ops.name", "values.label", "frames.code", "frames.file"
        table, column = random.choice(columns).split(".")
        trace[table][column] = trace.add_string(random.choice([b"a.", b"x", b" "]) * (20 * count))
    else:
        name = random.choice(["notes", "results", "ops"])
        trace.append(name, np.repeat(trace[name][-1:], count // 10))
    return f"swelling {kind} by {count}"


def rows(random, trace):
    name = random.choice(["ops", "ops", "results", "notes", *list(trace.tables)[-1:]])
    table = trace[name]
    first, second = random.randrange(len(table) + 1), random.randrange(len(table) + 1)
    if max(first, second) < len(table) and random.random() < 0.5:
        table[[first, second]] = table[[second, first]]
    else:
        trace.tables[name] = np.delete(table, slice(first, first + random.choice([1, 1000])))
    return f"rows {first} and {second} of {name}"


MILD = sizes, elements, operand  # seldom refused, so a case takes several
OF_TRACES = [
    *[cell] * 4, *[arguments] * 2, *[layout] * 2, *[sizes] * 2, *[elements] * 2, *[every_name] * 2,
    *[every_call] * 5, *[every_tensor] * 5, operand, operand, note, note, swell, rows,
    *[indices, shapes, strides] * 5, *[alike] * 5,
]  # fmt: skip


def dump(random, folder):
    """`folder` holds a dump.json. Its files may be hard links, so each is replaced, not edited."""
    tensors = sorted(folder.glob("dump_tensor_data/*"))
    name = random.choice(["dump.json"] * 6 + ["stack.json", "construct.json"])
    path = random.choice(tensors) if tensors and random.random() < 0.2 else folder / name
    data = path.read_bytes()
    path.unlink()
    if random.random() < 0.1:
        path.write_bytes(bytes_of(random, data))
    elif path.suffix == ".pt":
        path.write_bytes(_tensor_file(random, data))
    else:
        content = json.loads(data)
        entries = content.get("data", content)
        for key in random.sample(sorted(entries), min(len(entries), random.choice([1, 1, 6]))):
            entries[key] = spoiled_json(random, entries[key])
            if random.random() < 0.2:
                entries[random.choice(sorted(entries)) + random.choice(["", "9" * 30])] = entries[
                    key
                ]
        path.write_text(
            json.dumps(content if random.random() < 0.95 else spoiled_json(random, content))
        )
    return path.name


def _tensor_file(random, data):
    tensor, image = torch.load(io.BytesIO(data), weights_only=True), io.BytesIO()
    if random.random() < 0.5:
        wide = torch.zeros((), dtype=tensor.dtype).expand(random.choice([tensor.shape, (1 << 40,)]))
        torch.save(random.choice([wide, [tensor], tensor.to_sparse(), tensor.to("meta")]), image)
        return image.getvalue()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(image, "w") as new:
        for member in old.namelist():
            content, method = old.read(member), zipfile.ZIP_STORED
            if member.endswith(".pkl"):
                content = bytes(bytes_of(random, content))
            elif "/data/" in member and random.random() < 0.3:
                content, method = bytes(1 << 24), zipfile.ZIP_DEFLATED
            new.writestr(member, content, method)
    return image.getvalue()
