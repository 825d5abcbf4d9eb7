"""What the benchmark commands share on the command line."""

from __future__ import annotations

import argparse


def new_parser(description: str | None, turns: int | None = None) -> argparse.ArgumentParser:
    """A parser that shows a module's docstring as written, with `--turns` if it has a default."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if turns:
        parser.add_argument("--turns", type=_positive, default=turns, help="turns per contender")
    return parser


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)
