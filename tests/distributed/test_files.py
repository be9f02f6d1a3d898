"""Which file each rank records to. Ranks never coordinate, so one process can play each in turn."""

from pathlib import Path

import pytest
import torch
from support import call_cli

import opdiff


@pytest.fixture
def become(monkeypatch):
    def become(rank, size, launch="first"):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(size))
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", f"{launch}/attempt_0/{rank}/error.json")

    return become


def record(path, **options):
    with opdiff.record(path, **options) as recording:
        torch.ones(2).sin()
    return recording.path


def job(become, path, size, launch="first", **options):
    for rank in range(size):
        become(rank, size, launch)
        record(path, **options)


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.parametrize("folder", ["out", "runs/lr0.001", "run1"])
def test_each_rank_gets_a_file(become, folder):
    job(become, folder, 2)
    assert names(folder) == ["rank0.h5", "rank1.h5"]


@pytest.mark.parametrize("name", ["rank{}.h5", "{}/run.trace", "out_rank{}"])
def test_a_program_that_names_each_ranks_file_gets_that_file(become, name):
    for rank in range(2):
        become(rank, 2)
        assert record(name.format(rank)) == Path(name.format(rank))
        assert Path(name.format(rank)).is_file()


def test_one_files_name_on_every_rank_is_warned_of(become):
    become(0, 2)
    record("run.h5")
    become(1, 2)
    with pytest.warns(match="a folder"), pytest.raises(opdiff.OpdiffError, match="already exists"):
        record("run.h5")


def test_the_command_always_makes_a_folder(become, capfd, monkeypatch):
    Path("script.py").write_text("import torch\ntorch.ones(2).sin()\n")
    Path("taken").write_text("mine")
    become(1, 2)
    assert call_cli(capfd, monkeypatch, "record", "-o", "run.h5", "script.py").returncode == 0
    assert names("run.h5") == ["rank1.h5"]
    refused = call_cli(capfd, monkeypatch, "record", "-o", "taken", "--overwrite", "script.py")
    assert refused.returncode == 2 and "taken is a file" in refused.stderr
    assert Path("taken").read_text() == "mine"


def test_an_earlier_job_is_replaced_only_on_request_and_then_wholly(become):
    job(become, "out", 3)
    Path("out/notes.txt").write_text("mine")
    for size in (2, 3):
        with pytest.raises(opdiff.OpdiffError, match="already exists"):
            job(become, "out", size, "second")
    job(become, "out", 2, "second", overwrite=True)
    assert names("out") == ["notes.txt", "rank0.h5", "rank1.h5"]
    assert opdiff.compare("out", "out").verdict == "match"


def test_files_of_different_launches_are_not_mixed(become):
    job(become, "out", 2)
    become(0, 2, "second")
    record("out", overwrite=True)
    with pytest.raises(opdiff.TraceError, match="come from different launches"):
        opdiff.compare("out", "out")


def test_jobs_of_different_sizes_are_refused(become):
    job(become, "two", 2)
    job(become, "three", 3)
    with pytest.raises(opdiff.OpdiffError, match=r"job of 2 ranks.*one of 3"):
        opdiff.compare("two", "three")
