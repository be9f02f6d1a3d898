import pytest
from distributed_support import recorded, single_process


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """One pair of processes records them all. A rerun checks that recording changed no bit."""
    scenarios = {}
    for style in ("ddp", "fsdp", "tp"):
        scenarios |= {style: {}, f"{style}-again": {"is_rerun": True}}
        scenarios[f"{style}-fault"] = {"fault": "gelu"}
    scenarios |= {
        "ddp-gradients": {"variant": "no_step"},
        "ddp-summed": {"variant": "no_step sum_hook"},
        "ddp-adam": {"variant": "adam"},
        "tp-data": {"variant": "adam other_data"},
        "ddp-hook": {"variant": "hook small_buckets", "is_rerun": True},
        "collectives": {"is_rerun": True},
        "collectives-float64": {"dtype": "float64"},
        "collectives-max": {"variant": "max"},
        "collectives-odd": {"variant": "max_on_one"},
        "collectives-early": {"fault": "tanh"},
        "collectives-wrong": {"fault": "allreduce_"},
        "collectives-filtered": {"filters": {"ranks": [0]}},
        "collectives-sketch": {"level": "sketch"},
        "collectives-sketch64": {"level": "sketch", "dtype": "float64"},
        "collectives-sketchearly": {"level": "sketch", "fault": "tanh"},
        "collectives-sketchwrong": {"level": "sketch", "fault": "allreduce_"},
        "late_rank": {},
        "late_rank-impatient": {"variant": "impatient"},
        "pipeline": {},
        "pipeline-both": {"fault": "softplus", "variant": "other_beta"},
        "ddp-killed": {"variant": "killed"},
    }
    folder = recorded(tmp_path_factory.mktemp("ranks"), 2, scenarios, fails=True)
    single_process(folder / "single.h5")
    return folder
