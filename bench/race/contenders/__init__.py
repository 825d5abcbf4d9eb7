"""How each library does a workload. Set-up is not timed; the returned job is.

A library that cannot do a workload raises NotImplementedError. Each is imported only when
it is first asked for a job, so that a worker holds no library but its own.
"""

from __future__ import annotations

import ctypes.util
import importlib
import importlib.util
import os
import platform
import shutil
from collections.abc import Iterable

from bench.race.job import Job
from bench.race.workload import Workload

# The modules that a peer needs, where they are not named as it is.
_MODULES = {
    "onnxruntime": ("onnx", "onnxruntime"),
    "xnnpack": ("ai_edge_litert",),
    "xla": ("jax",),
    "opencv": ("cv2",),
    "pillow": ("PIL",),
}
PEERS = ("onednn", "onnxruntime", "torch", "xnnpack", "openvino", "xla", "opencv")
PLAIN_C = "plain_c"  # a yardstick for one core, raced only on request
RESIZING_PEERS = ("pillow", "torch", "opencv")
RIVALS = (*PEERS, "pillow", PLAIN_C)

# contender: (module, function)
_MAKERS = {
    **{name: (f"with_{name}", "job") for name in (*RIVALS, "numpy", "copy", "primnorm")},
    "primnorm_new": ("with_primnorm", "allocating_job"),
    "primnorm_slowed": ("with_primnorm", "slowed_job"),
}


def prepare(contender: str, w: Workload) -> Job:
    module, function = _MAKERS[contender]
    job: Job = getattr(importlib.import_module(f"{__name__}.{module}"), function)(w)
    return job


def installed(peers: Iterable[str] = PEERS) -> list[str]:
    """Those of the peers that this machine has."""
    return [peer for peer in peers if _is_installed(peer)]


def _is_installed(peer: str) -> bool:
    if peer == "onednn":
        return bool(os.environ.get("ONEDNN_LIB") or ctypes.util.find_library("dnnl"))
    if peer == PLAIN_C:
        return platform.machine() == "x86_64" and bool(shutil.which("gcc"))
    return all(map(importlib.util.find_spec, _MODULES.get(peer, [peer])))
