from pathlib import Path

import pytest


@pytest.mark.slow
def test_torch_npu_without_cann_is_explained(run_python, tmp_path):
    Path("torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object')")
    (info := Path("torch_npu-1.0.dist-info")).mkdir()
    (info / "METADATA").write_text("Name: torch_npu\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    done = run_python("-m", "opdiff", "show", "npu.h5", path=[tmp_path])
    assert done.returncode == 2
    assert "libhccl.so" in done.stderr
    assert "TORCH_DEVICE_BACKEND_AUTOLOAD=0" in done.stderr
    assert "Traceback" not in done.stderr
