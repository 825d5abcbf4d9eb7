"""Every notebook runs from top to bottom, and is saved with its outputs."""

import json
import os
from pathlib import Path

import pytest

from tests.support import need

ROOT = Path(__file__).parents[1]

each_notebook = pytest.mark.parametrize(
    "path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem
)


@pytest.mark.slow
@each_notebook
def test_notebook_runs(path, monkeypatch):
    nbformat, nbclient = need("nbformat"), need("nbclient")
    for module in ("ipykernel", "matplotlib", "skimage"):
        need(module)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    notebook = nbformat.read(path, as_version=4)
    resources = {"metadata": {"path": str(path.parent)}}
    nbclient.NotebookClient(notebook, timeout=600, resources=resources).execute()


@each_notebook
def test_notebook_is_saved_with_plots_and_without_errors(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert not [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"]
