"""Fixtures for every test."""

import zlib

import numpy as np
import pytest

pytest.register_assert_rewrite("tests.support")


@pytest.fixture
def rng(request):
    """A generator seeded by the test's name, so that a test draws the same alone as in a run."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture
def torch():
    from tests.support import need

    return need("torch")
