"""Thread counts, the variant, `show_config`, `explain` and `python -m primnorm`."""

import math
import os
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

import primnorm as pn
from primnorm import dispatch
from primnorm._runtime import cache, cpu, jit
from primnorm._runtime.threads import default_threads
from tests.safety import pages
from tests.safety.calls import RECIPES, make, threaded
from tests.safety.isolation import python
from tests.safety.test_threads import in_threads
from tests.support import assert_refused


def test_the_thread_count_is_process_wide():
    with pages.threads(np.int64(3)):
        assert set(in_threads(lambda _: pn.get_num_threads())) == {3}
        assert pn.show_config("dicts")["threads"] == 3


@pytest.mark.parametrize("count", [0, -1, 10**9, 1.5, "2", None, True])
def test_a_bad_thread_count_changes_nothing(count):
    before = pn.get_num_threads()
    assert_refused(pn.set_num_threads, r"\bn\b", count)
    assert pn.get_num_threads() == before


@pytest.mark.parametrize(
    ("affinity", "quota", "numba_cap", "omp_cap", "expected"),
    [
        (6, math.inf, "", "", 6),
        (6, 2.5, "", "", 3),
        (6, 0.1, "", "", 1),
        (6, 64, "99", "", 6),
        (6, 64, "4", "5", 4),
        (6, 64, "4", "2,1", 2),
        (6, 64, "", "0", 6),
        (6, 64, "", "many", 6),
    ],
)
def test_the_default_thread_count(monkeypatch, affinity, quota, numba_cap, omp_cap, expected):
    with monkeypatch.context() as patch:
        patch.setattr(os, "sched_getaffinity", lambda _: range(affinity), raising=False)
        patch.setattr(cpu, "cgroup_quota", lambda: quota)
        patch.setenv("NUMBA_NUM_THREADS", numba_cap)
        patch.setenv("OMP_NUM_THREADS", omp_cap)
        assert default_threads() == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        ("0::/outside/the/container", {"cpu.max": "300000 100000"}, 3),
        ("3:cpu:/a", {"cpu/a/cpu.cfs_quota_us": "5", "cpu/a/cpu.cfs_period_us": "10"}, 0.5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "10"}, math.inf),
        (
            "3:cpuacct,cpu:/a",
            {"cpu,cpuacct/a/cpu.cfs_quota_us": "30", "cpu,cpuacct/a/cpu.cfs_period_us": "10"},
            3,
        ),
        ("4:cpuset:/", {"cpuset/cpu.max": "1 1"}, math.inf),
        ("0::/", {"cpu.max": "nonsense"}, math.inf),
        ("", {}, math.inf),
    ],
)
def test_the_cgroup_quota(tmp_path, membership, files, expected):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n" * bool(content))
    assert cpu.cgroup_quota(tmp_path, tmp_path / "membership") == expected


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="the system has no affinity")
def test_a_process_pinned_to_one_core():
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert python("-c", f"{pin}; import primnorm; print(primnorm.get_num_threads())") == "1\n"


@pytest.mark.parametrize(
    ("features", "isa"),
    [
        ("sse2", "generic"),
        ("sse2 sse4.1 avx", "sse41"),
        ("sse4.1 avx2 fma", "avx2"),
        ("sse4.1 avx2 fma avx512f", "avx2"),
        ("sse4.1 avx2 fma avx512f avx512bw avx512vl", "avx512"),
        ("neon", "neon"),
    ],
)
def test_the_variant_follows_the_features(monkeypatch, features, isa):
    monkeypatch.delenv("PRIMNORM_ISA", raising=False)
    monkeypatch.setattr(cpu, "features", lambda: frozenset(features.split()))
    assert dispatch.target.__wrapped__().isa == isa


@pytest.mark.parametrize(
    ("reported", "sharing", "expected"), [(4, 4, 16), (24, 8, 24), (480, 2, 32), (256, 32, 128)]
)
def test_plans_count_on_a_plausible_l3(reported, sharing, expected):
    caches = cpu.caches()._replace(l3=reported << 20, l3_cores=sharing)
    assert dispatch.usable(caches) == caches._replace(l3=expected << 20)


def test_an_unknown_variant_names_the_known_ones(monkeypatch):
    monkeypatch.setenv("PRIMNORM_ISA", "mmx")
    assert_refused(dispatch.target.__wrapped__, "PRIMNORM_ISA.*mmx.*avx2")


def test_the_cache_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("PRIMNORM_CACHE_DIR", str(tmp_path))
    assert pn.show_config("dicts")["kernel_cache"] == str(tmp_path)
    for name in ("PRIMNORM_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    assert cache.folder().is_relative_to(Path.home())


@pytest.fixture
def cached(monkeypatch, tmp_path):
    """The one file of a cache."""
    if sys.platform == "win32":
        pytest.skip("it sets Unix owners and modes")
    monkeypatch.setenv("PRIMNORM_CACHE_DIR", str(tmp_path))
    cache.save("key", b"code")
    return tmp_path / f"key{cache.SUFFIX}"


@pytest.mark.parametrize("write_bit", [0o020, 0o002, 0o1022], ids=["group", "others", "sticky"])
def test_a_cache_folder_that_others_may_write_to_is_not_used(cached, caplog, write_bit):
    cached.parent.chmod(0o755 | write_bit)
    cache.save("other", b"code")
    assert cache.load("key") is None
    assert list(cached.parent.iterdir()) == [cached]
    assert pn.show_config("dicts")["kernel_cache"] == "None"
    assert caplog.text.count("another user can write") == 1


@pytest.mark.parametrize("mode", [0o664, 0o646])
def test_a_cached_file_that_others_may_write_to_is_replaced(cached, mode):
    cached.chmod(mode)
    assert cache.load("key") is None
    cache.save("key", b"new code")
    assert cache.load("key") == b"new code"


@pytest.mark.parametrize(
    ("folders_owner", "files_owner", "is_loaded"),
    [(0, 0, True), (1000, 1000, True), (0, 1000, True), (1001, 1000, False), (1000, 1001, False)],
)
def test_a_cache_must_be_ours_or_roots(cached, monkeypatch, folders_owner, files_owner, is_loaded):
    if os.geteuid():
        pytest.skip("only root can give files away")
    for path, owner, mode in ((cached, files_owner, 0o444), (cached.parent, folders_owner, 0o555)):
        os.chown(path, owner, -1)
        path.chmod(mode)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert cache.load("key") == (b"code" if is_loaded else None)


@pytest.mark.parametrize("name", ["numba", "llvmlite"])
def test_pip_admits_no_future_compiler(name):
    """We use their private names. Older releases are run by `.ci/platform oldest`."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, project["dependencies"])
    (admitted,) = (each.specifier for each in requirements if each.name == name and not each.marker)
    assert metadata.version(name) in admitted
    assert "0.999" not in admitted


def test_show_config(capsys):
    config = pn.show_config(mode="dicts")
    assert not capsys.readouterr().out
    assert pn.show_config() is None
    printed = capsys.readouterr().out
    for text in (config["isa"], pn.__version__, np.__version__, "threads", "cache", "features"):
        assert text in printed
    assert_refused(pn.show_config, "mode", "json")


@pytest.mark.parametrize("recipe", RECIPES)
def test_explain_neither_compiles_nor_runs(recipe):
    call, before = make(recipe), set(jit._compiled)
    text = str(pn.explain(call.function, **call.keywords()))
    for word in (dispatch.target().isa, "thread", "copies", *(s.name for s in call.specs())):
        assert word in text
    assert set(jit._compiled) == before


def test_explain_tells_of_threads_and_copies_and_leaves_out_alone():
    x = threaded("layer_norm").arguments["x"]
    out = np.zeros_like(x, order="F")
    with pages.threads(2):
        text = str(pn.explain(pn.layer_norm, x, out=out))
    assert "2 threads" in text
    assert "copies: out" in text
    assert not out.any()


def test_explain_refuses_what_the_call_would():
    assert_refused(pn.explain, "weight", pn.layer_norm, np.ones((2, 3)), np.ones(4))
    for function in (np.sum, pn.show_config, "layer_norm"):
        assert_refused(pn.explain, "function", function)


@pytest.mark.slow
def test_the_command_checks_each_primitive():
    printed = python("-m", "primnorm")
    assert dispatch.target().isa in printed
    for name in ("layer_norm", "batch_norm", "max_pool", "reorder"):
        assert any(line.split()[:2] == [name, "ok"] for line in printed.splitlines())
