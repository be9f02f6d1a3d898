"""`opdiff import`: layouts, and dumps that are damaged or not what they claim."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest
import torch

import opdiff
from opdiff._import import files

TANH = "Torch.tanh.0.forward"
TENSOR = f"dump_tensor_data/{TANH}.output.0.pt"


def edit(folder, change):
    dump = json.loads((folder / "dump.json").read_text())
    change(dump)
    (folder / "dump.json").write_text(json.dumps(dump))


def editing_output(**changes):
    return lambda folder: edit(folder, lambda d: d["data"][TANH]["output"][0].update(changes))


def linking(name):
    def spoil(folder):
        shutil.move(folder / name, "elsewhere")
        (folder / name).symlink_to(Path("elsewhere").resolve())

    return spoil


def writing(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def saving(item):
    return lambda folder: torch.save(item, folder / TENSOR)


def a_pipe(folder):
    (folder / "dump.json").unlink()
    os.mkfifo(folder / "dump.json")


def inflating(folder):
    with zipfile.ZipFile(folder / TENSOR, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(archive.namelist()[0].replace("data.pkl", "more"), bytes(1 << 20))


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("code ran",)


SPOILED = {
    "cut short": (writing("dump.json", b'{"data": {'), "not valid JSON"),
    "not text": (writing("dump.json", b"\xff\xfe\x00"), "not valid JSON"),
    "deep": (writing("dump.json", b"[" * 100_000), "not valid JSON"),
    "a list": (writing("dump.json", b"[]"), "JSON object"),
    "no data": (writing("dump.json", b"{}"), "no `data`"),
    "no dump.json": (lambda folder: (folder / "dump.json").unlink(), "No such file"),
    "bad stack": (writing("stack.json", b'{"0": 1}'), "malformed entry"),
    "empty": (lambda f: edit(f, lambda d: d.update(data={})), "holds no call"),
    "mindspore": (lambda f: edit(f, lambda d: d.update(framework="mindspore")), "Only PyTorch"),
    "other task": (lambda f: edit(f, lambda d: d.update(task="structure")), "'structure'"),
    "bad entry": (lambda f: edit(f, lambda d: d["data"].update({TANH: 3})), TANH),
    "bad name": (lambda f: edit(f, lambda d: d["data"].update(x={})), "neither an API's"),
    "bad shape": (editing_output(shape=[-1]), "not a list of sizes"),
    "huge shape": (editing_output(shape=[1 << 40] * 3), "too large"),
    "bad statistic": (editing_output(Max="high"), TANH),
    "parent path": (editing_output(data_name="../dump.json"), "outside its folder"),
    "absolute path": (editing_output(data_name="/elsewhere.pt"), "outside its folder"),
    "linked json": (linking("dump.json"), "is a link"),
    "linked tensor": (linking(TENSOR), "is a link"),
    "linked tensors": (linking("dump_tensor_data"), "is a link"),
    "linked process": (linking(""), "is a link"),
    "pipe": (a_pipe, "not a regular file"),
    "damaged tensor": (writing(TENSOR, b"PK"), "--statistics"),
    "code": (saving(RunsCode()), "more than a plain tensor"),
    "not a tensor": (saving([1]), "more than a plain tensor"),
    "expanded": (saving(torch.ones(1).expand(1 << 30)), "more than a plain tensor"),
    "inflating": (inflating, "is damaged"),
    "other shape": (saving(torch.ones(3)), "different runs"),
    "two processes": (lambda folder: folder.with_name("proc2").mkdir(), "2 processes"),
}


@pytest.mark.parametrize("case", SPOILED)
def test_a_bad_dump_is_an_error_and_the_old_trace_stays(cli, copy_of, case):
    spoil, message = SPOILED[case]
    spoil(copy_of("tensor-L1"))
    Path("old.h5").write_text("precious")
    done = cli("import", "dump", "-o", "old.h5", "--overwrite")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert Path("old.h5").read_text() == "precious"
    assert {path.name for path in Path().iterdir()} <= {"dump", "old.h5", "elsewhere"}


def test_a_file_past_the_limit_is_not_read(cli, copy_of):
    os.truncate(copy_of("statistics-L1") / "dump.json", files.LARGEST_JSON + 1)
    assert "larger than 512 MiB" in cli("import", "dump", "-o", "run.h5").stderr


@pytest.mark.parametrize(("dump", "message"), [("gone", "does not exist"), (".", "not an msProbe")])
def test_a_folder_that_is_no_dump(cli, dump, message):
    done = cli("import", dump, "-o", "run.h5")
    assert done.returncode == 2
    assert message in done.stderr


def test_nothing_is_replaced_unasked(cli, copy_of):
    folder = copy_of("statistics-L1")
    done = cli("import", "dump", "-o", "run.h5")
    assert done.stdout.startswith("Imported 29 ops in 1 step to run.h5")
    assert "--overwrite" in cli("import", "dump", "-o", "run.h5").stderr
    assert cli("import", "dump", "-o", "run.h5", "--overwrite").returncode == 0
    assert cli("import", "dump", "-o", folder / "dump.json", "--overwrite").returncode == 2


def test_a_bom_and_crlf_change_nothing(cli, copy_of):
    folder = copy_of("statistics-mix")
    cli("import", "dump", "-o", "plain.h5")
    for file in folder.glob("*.json"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    cli("import", "dump", "-o", "windows.h5")
    assert Path("plain.h5").read_bytes() == Path("windows.h5").read_bytes()


def test_stacks_and_modules_are_optional(cli, copy_of):
    folder = copy_of("statistics-mix")
    (folder / "stack.json").unlink()
    (folder / "construct.json").unlink()
    cli("import", folder, "-o", "run.h5")
    with opdiff.open("run.h5") as trace:
        assert (trace[0].name, trace[0].source, trace[0].module) == ("aten.embedding", None, "")


def test_a_missing_tensor_falls_back_on_its_statistics(cli, copy_of):
    copy_of("tensor-L1", "reference")
    (copy_of("tensor-L1-noise-tanh") / TENSOR).unlink()
    cli("import", "reference", "-o", "reference.h5")
    assert "no file in the dump" in cli("import", "dump", "-o", "run.h5").stdout
    culprit = opdiff.compare("reference.h5", "run.h5").culprit
    assert (culprit.op, culprit.cause) == ("aten.tanh", "tolerance")


def test_statistics_flag_reads_no_tensor(cli, copy_of):
    (copy_of("tensor-L1") / TENSOR).write_bytes(b"")
    assert cli("import", "dump", "-o", "run.h5", "--statistics").returncode == 0
    with opdiff.open("run.h5") as trace:
        assert all(tensor is None for op in trace for tensor in op.outputs)
    assert "dumped statistics" in cli("show", "run.h5", "--op", "1").stdout


def test_steps_are_in_numeric_order_and_count_from_zero(cli, dumps):
    for old, new in (("step0", "step9"), ("step1", "step10")):
        shutil.copytree(dumps / "statistics-L1" / old, Path("dump", new))
    assert "In the dump they are 9, 10." in cli("import", "dump", "-o", "run.h5").stdout
    with opdiff.open("run.h5") as trace:
        assert {op.step for op in trace} == {0, 1}


def test_each_rank_gets_a_trace(cli, dumps):
    dump = dumps / "statistics-L1-ranks"
    assert cli("import", dump, "-o", "ranks").returncode == 0
    assert sorted(path.name for path in Path("ranks").iterdir()) == ["rank0.h5", "rank1.h5"]
    assert opdiff.compare("ranks/rank0.h5", "ranks/rank1.h5").culprit.op == "aten.tanh"
    cli("import", dump, "-o", "one.h5", "--rank", "1")
    assert Path("one.h5").read_bytes() == Path("ranks/rank1.h5").read_bytes()
    assert "Its ranks: 0, 1." in cli("import", dump, "-o", "two.h5", "--rank", "2").stderr
    assert "give -o a folder" in cli("import", dump, "-o", "one.h5", "--overwrite").stderr
