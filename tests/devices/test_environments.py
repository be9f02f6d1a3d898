import torch
from faults import planted, scaled
from support import trace_of

import opdiff


def test_a_setting_is_shown_where_it_bears_on_the_finding(monkeypatch):
    def program(eps):
        torch.nn.functional.layer_norm(torch.randn(4, 8).tanh(), [8], eps=eps)

    reference = trace_of(program, 1e-5)
    monkeypatch.setenv("MKL_CBWR", "COMPATIBLE")
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    fault = opdiff.compare(reference, trace_of(program, 1e-5, fault=planted("tanh", scaled(0.01))))
    assert "MKL_CBWR COMPATIBLE against unset" in " ".join(str(fault).split())
    assert "TF32" not in str(fault)  # tanh multiplies no matrices
    argument = opdiff.compare(reference, trace_of(program, 0.1))
    assert "environment differs" not in str(argument)
    assert argument.to_dict()["environment_differences"]["NVIDIA_TF32_OVERRIDE"] == [None, "0"]
