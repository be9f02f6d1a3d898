import threading

import pytest
import torch

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    torch.manual_seed(0)
    # Reports name the threads that were running, and transformers leaves some from earlier tests.
    running = threading.enumerate
    stale = set(running()) - {threading.current_thread()}
    monkeypatch.setattr(threading, "enumerate", lambda: [t for t in running() if t not in stale])


@pytest.fixture
def inductor(_isolated, tmp_path_factory, monkeypatch):
    """Generated C++ is shared between the tests, since building it is what takes time."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    # Inductor keeps its precompiled headers under the temporary folder.
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.getbasetemp()))
