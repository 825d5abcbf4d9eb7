"""Fixtures for every test."""

import zlib
from unittest import mock

import numpy as np
import pytest

pytest.register_assert_rewrite("tests.support")


@pytest.fixture
def rng(request):
    """A generator seeded by the test's name, so that a test draws the same alone as in a run."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture
def kernels_at_any_size():
    """Converted PyTorch layers run on primnorm, also where that does not pay."""
    from primnorm.torch._break_even import SIZES

    with mock.patch.dict(SIZES, clear=True):
        yield


@pytest.fixture
def torch():
    from tests.support import need

    return need("torch")
