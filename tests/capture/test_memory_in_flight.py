"""A storage that a collective fills while another part of it is being recorded."""

import torch
from xxhash import xxh3_128_intdigest

from opdiff._capture.memory import Memory


def test_stored_bytes_are_those_that_were_hashed():
    flat, stored = torch.zeros(64), []

    class OvertakenWriter:
        def buffer(self, data, digest):
            flat[32:] = 1  # the backend's thread delivers now
            stored.append((xxh3_128_intdigest(data), digest))
            return 0

    memory = Memory(0, flat.nbytes, None, None)
    memory.writes_under_way = 1
    memory.store(flat[:32], OvertakenWriter())
    ((written, declared),) = stored
    assert written == declared
