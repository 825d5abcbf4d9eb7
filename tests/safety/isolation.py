"""Runs code in a new interpreter: for what is read at start-up, and for what may crash or hang."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import primnorm as pn

PATIENCE = 600  # seconds, after which a process is taken to hang
ROOTS = Path(pn.__file__).parents[1], Path(__file__).parents[2]

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="the system has no fork")
needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="it sends Unix signals")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc or sets limits")


def python(*arguments, **environment):
    """What the interpreter prints. It has to succeed. A variable given as None is unset."""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, ROOTS))} | environment
    with subprocess.Popen(
        [sys.executable, "-P", "-X", "faulthandler", *arguments],
        env={name: str(value) for name, value in variables.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            printed, errors = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
            if sys.platform != "win32":
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)  # any children that it left
    assert process.returncode == 0, f"exit {process.returncode}\n{printed[-300:]}\n{errors[-4000:]}"
    return printed


def isolated(function, *arguments, **environment):
    """The result, through JSON, of a module-level function."""
    code = (
        f"import json; from {function.__module__} import {function.__name__} as function;"
        f"print(json.dumps(function(*{arguments!r})))"
    )
    return json.loads(python("-c", code, **environment).splitlines()[-1])


def resident_bytes():
    return psutil.Process().memory_info().rss
