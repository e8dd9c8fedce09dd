import numpy as np
import pytest

from dlaunch.state.host_memory import copy_out


@pytest.mark.parametrize("size", [0, 1, 63, 4095, 4096, 4097, 4096 + 63, 100_003])
def test_a_copy_writes_exactly_its_bytes_at_any_alignment(size):
    source = np.random.default_rng(size).integers(1, 256, size + 8, np.uint8)
    for offset in range(65):
        target, expected = np.zeros((2, size + 130), np.uint8)
        expected[offset : offset + size] = source[offset % 8 :][:size]
        copy_out(target.ctypes.data + offset, source.ctypes.data + offset % 8, size)
        assert np.array_equal(target, expected)
