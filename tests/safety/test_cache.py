"""Whatever state the kernel cache is in, it costs at most a compile. Plans take bounded memory."""

import gc
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import primnorm as pn
from primnorm._call.program_cache import program_cache
from primnorm._plan import tuning
from primnorm._runtime import cache, cache_keys, jit
from primnorm._simd.spec import Record
from tests.safety.calls import FAMILIES, make, subclasses
from tests.safety.isolation import ROOTS, isolated, linux_only, resident_bytes

pytestmark = pytest.mark.slow

# Closures of one factory, which Numba's own cache would confuse.
CASTS = ["cast_float32_to_float8_e4m3fn", "cast_float64_to_bfloat16"]


def compiles(*recipes):
    """Check some calls, and count the functions that had to be compiled for them."""
    with mock.patch.object(jit, "_save", wraps=jit._save) as compile_:
        for recipe in recipes:
            make(recipe).check()
    return compile_.call_count


def compiles_with(folder, recipes=CASTS, **environment):
    return isolated(compiles, *recipes, PRIMNORM_CACHE_DIR=folder, **environment)


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A cache that four processes have filled at once, each in its own order."""
    folder = tmp_path_factory.mktemp("cache") / "not" / "yet"
    with ThreadPoolExecutor(4) as pool:
        counts = list(pool.map(compiles_with, [folder] * 4, [CASTS, CASTS[::-1]] * 2))
    assert sum(counts) >= len(list(folder.iterdir())) > len(CASTS)
    return folder


@pytest.fixture
def folder(filled, tmp_path):
    return Path(shutil.copytree(filled, tmp_path / "cache"))


def test_a_cache_filled_by_several_processes_is_whole(folder):
    assert compiles_with(folder) == 0
    assert not list(folder.glob("draft*"))


def test_every_family_comes_from_the_cache():
    isolated(compiles, *FAMILIES)
    assert isolated(compiles, *FAMILIES) == 0


def test_truncated_zeroed_and_swapped_files_are_replaced(folder):
    paths = sorted(folder.iterdir())
    first, second, *rest = (path.read_bytes() for path in paths)
    damaged = [first[: len(first) // 2], bytes(len(second)), *[first] * len(rest)]
    for path, content in zip(paths, damaged, strict=True):
        path.write_bytes(content)
    assert compiles_with(folder) == len(paths)
    assert compiles_with(folder) == 0


def test_any_damage_to_a_file_is_a_miss(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIMNORM_CACHE_DIR", str(tmp_path))
    cache.save("key", b"machine code")
    (path,) = tmp_path.iterdir()
    assert cache.load("key") == b"machine code"
    whole = path.read_bytes()
    for at in range(len(whole)):
        for content in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(content)
            assert cache.load("key") is None


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()  # unlike permissions, this stops root too
    assert compiles_with(tmp_path / "file" / "cache", CASTS[:1]) > 0


def compiles_on_a_full_disk():
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    return compiles(CASTS[0])


@linux_only
def test_a_full_disk_leaves_nothing_behind(tmp_path):
    variables = {"PRIMNORM_CACHE_DIR": tmp_path, "PYTHONDONTWRITEBYTECODE": 1}
    assert isolated(compiles_on_a_full_disk, **variables) > 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("file", "addition", "is_stale"),
    [
        ("_version.py", "", False),
        ("_version.py", "VERSION += '.post1'", True),
        ("_simd/convert.py", "# a helper has changed", True),
    ],
    ids=["moved", "new version", "edited helper"],
)
def test_an_upgraded_package_does_not_load_old_code(folder, tmp_path, file, addition, is_stale):
    package = shutil.copytree(Path(pn.__file__).parent, tmp_path / "site" / "primnorm")
    with (package / file).open("a") as source:
        source.write(addition)
    path = os.pathsep.join(map(str, [package.parent, *ROOTS]))
    # The kernel, and the runtime's code.
    assert compiles_with(folder, CASTS[:1], PYTHONPATH=path) == 2 * is_stale


def test_a_package_in_a_zip_does_not_load_old_code(folder, tmp_path):
    package = shutil.copytree(Path(pn.__file__).parent, tmp_path / "site" / "primnorm")
    counts = []
    for addition in ("", "# a helper has changed"):
        with (package / "_simd/convert.py").open("a") as source:
            source.write(addition)
        archive = shutil.make_archive(str(tmp_path / "site"), "zip", package.parent)
        path = os.pathsep.join(map(str, [archive, *ROOTS]))
        counts.append(compiles_with(folder, CASTS[:1], PYTHONPATH=path))
    assert counts[0] == 0 < counts[1]


def test_every_source_file_is_part_of_a_kernels_key(tmp_path):
    package = Path(shutil.copytree(Path(pn.__file__).parent, tmp_path / "primnorm"))
    sources = sorted(package.rglob("*.py"))
    with mock.patch("importlib.resources.files", lambda _: package):
        hashes = [cache_keys._source_hash()]
        for path in sources:
            path.write_bytes(path.read_bytes() + b"# edited")
            hashes.append(cache_keys._source_hash())
    assert hashes[0] == cache_keys._environment()[0]
    assert len(set(hashes)) == len(sources) + 1


def test_old_files_are_pruned_but_not_other_peoples(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIMNORM_CACHE_DIR", str(tmp_path))
    for name in ("old" + cache.SUFFIX, "notes.txt"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, 0))
    cache.save("new", b"")
    assert {path.name for path in tmp_path.iterdir()} == {"new" + cache.SUFFIX, "notes.txt"}


def growth_over_new_shapes(count):
    """In resident bytes, from when the plans first fill their cache."""
    data = np.ones(1 << 13, np.float32)
    functions = [
        pn.layer_norm,
        lambda x: pn.batch_norm(x, layout="nc"),
        lambda x: pn.max_pool(x, 2, layout="hw"),
        pn.transpose,
    ]

    def resident_after(numbers):
        for number in numbers:
            rows, columns = (16 + part for part in divmod(number // 4, 71))
            functions[number % 4](data[: rows * columns].reshape(rows, columns))
        gc.collect()
        return resident_bytes()

    # A sample of the same shapes, so that all their kernels are loaded.
    before = resident_after(range(0, count, 15))
    growth = resident_after(range(count)) - before
    return growth, sum(recipe.total_bytes for recipe in program_cache.programs())


def test_twenty_thousand_new_shapes_do_not_grow_the_process():
    growth, program_bytes = isolated(growth_over_new_shapes, 20_000)
    assert program_bytes <= tuning.PROGRAM_CACHE_BYTES
    assert growth < 16 << 20


def test_no_two_kinds_of_record_share_a_name():
    """A kernel's key and symbol come from the names in its spec."""
    kinds = {kind for kind in subclasses(Record) if kind.__module__.startswith("primnorm")}
    assert len({kind.__name__ for kind in kinds}) == len(kinds) > 50


def test_a_call_may_come_at_any_line_while_the_plan_cache_shrinks():
    """As one from a finalizer or a signal handler does."""
    x, results = np.float32([[1, 3]]), []

    def interrupt(frame, event, argument):
        if len(results) < 300:
            results.append(pn.layer_norm(x, eps=(len(results) + 1) * 1e-12))
        return interrupt

    for number in range(5):
        pn.layer_norm(x, eps=number)
    sys.settrace(interrupt)
    try:
        program_cache.shrink_to(0)
    finally:
        sys.settrace(None)
    assert len(results) > 20
    np.testing.assert_allclose(np.concatenate(results), [[-1, 1]] * len(results), 1e-6)
