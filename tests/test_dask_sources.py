"""What is lazy or on disk is read only by `compute`, and then each chunk once for each pass."""

from unittest import mock

import numpy as np
import pytest

import primnorm as pn
from tests.safety.isolation import resident_bytes
from tests.support import F32, assert_same, need, sample

dask, da, pnd = need("dask"), need("dask.array"), need("primnorm.dask")
SHAPE, CHUNKS = (4, 3, 32, 32), (2, 3, 16, 16)

pytestmark = pytest.mark.slow

GRAPHS = {
    "pool": lambda m, x: [m.avg_pool(x, 3, 2, 1)],
    "norm and statistics": lambda m, x: m.batch_norm(x, return_stats=True),
    "moments": lambda m, x: [m.moments(x, (0, 2, 3))],
    "softmax": lambda m, x: [m.softmax(x)],
    "scales": lambda m, x: m.dynamic_quantize(x, axis=1),
}


def stored_in_zarr(x, folder):
    return need("zarr").create_array(folder / "x.zarr", data=x, chunks=CHUNKS)


def zarr_array(x, folder):
    array = stored_in_zarr(x, folder)
    return array, type(array)


def xarray_of_dask(x, folder):
    array = stored_in_zarr(x, folder)
    return need("xarray").DataArray(da.from_zarr(array).astype("f8").astype("f4")), type(array)


def xarray_without_dask(x, folder):
    xarray, path = need("xarray"), folder / "x.zarr"
    encoding = {"x": {"chunks": CHUNKS}}
    xarray.Dataset({"x": (tuple("nchw"), x)}).to_zarr(path, encoding=encoding, consolidated=False)
    lazy = xarray.open_zarr(path, chunks=None, consolidated=False).x
    return lazy, xarray.backends.zarr.ZarrArrayWrapper


def h5py_dataset(x, folder):
    dataset = need("h5py").File(folder / "x.h5", "w").create_dataset("x", data=x, chunks=CHUNKS)
    return dataset, type(dataset)


def memmap(x, folder):
    np.save(folder / "x.npy", x)
    return np.load(folder / "x.npy", mmap_mode="r"), np.memmap


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize(
    "open_", [zarr_array, xarray_of_dask, xarray_without_dask, h5py_dataset, memmap]
)
def test_each_chunk_is_read_once_for_each_pass(rng, tmp_path, open_, graph):
    x, reads = sample(rng, SHAPE), []
    source, reader = open_(x, tmp_path)
    get = reader.__getitem__

    def counted(self, *arguments, **options):
        part = get(self, *arguments, **options)
        reads.append(np.size(part))
        return part

    with (
        mock.patch.object(reader, "__getitem__", counted),
        dask.config.set({"array.chunk-size": 4 * int(np.prod(CHUNKS))}),
    ):
        lazy = GRAPHS[graph](pnd, source)
        assert not reads
        first = dask.compute(*lazy)[0]
    assert len(reads) > 1
    assert sum(reads) == x.size * (1 if graph in ("pool", "moments") else 2)
    expected = GRAPHS[graph](pn, x)[0]
    if graph == "moments":
        first, expected = first.var, expected.var
    np.testing.assert_allclose(first, expected, atol=1e-5)


def test_building_a_graph_touches_no_page_of_a_memmap(tmp_path):
    x = np.memmap(tmp_path / "x.raw", F32, "w+", shape=(1 << 14, 1 << 14))
    before = resident_bytes()
    for view in (x, np.asarray(x)[1:]):
        pnd.layer_norm(pnd.max_pool(view, 3, axes=(0, 1)))
    assert resident_bytes() - before < x.nbytes / 20


def test_parameters_on_disk_stay_unread_too(rng, tmp_path):
    x = sample(rng, SHAPE)
    mask = stored_in_zarr(x > 0, tmp_path)
    with mock.patch.object(type(mask), "__getitem__", side_effect=AssertionError):
        y = pnd.softmax(x, mask=mask)
    np.testing.assert_allclose(y.compute(), pn.softmax(x, mask=x > 0), 1e-6)


def test_several_results_of_one_source_share_its_reads(rng, tmp_path):
    source = stored_in_zarr(sample(rng, SHAPE), tmp_path)
    kind = type(source)
    with (
        mock.patch.object(kind, "__getitem__", autospec=True, side_effect=kind.__getitem__) as read,
        dask.config.set({"array.chunk-size": 4 * int(np.prod(CHUNKS))}),
    ):
        dask.compute(pnd.cast(source, "float16"), pnd.max_pool(source, 2), pnd.moments(source))
    assert read.call_count == source.nchunks


def test_chunks_do_not_cut_shards(tmp_path):
    layout = {"shape": (600, 600), "chunks": (50, 50), "shards": (200, 200), "dtype": F32}
    source = need("zarr").create_array(tmp_path / "x.zarr", **layout)
    with dask.config.set({"array.chunk-size": 4 * 300 * 300}):
        chunks = pnd.cast(source, "float16").chunks
    assert {size % 200 for sizes in chunks for size in sizes} == {0}


@pytest.fixture
def variable(tmp_path):
    """Of netCDF4: int16, in chunks of 4 rows."""
    with need("netCDF4").Dataset(tmp_path / "x.nc", "w") as file:
        file.createDimension("y", 64), file.createDimension("x", 6)
        variable = file.createVariable("v", "i2", ("y", "x"), chunksizes=(4, 6), fill_value=-999)
        variable[:] = np.arange(-100, 284).reshape(64, 6)
        with dask.config.set({"array.chunk-size": 256}):
            yield variable


@pytest.mark.parametrize(
    "packing",
    [{}, {"scale_factor": 0.01}, {"scale_factor": np.float32(0.5)}, {"_Unsigned": "true"}],
    ids=str,
)
def test_a_netcdf_variable_has_the_dtype_that_it_unpacks_to(variable, packing):
    variable.setncatts(packing)
    for unpacks in True, False:
        variable.set_auto_scale(unpacks)
        y, expected = pnd.max_pool(variable, 3, axes=0), pn.max_pool(variable[:].data, 3, axes=0)
        assert y.dtype == expected.dtype and y.npartitions > 1
        assert_same(y.compute(), expected)


def test_missing_values_of_a_netcdf_variable_are_refused(variable):
    variable[40, 2] = np.ma.masked
    with pytest.raises(TypeError, match="masked"):
        pnd.avg_pool(variable, 3, 1, axes=0).compute(scheduler="sync")
