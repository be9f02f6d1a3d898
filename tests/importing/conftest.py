import functools
import shutil
import tarfile
from pathlib import Path

import pytest
from support import call_cli

from opdiff._import import import_dump


@pytest.fixture(scope="session")
def dumps(tmp_path_factory):
    """Real msProbe dumps, which `make_dumps.py` describes."""
    folder = tmp_path_factory.mktemp("dumps")
    with tarfile.open(Path(__file__).with_name("dumps.tar.xz")) as tar:
        tar.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def imported(dumps):
    @functools.cache
    def trace(name):
        options = {"rank": None, "with_tensors": True, "overwrite": False}
        (done,) = import_dump(
            dumps / name, dumps / f"{name}.h5", progress=lambda *_: None, **options
        )
        return done.path

    return trace


@pytest.fixture
def copy_of(dumps):
    """The first step of a dump, to spoil. Returns the folder that holds its dump.json."""

    def copy(name, to="dump"):
        return Path(shutil.copytree(dumps / name / "step0", Path(to, "step0"))) / "proc1"

    return copy


@pytest.fixture
def cli(capfd, monkeypatch):
    return functools.partial(call_cli, capfd, monkeypatch)
