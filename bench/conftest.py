"""Options and fixtures of `pytest bench`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from bench import machine, markdown
from bench.race import contenders
from bench.race.worker import Worker
from bench.regression import DEFAULT_TOLERANCE, Baseline
from bench.targets import FIGURE, Figure, Target

ALL_PEERS = ("numpy", *contenders.PEERS)
_PEERS = pytest.StashKey[list[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("primnorm benchmarks").addoption
    add("--peers", help=f"'none', or some of {','.join(ALL_PEERS)} (default: those installed)")
    add("--baseline", type=Path, help="fail where primnorm is slower than in this --benchmark-json")
    add("--tolerance", type=float, default=DEFAULT_TOLERANCE, help="the slowdown that fails")
    add("--publish", action="store_true", help="write the targets' figures to results.md")
    add("--slow-down", metavar="REGEX", help="do these workloads twice per call, as a drill")


def pytest_configure(config: pytest.Config) -> None:
    available, named = contenders.installed(ALL_PEERS), config.getoption("peers", None)
    peers = available if named is None else [] if named == "none" else named.split(",")
    if missing := [peer for peer in peers if peer not in available]:
        raise pytest.UsageError(f"--peers: {missing} not among those installed, {available}")
    config.stash[_PEERS] = peers


@pytest.hookimpl(trylast=True)  # after `-k` has chosen
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Function]) -> None:
    """A baseline that is compared with nothing must not pass."""
    if config.getoption("baseline", None) is None:
        return
    uncompared = [item.nodeid for item in items if "baseline" not in item.fixturenames]
    if uncompared or not _is_timed(config):
        what = uncompared[0] if uncompared else "benchmarks that are not timed"
        raise pytest.UsageError(
            f"--baseline compares only bench/test_workloads.py, and not {what}; for other"
            " benchmarks use --benchmark-compare with --benchmark-compare-fail=median:20%"
        )


def _is_timed(config: pytest.Config) -> bool:
    return bool(config.option.benchmark_enable or not config.option.benchmark_disable)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "contender" in metafunc.fixturenames:
        metafunc.parametrize("contender", ["primnorm", *metafunc.config.stash[_PEERS]])


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    stats = terminalreporter.stats
    reports = [r for r in stats.get("passed", []) + stats.get("failed", []) if r.when == "call"]
    figures: dict[str, list[Any]] = {}  # by their file
    for report in sorted(reports, key=lambda report: report.start):
        for figure in (value for key, value in report.user_properties if key == FIGURE):
            figures.setdefault(Path(report.fspath).name, []).append(figure)
    if figures:
        terminalreporter.section("targets")
        terminalreporter.write_line("\n".join(str(f) for own in figures.values() for f in own))
    if terminalreporter.config.getoption("publish", False):
        for name, own in figures.items():
            _publish(name, own)


def _publish(name: str, figures: Sequence[Figure]) -> None:
    """Each file has a section of its own, so that it can be measured alone."""
    rows = [
        [each.label, f"{each.value:,.2f}" if each.is_met else f"**{each.value:,.2f}**", each.target]
        for each in figures
    ]
    origin = f"`pytest bench/{name} --publish`. {machine.hardware()}."
    text = f"### {name}\n\n{origin}\n\n{markdown.table(['Measure', 'Figure', 'Target'], rows)}"
    markdown.replace_section(markdown.DOCS / "results.md", name, text)


@pytest.fixture(scope="session")
def timed(pytestconfig: pytest.Config) -> bool:
    return _is_timed(pytestconfig)


@pytest.fixture
def target(request: pytest.FixtureRequest, timed: bool) -> Target:
    return Target(request.node.user_properties, timed)


@pytest.fixture(scope="module")
def workers() -> Iterator[Callable[[str], Worker]]:
    """The worker for a contender, started on first use and shared by one module's tests."""
    with ExitStack() as stack:
        yield functools.cache(lambda name: stack.enter_context(Worker(name)))


@pytest.fixture(scope="session")
def baseline(pytestconfig: pytest.Config) -> Baseline | None:
    path = pytestconfig.getoption("baseline", None)
    return path and Baseline.load(path, pytestconfig.getoption("tolerance"))
