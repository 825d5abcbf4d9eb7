"""Generated tables inside hand-written Markdown pages."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs" / "how-it-works"  # the pages that have figures


def table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """A table whose columns after the first `text_columns` are figures, aligned right."""
    rule = ["---" if i < text_columns else "--:" for i in range(len(header))]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def replace_section(page: Path, name: str, text: str) -> None:
    """Put `text` between the page's markers for `name`, which are appended if it has none."""
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    old = page.read_text(encoding="utf-8") if page.exists() else f"# {page.stem.title()}\n"
    if begin not in old and end not in old:
        old += f"\n{begin}\n{end}\n"
    before, _, rest = old.partition(begin)
    if end not in rest:
        raise ValueError(f"{page} needs {begin} and then {end}")
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(f"{before}{begin}\n{text}\n{rest[rest.index(end) :]}", encoding="utf-8")
    print("wrote", page)
