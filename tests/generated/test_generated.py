"""The short run."""

import zlib

import pytest

from tests.generated import differential, models
from tests.support import slow_but_for


@pytest.mark.parametrize("examples", slow_but_for([4], [4, 12]))
@pytest.mark.parametrize("name", models.recipes_by_function())
def test_drawn_calls(name, examples):
    differential.run(name, zlib.crc32(f"{name} {examples}".encode()), examples, inputs=6)
