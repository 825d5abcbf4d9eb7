"""The short run."""

import zlib

import pytest

from tests.generated import differential, models


@pytest.mark.parametrize("name", models.recipes_by_function())
def test_drawn_calls(name):
    differential.run(name, seed=zlib.crc32(name.encode()), examples=4, inputs=6)
