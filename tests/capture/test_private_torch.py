"""Recording leans on these private parts of torch. If one moves, this file names it."""

import inspect
import pkgutil
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from recording_support import recorded
from torch._dynamo import eval_frame

import opdiff
from opdiff._capture import stacks

PACKAGE = Path(opdiff.__file__).parent
FILES = [*PACKAGE.glob("_capture/*.py"), PACKAGE / "_devices/backend.py"]
SOURCE = "".join(file.read_text(encoding="utf-8") for file in FILES)
PRIVATE_NAMES = sorted(set(re.findall(r"\btorch(?:\.\w+)*\._[A-Za-z]\w*(?:\.\w+)*", SOURCE)))
FRAMES = [*stacks._ACTIVITIES, stacks._CHECKPOINT, stacks._MODULE_CALL]


@pytest.mark.parametrize("name", PRIVATE_NAMES)
def test_torch_still_has_the_private_name(name):
    pkgutil.resolve_name(name)


@pytest.mark.parametrize("name", ["_cdata", "_is_view", "_is_zerotensor"])
def test_a_tensor_still_has_the_private_attribute(name):
    assert hasattr(torch.ones(1), name)


@pytest.mark.parametrize(("file", "function"), FRAMES)
def test_a_function_that_is_looked_for_on_stacks_still_exists(file, function):
    package = torch if file.startswith("torch/") else opdiff
    source = (Path(package.__file__).parent.parent / file).read_text(encoding="utf-8")
    assert f"def {function}(" in source


def test_dynamo_still_asks_for_its_callback_on_every_call():
    assert "_callback_from_stance(callback)" in inspect.getsource(eval_frame._TorchDynamoContext)


def test_an_autograd_node_still_takes_the_next_sequence_number():
    number = torch._C._autograd._get_sequence_nr()
    assert torch.ones(1, requires_grad=True).sin().grad_fn._sequence_nr() == number


def test_a_storage_still_keeps_one_python_object_and_one_address():
    x = torch.ones(2)
    x.untyped_storage().mark = address = x.untyped_storage()._cdata
    assert x[1].untyped_storage().mark == x[1].untyped_storage()._cdata == address


def test_sharing_with_numpy_still_makes_a_storage_unresizable():
    x = torch.ones(2)
    x.numpy()
    assert not x.untyped_storage().resizable()


def test_a_recording_leaves_nothing_attached():
    def attachments():
        return (
            threading.Thread.start,
            ThreadPoolExecutor.submit,
            eval_frame._callback_from_stance,
            torch._C._len_torch_dispatch_stack(),
            len(torch.nn.modules.module._global_forward_hooks),
        )

    before = attachments()
    with pytest.raises(KeyError), recorded():
        raise KeyError
    assert attachments() == before
