"""The examples of the manual and of the docstrings are right, and the public API is documented."""

import ast
import doctest
import importlib
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import primnorm as pn
from tests.support import need

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))]
# The optional modules, each named after its page, and what they import.
OPTIONAL = {"torch": "torch", "dask": "dask.array"}
PUBLIC_MODULES = [
    "primnorm",
    "primnorm.post",
    "primnorm.gguf",
    *(f"primnorm.{name}" for name in OPTIONAL),
]
MODULES_WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("primnorm/**/*.py"))
    if ">>>" in path.read_text(encoding="utf-8")
]


def load(module):
    """Import one of the package's modules, once the peer that it needs is known to be there."""
    for name, peer in OPTIONAL.items():
        if module.split(".")[:2] == ["primnorm", name]:
            need(peer)
    return importlib.import_module(module)


def run_examples(text, path):
    """Run all the examples of a text in one fresh namespace."""
    # To doctest, a closing fence would be part of the expected output.
    text = re.sub(r"^ *```.*$", "", text, flags=re.MULTILINE)
    test = doctest.DocTestParser().get_doctest(text, {"np": np, "pn": pn}, str(path), str(path), 0)
    report = []
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    doctest.DocTestRunner(verbose=False, optionflags=flags).run(test, out=report.append)
    return "".join(report)


def docstrings(path):
    """Read from the source: doctest's finder skips classes that claim another `__module__`."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        is_documentable = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if is_documentable and (text := ast.get_docstring(node)):
            yield getattr(node, "name", "module"), text


def public_functions(module):
    """The functions in `__all__`, and the public methods of its classes."""
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value):
            for member, method in vars(value).items():
                if inspect.isfunction(method) and not member.startswith("_"):
                    yield f"{name}.{member}", method
        elif callable(value):
            yield name, value


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples(page):
    text = page.read_text(encoding="utf-8")
    for name in OPTIONAL:
        if re.search(rf"^>>> (import|from) .*\b{name}\b", text, flags=re.MULTILINE):
            load(f"primnorm.{name}")
    if report := run_examples(text, page):
        pytest.fail(report, pytrace=False)


@pytest.mark.slow
@pytest.mark.parametrize("module", MODULES_WITH_EXAMPLES)
def test_docstring_examples(module):
    found = docstrings(Path(load(module).__file__))
    if report := "".join(run_examples(text, f"{module}: {name}") for name, text in found):
        pytest.fail(report, pytrace=False)


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_public_functions_have_examples_and_parameters(module):
    missing = []
    for name, function in public_functions(load(module)):
        text = inspect.getdoc(function) or ""
        if not re.search(r"^Examples\n-+\n.*>>> ", text, flags=re.MULTILINE | re.DOTALL):
            missing.append(f"{name}: Examples")
        parameters = inspect.signature(function).parameters.keys() - {"self"}
        if module == "primnorm.dask":  # its namesake in the core describes the parameters
            if f"`primnorm.{name}`" not in text:
                missing.append(f"{name}: its namesake")
        elif parameters and "Parameters\n-" not in text:
            missing.append(f"{name}: Parameters")
    assert not missing


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_the_reference_has_every_public_name(module):
    text = (ROOT / "docs/reference/functions.md").read_text(encoding="utf-8")
    assert not [name for name in load(module).__all__ if not re.search(rf"\b{name}\b", text)]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), flags=re.MULTILINE)
    return {re.sub(r"\]\(.*?\)|[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_links_lead_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("notebooks/*.ipynb")]:
        for link in re.findall(r"\]\(([\w./#-]+)\)", page.read_text(encoding="utf-8")):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


def test_the_readme_lists_every_page():
    text = PAGES[0].read_text(encoding="utf-8")
    assert not [page for page in PAGES[1:] if page.relative_to(ROOT).as_posix() not in text]
