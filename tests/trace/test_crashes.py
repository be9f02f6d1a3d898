import resource
import signal
from pathlib import Path

import h5py
import pytest
import torch
from recording_support import read_whole, recorded, run_script

import opdiff
from opdiff._trace.schema import HEAP_START


def totals(trace):
    return [(op.step, op.outputs[0].sum().item()) for op in trace]


def test_kill_9_keeps_every_finished_step_and_a_forked_child_harms_nothing():
    done = run_script("""
        import os, signal, sys, opdiff, torch

        with opdiff.record("forked.h5"):
            torch.ones(2)
            reader, writer = os.pipe()
            if not (child := os.fork()):
                os.read(reader, 1)
                torch.zeros(1 << 20)
                sys.exit()
            torch.full((2,), 2)
        os.write(writer, b"!")
        assert os.waitpid(child, 0)[1] == 0

        with opdiff.record("killed.h5") as recording:
            for step in range(3):
                torch.full((10,), step)
                recording.step()
            torch.ones(2)
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    assert done.returncode == -signal.SIGKILL, done.stderr
    with opdiff.open("forked.h5") as trace:
        assert (totals(trace), trace.ended_early) == ([(0, 2), (0, 4)], None)
    killed = Path("killed.h5")
    before = killed.read_bytes(), killed.stat().st_mtime_ns
    with opdiff.open(killed) as trace:
        assert totals(trace) == [(0, 0), (1, 10), (2, 20)]
        assert "killed" in trace.ended_early
        assert trace[2].source.code == "torch.full((10,), step)"
        read_whole(trace)
    assert (killed.read_bytes(), killed.stat().st_mtime_ns) == before


def test_a_recording_that_is_never_ended_ends_with_the_program_and_costs_it_no_output():
    done = run_script("""
        import opdiff, torch

        opdiff.record("open.h5").__enter__()
        log = open("log.txt", "w")
        log.write(str(torch.ones(1 << 20).shape[0]))
    """)
    assert (done.returncode, done.stderr, Path("log.txt").read_text()) == (0, "", "1048576")
    with opdiff.open("open.h5") as trace:
        assert (totals(trace), trace.ended_early) == ([(0, 1 << 20)], None)


def test_a_running_trace_can_be_read_and_is_not_changed_by_it():
    with recorded() as run:
        torch.ones(2)
        run.step()
        before = run.path.read_bytes()
        running = opdiff.open(run.path)
        assert (len(running), run.path.read_bytes()) == (1, before)
        torch.zeros(2)
    assert "still being recorded" in running.ended_early
    assert totals(running) == [(0, 2)]
    assert totals(run.trace) == [(0, 2), (1, 0)]


def record_onto_disk_of(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with opdiff.record("run.h5", overwrite=True) as recording:
            finished = 0
            for step in range(10):
                result = torch.full((10_000,), step)
                recording.step()
                finished += recording.failure is None
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result[0] == 9
    return recording, finished


@pytest.mark.parametrize("share", [0.05, 0.3, 0.7, 0.999])
def test_a_full_disk_keeps_every_finished_step_and_the_program_runs_on(share):
    record_onto_disk_of(1 << 30)
    size = int(Path("run.h5").stat().st_size * share)
    with pytest.warns(RuntimeWarning, match="opdiff stopped recording: File too large"):
        recording, finished = record_onto_disk_of(size)
    assert recording.failure == "File too large"
    assert finished == {0.05: 0, 0.3: 2, 0.7: 7, 0.999: 10}[share]
    with opdiff.open("run.h5") as trace:
        assert totals(trace) == [(step, step * 10_000) for step in range(finished)]


def test_a_disk_that_is_full_from_the_start_is_a_clear_error():
    with pytest.raises(opdiff.OpdiffError, match=r"run\.h5 cannot be written: File too large"):
        record_onto_disk_of(0)
    assert not Path("run.h5").exists()


@pytest.fixture
def log():
    """The bytes of a trace of three steps, before and after it was sealed."""
    with recorded() as run:
        for step in range(3):
            torch.full((100,), step)
            run.step()
        unsealed = run.path.read_bytes()
    return unsealed, run.path.read_bytes()


def test_a_log_cut_anywhere_gives_its_whole_steps(log):
    counts = []
    for size in [*range(HEAP_START, len(log[0]), 97), len(log[0])]:
        Path("cut.h5").write_bytes(log[0][:size])
        with opdiff.open("cut.h5") as trace:
            assert totals(trace) == [(step, step * 100) for step in range(len(trace))]
            counts.append(len(trace))
    assert counts == sorted(counts)
    assert set(counts) == {0, 1, 2, 3}


def test_a_kill_just_before_the_seals_last_write_loses_nothing(log):
    unsealed, sealed = log
    Path("almost.h5").write_bytes(unsealed[:HEAP_START] + sealed[HEAP_START:])
    assert not h5py.is_hdf5("almost.h5")
    with opdiff.open("almost.h5") as trace:
        assert (len(trace), trace.ended_early) == (3, None)


def test_damage_in_the_middle_of_a_log_is_not_mistaken_for_its_end(log):
    Path("bad.h5").write_bytes(log[0].replace(b"aten.full", b"aten.fall"))
    with pytest.raises(opdiff.TraceError, match=r"bad\.h5 is damaged: a block of its log"):
        opdiff.open("bad.h5")


def test_an_interrupt_while_an_op_is_stored_keeps_every_finished_step():
    class Interrupting(torch.Tensor):
        def untyped_storage(self):
            raise KeyboardInterrupt

    x = torch.ones(1).as_subclass(Interrupting)
    stopped = pytest.warns(RuntimeWarning, match="stopped recording: KeyboardInterrupt")
    with stopped, pytest.raises(KeyboardInterrupt), recorded() as run:
        torch.ones(2)
        run.step()
        x.neg()
    assert totals(run.trace) == [(0, 2)]
    assert run.trace.ended_early
