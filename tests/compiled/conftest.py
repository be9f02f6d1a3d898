import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_compiler(tmp_path_factory, monkeypatch):
    """Generated C++ is shared between the tests, since building it is what takes time."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    # Inductor keeps its precompiled headers under the temporary folder.
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.getbasetemp()))
    torch.compiler.reset()
