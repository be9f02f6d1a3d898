import math

import numpy as np
import pytest

from opdiff._evidence.chunking import CHUNK, dot


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [0, 1, 8191, 8192, 8193, 20_000, CHUNK])
def test_dot_counts_every_element(size, dtype):
    left, right = np.random.default_rng(size).integers(1, 9, (2, size)).astype(dtype)
    assert dot(left, right) == math.fsum(left * right)
