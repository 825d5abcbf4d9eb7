"""Blocked results equal oneDNN's, byte for byte.

oneDNN may need a newer libstdc++ than the one that NumPy has already loaded, so it runs in a
child process: this file, as a script.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import primnorm as pn
from tests.support import BF16, F32, I8, U8, assert_same_bits, missing_peer, sample

# Shape, source tag, destination tag, source dtype, destination dtype
CASES = [
    ((2, 19, 5, 7), "nchw", "nChw8c", F32, F32),
    ((2, 35, 5, 7), "nchw", "nChw16c", F32, BF16),
    ((2, 3, 3, 4, 5), "ncdhw", "nCdhw16c", U8, U8),
    ((18, 19, 3, 2), "nchw", "NChw16n16c", F32, F32),
    ((20, 10, 3, 3), "oihw", "OIhw4i16o4i", F32, I8),
    ((20, 19, 3, 3), "oihw", "OIhw8i16o2i", BF16, BF16),
    ((20, 19, 3, 3), "oihw", "OIhw16i16o", F32, F32),
    ((20, 3, 7, 7), "oihw", "Ohwi16o", F32, F32),
    ((2, 20, 10, 3, 3), "goihw", "gOIhw4i16o4i", I8, I8),
    ((19, 1, 1, 3, 3), "goihw", "Goihw16g", F32, F32),
    ((70, 130), "ab", "BA16a64b4a", I8, I8),
]


def source(shape, dtype):
    return sample(np.random.default_rng(0), shape, dtype)


def save_onednn_results(path):
    from bench.race import onednn

    results = {}
    for shape, src, dst, src_dtype, dst_dtype in CASES:
        primitive = onednn.reorder(source(shape, src_dtype), src, dst, dst_dtype=dst_dtype)
        primitive.run()
        results[dst] = primitive.out["dst"].view(np.uint8)
    np.savez(path, **results)


@pytest.fixture(scope="module")
def onednn_results(tmp_path_factory):
    library = os.environ.get("ONEDNN_LIB") or missing_peer("ONEDNN_LIB is not set")
    environment = dict(os.environ)
    if (runtime := Path(library).with_name("libstdc++.so.6")).exists():
        environment["LD_PRELOAD"] = str(runtime)
    path = tmp_path_factory.mktemp("onednn") / "results.npz"
    command = [sys.executable, "-m", "tests.test_onednn", str(path)]
    subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, check=True, timeout=300)
    with np.load(path) as results:
        return dict(results)


@pytest.mark.parametrize(("shape", "src", "dst", "src_dtype", "dst_dtype"), CASES)
def test_blocked_bytes(onednn_results, shape, src, dst, src_dtype, dst_dtype):
    blocked = pn.reorder(source(shape, src_dtype), src, dst, dtype=dst_dtype)
    assert_same_bits(blocked, onednn_results[dst].view(dst_dtype))


if __name__ == "__main__":
    save_onednn_results(sys.argv[1])
