import errno
import io
import os
import random
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from recording_support import read_whole, recorded, run_script

import opdiff
from opdiff._trace import spool
from opdiff._trace.spool import Spool


def refusing(descriptor, data, position):
    raise OSError(errno.EINVAL, "Invalid argument")


def stopping_short(descriptor, data, position, write=os.pwrite):
    return write(descriptor, data[:4096], position)


@pytest.mark.parametrize("direct_write", [os.pwrite, refusing, stopping_short])
def test_the_file_is_what_the_writes_would_give_one_after_another(direct_write, monkeypatch):
    monkeypatch.setattr(os, "pwrite", direct_write)
    monkeypatch.setattr(spool, "_MOST_SLOTS", 2)
    draw, expected = random.Random(0), io.BytesIO()
    with io.FileIO("file", "x+") as file:
        writes = Spool(file)
        for turn in range(60):
            position = draw.randrange(8 << 20) & -draw.choice([1, 64, 4096])
            data = bytearray(draw.randbytes(draw.choice([64, 5000, 1 << 18, 300_001, 5 << 20])))
            expected.seek(position)
            expected.write(data)
            writes.write(position, data)
            data[:] = bytes(len(data))
            if turn % 20 == 19:
                writes.drain()
                assert Path("file").read_bytes() == expected.getvalue()


@pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="every write goes through the cache")
def test_a_slow_disk_gets_the_page_cache(monkeypatch):
    tried = []

    def slowly(descriptor, data, position):
        tried.append(position)
        time.sleep(0.3)
        return 0

    monkeypatch.setattr(os, "pwrite", slowly)
    with io.FileIO("file", "x+") as file:
        writes = Spool(file)
        writes.write(0, b"x" * (9 << 20))
        writes.drain()
    assert len(tried) <= 1
    assert Path("file").read_bytes() == b"x" * (9 << 20)


def test_the_program_sees_no_thread_and_may_change_a_tensor_that_is_being_written():
    before = threading.enumerate()
    with recorded() as run:
        for value in range(1, 9):
            torch.full((1 << 20,), value).numpy()[:] = 0
        assert threading.enumerate() == before
        (own := threading.Thread(target=lambda: torch.ones(1))).start()
        own.join()
    made = [op.outputs[0].unique().tolist() for op in run.trace if op.name == "aten.full"]
    assert made == [[value] for value in range(1, 9)]
    assert run.trace[-1].thread == 1


@pytest.mark.parametrize("room", [0, 20 << 20])
def test_large_tensors_of_finished_steps_survive_a_kill_and_a_full_disk(room):
    done = run_script(f"""
        import os, resource, signal, opdiff, torch

        if {room}:
            resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))
        with opdiff.record("killed.h5") as recording:
            for step in range(1, 5):
                torch.full((1 << 20,), step)
                recording.step()
            print(recording.failure, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert done.stdout.strip() == ("File too large" if room else "None")
    with opdiff.open("killed.h5") as trace:
        assert [op.outputs[0].unique().item() for op in trace] == [1, 2, 3, 4][: 2 if room else 4]
        read_whole(trace)
