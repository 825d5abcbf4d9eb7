"""Memory: 4 GB arrays on disk, by two workers with 1 GB each; and two passes on threads."""

import shutil
import time
import tracemalloc

import numpy as np
import pytest

from bench.targets import FIGURE, Figure

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")
da = pytest.importorskip("dask.array")
pnd = pytest.importorskip("primnorm.dask")

# Float32 images in files that are bands of rows, so that statistics and windows both span files.
LARGE, SMALL, BANDS = (2, 8, 32768, 2048), (2, 8, 1024, 64), 128
SAMPLED_BANDS = 0, 1, 77, BANDS - 1
EPS, PER_CHANNEL = 1e-5, (0, 2, 3)


def band_file(folder, number):
    return folder / f"{number}.npy"


def save_band(band, folder, block_id=None):
    np.save(band_file(folder, block_id[2]), band)
    return np.empty((1,) * band.ndim)


@pytest.fixture(scope="module")
def source(tmp_path_factory, timed):
    """The folder, the array in it, and its mean and variance from float64 sums."""
    folder, rng = tmp_path_factory.mktemp("source"), np.random.default_rng(0)
    batch, channels, height, width = LARGE if timed else SMALL
    shape, sums = (batch, channels, height // BANDS, width), np.zeros((2, 1, channels, 1, 1))
    centres = np.arange(channels, dtype=np.float32)[:, None, None]
    for number in range(BANDS):
        band = rng.standard_normal(shape, np.float32) + centres + number / BANDS
        np.save(band_file(folder, number), band)
        sums += [(band.astype(np.float64) ** n).mean(PER_CHANNEL, keepdims=True) for n in (1, 2)]
    files = (dask.delayed(np.load)(band_file(folder, number)) for number in range(BANDS))
    x = da.concatenate([da.from_delayed(file, shape, np.float32) for file in files], axis=2)
    mean, square = sums / BANDS
    yield folder, x, mean, square - mean**2
    shutil.rmtree(folder)


@pytest.fixture
def client(tmp_path):
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            memory_limit="1GB",
            host="127.0.0.1",
            dashboard_address=None,
            local_directory=tmp_path,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def reference_band(folder, number, mean, var):
    """The 3×3 maxima, at stride 2, of the windows that start in one band."""
    files = [band_file(folder, n) for n in (number, number + 1) if n < BANDS]
    own, *below = (np.load(file, mmap_mode="r") for file in files)
    rows = np.concatenate([own, *(band[:, :, :1] for band in below)], axis=2)
    windows = np.lib.stride_tricks.sliding_window_view(
        (rows - mean) / np.sqrt(var + EPS), (3, 3), axis=(2, 3)
    )
    return windows[:, :, ::2, ::2].max(axis=(-2, -1))


def test_norm_and_pool_larger_than_memory(source, client, target, tmp_path):
    folder, x, mean, var = source
    (results := tmp_path / "results").mkdir()
    workers, start = set(client.nthreads()), time.perf_counter()
    y = pnd.max_pool(pnd.batch_norm(x, eps=EPS), 3, 2)
    y.map_blocks(save_band, results, chunks=(1,) * y.ndim, meta=np.empty((0,) * y.ndim)).compute()
    seconds = time.perf_counter() - start
    assert set(client.nthreads()) == workers, "a worker ran out of memory and was restarted"
    for number in SAMPLED_BANDS:
        exact = reference_band(folder, number, mean, var)
        np.testing.assert_allclose(np.load(band_file(results, number)), exact, 4e-6, 4e-6)
    shutil.rmtree(results)
    if target.timed:
        figure = Figure(f"seconds for a norm and a pool of {x.nbytes / 1e9:.1f} GB", seconds)
        target.properties.append((FIGURE, figure))


TWO_PASSES = {
    "batch_norm": lambda x: pnd.batch_norm(x),
    "instance_norm": lambda x: pnd.instance_norm(x),
    "group_norm": lambda x: pnd.group_norm(x, 2),
    "layer_norm": lambda x: pnd.layer_norm(x, axis=(2, 3)),
    "softmax": lambda x: pnd.softmax(x, 2),
    "dynamic_quantize": lambda x: pnd.dynamic_quantize(x)[0],
}


@pytest.mark.parametrize("name", TWO_PASSES)
def test_two_passes_hold_a_few_chunks(name, target):
    """Of 256 MiB in 64 chunks, on two threads of the default scheduler."""
    chunk = 1, 4, 256, 1024 if target.timed else 4
    shape = *chunk[:2], 64 * chunk[2], chunk[3]
    x = da.random.default_rng(0).random(shape, np.float32, chunks=chunk)
    largest = TWO_PASSES[name](x).max()
    largest.compute(num_workers=2)  # which compiles
    tracemalloc.start()
    try:
        largest.compute(num_workers=2)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    target.at_most(12, peak / (x.nbytes / 64), f"Dask, chunks in memory in {name}")


def test_pyramid_of_a_volume_larger_than_memory(client, target, tmp_path):
    zarr, side = pytest.importorskip("zarr"), 256 if target.timed else 16
    shape, chunks = (8 * side, 4 * side, 4 * side), (side,) * 3
    noise = da.random.default_rng(0).integers(1 << 16, size=shape, dtype=np.uint16, chunks=chunks)
    levels = [
        zarr.create_array(
            tmp_path / "volume" / str(level),
            shape=[size >> level for size in shape],
            chunks=[side >> level] * 3,
            dtype=np.uint16,
            compressors=None,
        )
        for level in range(4)
    ]
    noise.store(levels[0], lock=False)
    workers, start = set(client.nthreads()), time.perf_counter()
    pyramid = [levels[0]]
    with dask.config.set({"array.chunk-size": "32MiB" if target.timed else "8KiB"}):
        for _ in levels[1:]:
            pyramid.append(pnd.avg_pool(pyramid[-1], 2, axes=(0, 1, 2), dtype=np.uint16))
    da.store(pyramid[1:], levels[1:], lock=False)
    seconds = time.perf_counter() - start
    assert set(client.nthreads()) == workers, "a worker ran out of memory and was restarted"
    for corner in (0, side - 8, 3 * side):  # the second spans chunks
        block = levels[0][(slice(corner, corner + side),) * 3]
        for level, stored in enumerate(levels[1:], 1):
            block = np.rint(block.reshape([side >> level, 2] * 3).mean((1, 3, 5)))
            own = slice(corner >> level, corner + side >> level)
            np.testing.assert_array_equal(stored[own, own, own], block)
    shutil.rmtree(tmp_path / "volume")
    if target.timed:
        figure = Figure(f"seconds for a pyramid of {noise.nbytes / 1e9:.1f} GB", seconds)
        target.properties.append((FIGURE, figure))
