"""Lets all ranks agree to repeat a graph's collectives, which one alone must never do.

They meet in the job's store, so a rank that is not recording gets no unexpected message.
"""

import contextlib
import datetime
from collections import Counter
from typing import Any

import torch.distributed as dist

PATIENCE = datetime.timedelta(seconds=60)  # ranks may take unequal times to compile
_meetings = Counter[int]()


def all_ranks_agree() -> bool:
    """Whether every rank asks this at the same point of the job. All that ask get one answer."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return True
    try:
        groups: Any = dist.distributed_c10d._world.pg_map
        issued = sum(group._get_sequence_number_for_group() for group in groups)
        _meetings[issued] += 1
        store = dist.distributed_c10d._get_default_store()
        arrivals = f"opdiff/twin/{issued}/{_meetings[issued]}"
        is_last = store.add(arrivals, 1) == dist.get_world_size()
        if not is_last:
            with contextlib.suppress(RuntimeError):  # the time is up
                store.wait([f"{arrivals}/answer"], PATIENCE)
        return store.compare_set(f"{arrivals}/answer", "", "yes" if is_last else "no") == b"yes"
    except RuntimeError:  # a backend that does not count its collectives
        return False
