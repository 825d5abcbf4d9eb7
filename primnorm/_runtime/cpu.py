"""What the processor offers: instruction sets, cache sizes, cores and memory."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from primnorm._runtime import openmp
from primnorm._runtime.interrupts import uninterrupted

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_ASSUMED_MEMORY = 8 << 30  # bytes, where the system does not tell


class Caches(NamedTuple):
    """Data cache sizes in bytes; the defaults serve where the system does not tell."""

    l1: int = 32 << 10
    l2: int = 512 << 10
    l3: int = 16 << 20
    l3_cores: int = 8  # that share one last-level cache


@functools.cache
def compile_target() -> tuple[str, str, str]:
    """The triple, CPU name and feature string that Numba compiles for."""
    ask = global_compiler_lock(lambda: cpu_target.target_context.codegen().magic_tuple())
    triple, name, flags = uninterrupted(ask)
    return triple, name, flags


def is_x86() -> bool:
    return "sse2" in features()


def is_arm() -> bool:
    return "neon" in features()


@functools.cache
def features() -> frozenset[str]:
    """What compiled code may use. NUMBA_CPU_NAME can make that less than the CPU has."""
    triple, _, flags = compile_target()
    found = {flag[1:] for flag in flags.split(",") if flag.startswith("+")}
    if triple.startswith(("aarch64", "arm64")):
        found.add("neon")
    elif triple.startswith("x86_64"):
        found.add("sse2")
    return frozenset(found)


@functools.cache
def caches() -> Caches:
    try:
        return _darwin_caches() if sys.platform == "darwin" else _linux_caches()
    except (OSError, ValueError, KeyError, subprocess.SubprocessError):
        return Caches()


def _linux_caches() -> Caches:
    sizes, sharers = {}, {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        if (folder / "type").read_text().strip() != "Instruction":
            level, size = int((folder / "level").read_text()), (folder / "size").read_text().strip()
            sizes[level] = int(size[:-1]) << {"K": 10, "M": 20}[size[-1]]
            cores = (folder / "shared_cpu_map").read_text().replace(",", "")
            sharers[level] = int(cores, 16).bit_count()
    last = max(sizes)
    if min(sizes.values()) < 4096:
        return Caches()
    return Caches(sizes[1], sizes[2], sizes[last], max(1, sharers[last]))


def _darwin_caches() -> Caches:
    command = ["/usr/sbin/sysctl", "-n", "hw.l1dcachesize", "hw.l2cachesize"]
    l1, l2 = map(int, subprocess.check_output(command).split())
    return Caches(l1, min(l2, 1 << 20), max(l2, Caches().l3))


def _affinity() -> set[int]:
    """That of the process, and not of this thread, which may have been pinned."""
    return {*os.sched_getaffinity(os.getpid()), *openmp.cores_in_places()}


def unpin_this_thread() -> None:
    """A new thread has the affinity of the one that started it."""
    if hasattr(os, "sched_setaffinity"):
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            os.sched_setaffinity(0, _affinity())


def usable_cores() -> int:
    """The cores that this process may use, by its affinity and its cgroup's quota."""
    cores = len(_affinity()) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.ceil(min(cores or 1, cgroup_quota())))


def usable_memory() -> int:
    """The bytes that this process may use, by the machine's memory and its cgroup's limit."""
    limits = [_ASSUMED_MEMORY]
    if hasattr(os, "sysconf"):
        limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroup_folders("memory"):
        texts = (_read(folder / name).strip() for name in ("memory.max", "memory.limit_in_bytes"))
        limits += [int(text) for text in texts if text.isdigit()]
    return min(limits)


def cgroup_quota(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> float:
    """The tightest CPU quota, in cores, of this process's cgroup and its ancestors."""
    quota = math.inf
    for folder in _cgroup_folders("cpu", root, membership):
        words = _read(folder / "cpu.max").split() or [
            _read(folder / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")
        ]
        if len(words) == 2 and all(word.isdigit() for word in words):
            quota = min(quota, int(words[0]) / int(words[1]))
    return quota


def _cgroup_folders(
    controller: str, root: Path = _CGROUPS, membership: Path = _MEMBERSHIP
) -> Iterator[Path]:
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2
            mounts = [root]
        elif controller in controllers.split(","):  # the folder lists them in an order of its own
            mounts = [mount for mount in root.glob("*") if controller in mount.name.split(",")]
        else:
            continue
        group = Path(path.lstrip("/"))
        yield from (mount / part for mount in mounts for part in (group, *group.parents))


def has_address_space_limit() -> bool:
    if sys.platform == "win32":
        return False
    import resource

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return any(limit != resource.RLIM_INFINITY for limit in limits)


def is_forked() -> bool:
    """Whether Linux says that this process was forked and has not called exec since."""
    if sys.platform != "linux":  # Wine shows its host's files
        return False
    fields = _read(Path("/proc/self/stat")).rpartition(")")[2].split()
    forked_without_exec = 0x40
    return len(fields) > 6 and bool(int(fields[6]) & forked_without_exec)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
