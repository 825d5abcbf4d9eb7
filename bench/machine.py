"""The hardware and the versions behind a set of figures."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.race import onednn

TITLES = {
    "primnorm": "primnorm",
    "onednn": "oneDNN",
    "onnxruntime": "ONNX Runtime",
    "torch": "PyTorch",
    "xnnpack": "XNNPACK",
    "openvino": "OpenVINO",
    "xla": "XLA",
    "opencv": "OpenCV",
    "pillow": "Pillow",
    "numpy": "NumPy",
}
_CARRIERS = {"xnnpack": "ai-edge-litert", "xla": "jaxlib"}  # the packages that they come in


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def one_core() -> Iterator[None]:
    """Processes that start meanwhile all get the same single core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cpu = model[1] if model else platform.processor() or "unknown CPU"
    cores = f"{usable_cores()} core{'s' * (usable_cores() > 1)}"
    return f"{cpu} ({platform.machine()}), {cores}, {platform.system()}"


def version(library: str) -> str:
    """A library's name and version. This loads it, so call it in that library's worker."""
    if library == "onednn":
        return f"oneDNN {onednn.version()}"
    if carrier := _CARRIERS.get(library):
        return f"{TITLES[library]} of {carrier} {importlib.metadata.version(carrier)}"
    if library == "opencv":
        return f"OpenCV {importlib.import_module('cv2').__version__}"
    if library != "primnorm":
        return f"{TITLES[library]} {importlib.metadata.version(library)}"
    import numba

    import primnorm as pn

    config = pn.show_config(mode="dicts")
    assert config is not None
    return (
        f"primnorm {getattr(pn, '__version__', 'unreleased')} "
        f"({config['isa']}, {config['threads']} threads, Numba {numba.__version__})"
    )
