"""A recorded job ends when the plain one would."""

from pathlib import Path

from distributed_support import torchrun

# A worker of gloo is still busy, and will need the GIL, when DDP is freed after its group.
_SCRIPT = """
import faulthandler, time
import torch, torch.distributed as dist

def lingering(state, bucket):
    time.sleep(0.2 * dist.get_rank())
    arrived = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    result = arrived.then(lambda future: future.value()[0])
    arrived.add_done_callback(lambda _: time.sleep(1))
    return result

def main():
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    model.register_comm_hook(None, lingering)
    model(torch.ones(2, 4)).sum().backward()
    faulthandler.dump_traceback_later(60, exit=True)
    dist.destroy_process_group()

main()
"""


def test_freeing_ddp_after_its_group_does_not_deadlock():
    Path("job.py").write_text(_SCRIPT)
    done = torchrun(2, "-m", "opdiff", "record", "-o", "out", "job.py")
    assert done.returncode == 0, done.stderr
