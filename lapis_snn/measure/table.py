"""The one writer of text tables."""

from collections.abc import Sequence
from typing import Any

from lapis_snn.common.text import printable


def aligned(header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """A table whose first ``left`` columns are flush left, and the others flush right."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    sides = [str.ljust] * left + [str.rjust] * (len(header) - left)
    lines = (
        "  ".join(pad(cell, width) for pad, cell, width in zip(sides, row, widths, strict=True))
        for row in (header, ["-" * width for width in widths], *rows)
    )
    return "\n".join(map(str.rstrip, lines))


def change_in_points(row: Any, baseline: Any) -> str:
    """How a row of a sweep, with its ``accuracy`` and ``error``, differs from the first."""
    change = f"{100 * (row.accuracy - baseline.accuracy):+.2f} +- {100 * row.error:.2f}"
    return "" if row is baseline else change
