import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import tqdm
from recording_support import bits, read_whole, recorded
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

barrier = threading.Barrier(2, timeout=60)


@torch.library.custom_op("capture_tests::fill_and_wait", mutates_args=["target"])
def fill_and_wait(target: torch.Tensor) -> None:
    target.fill_(1)
    barrier.wait()
    barrier.wait()


def run_threads(*functions):
    threads = [threading.Thread(target=function) for function in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def test_each_new_thread_is_recorded_in_its_own_order_with_its_own_modules():
    def work(model):
        x = torch.ones(2)
        for _ in range(20):
            barrier.wait()
            x = model(x)

    first, second = nn.Sequential(nn.Tanh()), nn.Sequential(nn.Identity(), nn.Sigmoid())
    with recorded() as run:
        run_threads(lambda: work(first), lambda: work(second))
    for thread, expected in enumerate([("aten.tanh", "0"), ("aten.sigmoid", "1")], 1):
        ops = [op for op in run if op.thread == thread]
        assert [(op.name, op.module) for op in ops[1:]] == [expected] * 20
        assert [op.input_values[0].writer for op in ops[1:]] == [op.index for op in ops[:-1]]


def test_pool_tasks_are_numbered_in_the_order_they_were_submitted():
    with recorded() as run, ThreadPoolExecutor(3) as pool:
        list(pool.map(torch.ones, range(12)))
    assert len({op.thread for op in run}) == 12
    ordered = sorted(run, key=lambda op: op.thread)
    assert [op.arguments["size"] for op in ordered] == [[size] for size in range(12)]


def test_a_thread_that_was_already_running_is_reported_and_not_recorded():
    with ThreadPoolExecutor(1, thread_name_prefix="early") as pool:
        pool.submit(int).result()
        with recorded() as run:
            pool.submit(torch.zeros, 1).result()
            torch.ones(1)
    assert run.names == ["aten.ones"]
    assert "early_0" in run.trace.unrecorded_threads


def test_a_progress_bar_is_no_unrecorded_thread():
    with tqdm.tqdm(file=io.StringIO()) as bar, recorded() as run:
        assert bar.monitor.is_alive()
        torch.ones(1)
    assert bar.monitor.name not in run.trace.unrecorded_threads


def test_a_thread_that_outlives_the_recording_goes_on_unrecorded():
    with ThreadPoolExecutor(1) as pool:
        with recorded() as run:
            pool.submit(torch.ones, 1).result()
        before = run.path.read_bytes()
        assert pool.submit(torch.zeros, 1).result().tolist() == [0]
    assert run.path.read_bytes() == before


def test_backward_finds_forward_ops_that_ran_on_other_threads():
    x, parts = torch.ones(2, requires_grad=True), []

    def first():
        parts.append(x.tanh())

    def second():
        parts.append(x.sigmoid())

    with recorded() as run:
        run_threads(first, second)
        torch.stack(parts).sum().backward()
    assert run.only("aten.tanh_backward").source.code == "parts.append(x.tanh())"
    assert run.only("aten.sigmoid_backward").source.code == "parts.append(x.sigmoid())"


def test_a_write_under_way_on_another_thread_is_no_outside_write():
    def meanwhile():
        barrier.wait()
        shared[1].fill_(2)
        barrier.wait()

    with recorded() as run:
        shared = torch.zeros(2, 2000)
        run_threads(lambda: fill_and_wait(shared[0]), meanwhile)
        shared.sum()
    assert {op.kind for op in run} == {"op"}
    assert bits(run[-1].inputs[0]) == bits(shared)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("method", "persistent"), [("fork", False), ("fork", True), ("spawn", True)]
)
def test_data_loader_workers_are_not_recorded_and_their_batches_are(method, persistent):
    data = torch.randn(6, 3)
    loader = DataLoader(
        TensorDataset(data),
        batch_size=2,
        num_workers=1,
        multiprocessing_context=method,
        persistent_workers=persistent,
    )
    with recorded() as run:
        for _ in range(2):
            for (batch,) in loader:
                batch.tanh()
    ops = run.named("aten.tanh")
    assert [bits(op.inputs[0]) for op in ops] == [bits(part) for part in data.split(2)] * 2
    assert {op.input_values[0].writer for op in ops} == {None}
    assert not {"aten.stack", "aten.cat", "opdiff.opaque_write"} & set(run.names)
    before = run.path.read_bytes()
    assert len(list(loader)) == 3
    del loader
    assert run.path.read_bytes() == before
    read_whole(run.trace)
