import os
import random
import signal
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import xxhash
from fuzzing.cutting import cut_after
from recording_support import read_whole, recorded, run_script
from support import call_cli, trace_of

import opdiff
from opdiff._trace.log import LOG_HEADER, LOG_MAGIC
from opdiff._trace.schema import HEAP_START, TABLES

BAD = Path("bad é+.h5")
PAYLOAD = torch.arange(1100.0)


@pytest.fixture
def sound():
    """The bytes of a small trace with a patch in it, which is also at `BAD`."""
    with recorded(BAD) as run:
        x = PAYLOAD.clone()
        x[:2].fill_(7)
        torch.nn.Tanh()(x[:4])
    run.trace.close()
    return BAD.read_bytes()


def complaint():
    with pytest.raises(opdiff.TraceError) as caught, opdiff.open(BAD) as trace:
        read_whole(trace)
    assert str(caught.value).startswith(f"{BAD} ")
    return str(caught.value)


def flipped(data, position, bit=0):
    return data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :]


def foreign_hdf5():
    with h5py.File(BAD, "w") as file:
        file["weights"] = [1.0]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: None, "does not exist"),
        (BAD.touch, "is empty"),
        (BAD.mkdir, "is a folder"),
        (lambda: os.mkfifo(BAD), "is a pipe"),
        (lambda: BAD.symlink_to("nowhere"), "does not exist"),
        (lambda: BAD.write_text("hello\n" * 999), "is not an opdiff trace"),
        (lambda: BAD.write_bytes(bytes(9999)), "is not an opdiff trace"),
        (lambda: torch.save(torch.ones(1), BAD), "a torch.save file"),
        (foreign_hdf5, "is an HDF5 file, but not an opdiff trace"),
        (lambda: BAD.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda: BAD.write_bytes(LOG_HEADER.pack(LOG_MAGIC, 4)), "format 4, which is newer"),
        (lambda: BAD.write_bytes(LOG_MAGIC), "is truncated"),
    ],
)
def test_a_file_that_is_no_trace_is_named_with_the_cause(make, cause):
    make()
    assert cause in complaint()


def test_a_trace_cut_anywhere_is_reported_as_truncated(sound):
    for size in [1, 8, 47, 96, 500, *range(HEAP_START, len(sound), 997), len(sound) - 1]:
        BAD.write_bytes(sound[:size])
        assert "is truncated" in complaint()


def test_a_trace_that_is_cut_while_open_is_reported(sound):
    with opdiff.open(BAD) as trace:
        os.truncate(BAD, HEAP_START)
        with pytest.raises(opdiff.TraceError, match="truncated while it was open"):
            trace[0].inputs[0]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_mapped_tensor_that_is_cut_under_a_kernel_is_reported(threads):
    trace = opdiff.open(trace_of(torch.ones, 1 << 20))
    mapped = trace[0].output_values[0].peek()
    os.truncate(trace.path, HEAP_START)
    torch.set_num_threads(threads)
    try:
        assert mapped.sum() == 0
    finally:
        torch.set_num_threads(1)
    os.truncate(trace.path, 1 << 23)  # as `cp` over it would
    for use in (trace.verify, trace.close):
        with pytest.raises(opdiff.TraceError, match="truncated while it was open"):
            use()


@pytest.mark.parametrize("reads", [1, 2, 3])
def test_a_comparison_whose_trace_is_cut_ends_in_an_error(reads, capfd, monkeypatch):
    x = torch.randn(1 << 17)
    traces = [trace_of(lambda y: y.tanh().exp(), y) for y in (x.double(), x)]
    with cut_after(reads, traces[1], 0):
        done = call_cli(capfd, monkeypatch, "compare", *traces)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith(f"opdiff: error: {traces[1]} is damaged: it was truncated while")


FOREIGN_MAPPING = """
import mmap, torch, opdiff
with opdiff.record("ones.h5"):
    torch.ones(1 << 20)
mapped = opdiff.open("ones.h5")[0].output_values[0].peek()
with open("own", "w+b") as file:
    file.truncate(1 << 16)
    own = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    own[9999]
"""


@pytest.mark.slow
def test_a_bus_error_of_the_programs_own_still_ends_it():
    assert run_script(FOREIGN_MAPPING).returncode == -signal.SIGBUS


def test_a_newer_format_asks_for_an_upgrade(sound):
    with h5py.File(BAD, "r+") as file:
        file.attrs["version"] = 4
        del file["ops"]
    assert "has trace format 4, which is newer than this opdiff reads (up to 3)" in complaint()


def test_a_trace_without_ops_opens_and_says_so_when_ops_are_needed():
    with recorded(BAD) as run:
        pass
    assert (list(run), run.trace.steps) == ([], 0)
    with pytest.raises(opdiff.TraceError, match="holds no ops: no torch op ran"):
        run.trace.require_ops()


def external_link(file, name, data):
    with h5py.File("other.h5", "w") as other:
        other[name] = data
    file[name] = h5py.ExternalLink("other.h5", name)


def soft_link(file, name, data):
    file["moved"] = data
    file[name] = h5py.SoftLink("/moved")


def external_storage(file, name, data):
    Path("other.bin").write_bytes(data.tobytes())
    file.create_dataset(name, data.shape, data.dtype, external=[("other.bin", 0, data.nbytes)])


def virtual(file, name, data):
    layout = h5py.VirtualLayout(data.shape, data.dtype)
    layout[:] = h5py.VirtualSource("other.h5", name, data.shape)
    file.create_virtual_dataset(name, layout)


@pytest.mark.parametrize("name", ["heap", "ops"])
@pytest.mark.parametrize(
    ("replace", "cause"),
    [
        (lambda file, name, data: None, "is missing"),
        (external_link, "is a link"),
        (soft_link, "is a link"),
        (external_storage, "stored in another file"),
        (virtual, "virtual"),
        (lambda file, name, data: file.create_dataset(name, data=data, compression=1), "filtered"),
        (lambda file, name, data: file.create_group(name), "is not a dataset"),
        (lambda file, name, data: file.create_dataset(name, data=[1.0]), "wrong columns"),
        (lambda file, name, data: file.create_dataset(name, (1 << 40,), data.dtype), "more data"),
    ],
)
def test_only_plain_datasets_inside_the_file_are_read(sound, name, replace, cause):
    with h5py.File(BAD, "r+") as file:
        data = file[name][:]
        del file[name]
        replace(file, name, data)
    message = complaint()
    assert f"is damaged: /{name} " in message
    assert cause in message


@pytest.mark.parametrize("name", TABLES)
def test_a_flipped_bit_in_a_table_is_damage(sound, name):
    with h5py.File(BAD) as file:
        position = file[name].id.get_offset()
    BAD.write_bytes(flipped(sound, position))
    assert f"is damaged: the checksum of /{name} is wrong" in complaint()


def test_a_flipped_bit_in_a_tensor_is_damage_when_it_is_read_or_verified(sound):
    BAD.write_bytes(flipped(sound, sound.index(PAYLOAD.numpy().tobytes()) + 4000))
    with opdiff.open(BAD) as trace:
        for read in (lambda: trace[0].inputs[0], lambda: trace[-1].inputs[0], trace.verify):
            with pytest.raises(
                opdiff.TraceError, match=r"is damaged: the tensor bytes .* checksum"
            ):
                read()
        assert trace[-1].outputs[0].shape == (4,)


def read_or_refuse():
    try:
        with opdiff.open(BAD) as trace:
            return read_whole(trace)
    except opdiff.TraceError as error:
        assert str(BAD) in str(error)
        return None


def test_a_flipped_bit_anywhere_is_reported_or_changes_nothing(sound):
    expected, choose = read_or_refuse(), random.Random(0)
    with h5py.File(BAD) as file:
        after_heap = HEAP_START + file["heap"].size
    used = [at for at, byte in enumerate(sound) if byte and not HEAP_START <= at < after_heap]
    for position in [*range(48), *choose.sample(used, 300)]:
        BAD.write_bytes(flipped(sound, position, choose.randrange(8)))
        assert read_or_refuse() in (None, expected)


def rewrite(name, change):
    """Edits a table and corrects its checksum, as a faulty writer would."""
    with h5py.File(BAD, "r+") as file:
        table = file[name][:]
        change(table)
        file[name][:] = table
        file[name].attrs["xxh3_64"] = np.uint64(xxhash.xxh3_64_intdigest(table.tobytes()))


@pytest.mark.parametrize("name", [name for name in TABLES if name != "text"])
def test_a_wrong_number_under_a_right_checksum_raises_only_trace_error(sound, name):
    for column in TABLES[name].names or [slice(None)]:
        for number in (-2, 1, 2**31 - 1):
            BAD.write_bytes(sound)
            rewrite(
                name, lambda t, c=column, n=number: t.__setitem__(c, np.int64(n).astype(t[c].dtype))
            )
            read_or_refuse()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"shape":[1100]', b'"shape":[9100]'),
        (b'"shape":[1100]', b'"shape":[-100]'),
        (b'"shape":[1100]', b'"shape":[11,0]'),
        (b'"shape":[1100]', b'"shape":"1100"'),
        (b'{"tensor":0}', b'{"tensor":9}'),
        (b'{"tensor":0}', b'{"pickle":0}'),
        (b'"written":[[0,0]]', b'"written":[[0,7]]'),
        (b'"written":[[0,0]]', b'"written":[[0,0] '),
    ],
)
def test_malformed_json_under_a_right_checksum_is_damage(sound, old, new):
    rewrite("text", lambda text: np.copyto(text, memoryview(text.tobytes().replace(old, new))))
    assert "is damaged" in complaint()


def test_a_dtype_from_a_newer_torch_is_listed_as_skipped(sound):
    renamed = b"float32", b"float33"
    rewrite("text", lambda text: np.copyto(text, memoryview(text.tobytes().replace(*renamed))))
    with opdiff.open(BAD) as trace:
        assert trace[0].input_values[0].skipped == "dtype float33 is unknown to this torch"
