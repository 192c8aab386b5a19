"""Printing. Keys, states and errors come from anywhere, so they are only ever shown as text."""

import dataclasses
import json
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NoReturn

from rich.console import Console
from rich.table import Table
from rich.text import Text

_WIDTH = None if sys.stdout.isatty() else 200
out = Console(highlight=False, markup=False, emoji=False, width=_WIDTH)
err = Console(highlight=False, markup=False, emoji=False, stderr=True, soft_wrap=True)


def text(value: object, style: str = "", *, lines: bool = False) -> Text:
    """A value to print. Control characters are spelt out, so they cannot drive the terminal."""
    if isinstance(value, datetime):
        value = f"{value:%Y-%m-%d %H:%M:%S}.{value.microsecond // 1000:03}Z"
    shown = "-" if value is None else str(value)
    safe = (c if c.isprintable() or (lines and c == "\n") else ascii(c)[1:-1] for c in shown)
    return Text("".join(safe), style=style)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    grid = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headings))
    for heading in headings:
        least = 32 if heading == "id" else None
        grid.add_column(text(heading), overflow="fold", no_wrap=heading == "id", min_width=least)
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    return grid


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=_plain))


def _plain(value: object) -> object:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, datetime):
        return value.isoformat()
    raise TypeError(f"{type(value).__name__} has no JSON form")


def note(message: str) -> None:
    err.print(text(message, "yellow"))


def fail(error: object, code: int) -> NoReturn:
    err.print(text("error: " + " ".join(str(error).split()), "red"))
    raise SystemExit(code)
