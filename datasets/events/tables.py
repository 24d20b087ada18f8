"""Tables of numbers in text, as programs and spreadsheets save them. Errors name no file."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lapis_snn.datasets.events.arrays import Column

BLOCK_LINES = 2**16
LONGEST_PREAMBLE = 1000
DELIMITERS = ";\t|,"
PADDING = f" \n{DELIMITERS}"
# A spreadsheet's #N/A or #REF! is a lost value, not a comment.
COMMENT = re.compile(r'\s*"?(?:#(?!N/A|[A-Z/0]+[!?])|%|//)')
NUMBER = re.compile(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?|true|false", re.I | re.ASCII)
# One comma or point may be a decimal sign; two, or a space, can only part thousands.
GROUPED_NUMBER = re.compile(r"\d{1,3}(?:([\s'])\d{3}(?:\1\d{3})*|([.,])\d{3}(?:\2\d{3})+)")
SPACED_CELL = re.compile(r"[^,]+|[^,]*\d,\d[^,]*")
DOUBTFUL_NUMBER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
# Any letter but an exponent's, as a quick sign that a line may be a header.
NAME = re.compile(r"[^\W\d_eE]")
EXPONENT_NUMBER = re.compile(r"\d(?:[.,](\d+))?[eE]\+(\d+)")


class Block(NamedTuple):
    """Some rows: each one's line number, text and values."""

    numbers: Sequence[int]
    lines: Sequence[str]
    values: Column


@contextmanager
def opened_lines(path: Path) -> Iterator[Iterator[str]]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        if "\0" in (first := file.readline()) + (second := file.readline()):
            raise ValueError("it is not UTF-8 text; save it again as UTF-8")
        yield chain(filter(None, [first, second]), file)


def split_line(
    line: str, columns: int, delimiters: str = DELIMITERS
) -> tuple[str | None, list[str]]:
    """A line's delimiter, which is None for white space, and its cells but the last empty ones."""
    least = max(1, columns - 1)
    delimiter = next((mark for mark in delimiters if line.strip().count(mark) >= least), None)
    if delimiter is None:
        return None, line.replace('"', "").rstrip(PADDING).split()
    text = line.rstrip(PADDING)[: csv.field_size_limit()]
    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    return delimiter, [cell.strip() for cell in cells]


def shortened_numbers(text: str) -> list[str]:
    """Those such as 4.89E+07, which a spreadsheet has saved as it showed them."""
    found = EXPONENT_NUMBER.finditer(text) if "+" in text else ()
    return [match[0] for match in found if len(match[1] or "") < int(match[2])]


class Table:
    """Finds the header and the first row among ``lines``; `blocks` then reads the rows.

    Args:
        names: The columns that are wanted.
        meaning: Which of them a header's cell names, if any.

    Attributes:
        preamble: The lines above the first row.
        header: The cells of the line that names every column, or None.
        places: Where each of ``names`` is: as the header says, or else in the file's own order.
    """

    def __init__(
        self, lines: Iterator[str], names: Sequence[str], meaning: Callable[[str], str | None]
    ) -> None:
        self._names, self._meaning = names, meaning
        start = list(islice(lines, LONGEST_PREAMBLE))
        self.header: list[str] | None = None
        self.preamble: list[str] = []
        for line in start:
            if self._is_row(line):
                break
            self.header = self._as_header(line) or self.header
            self.preamble.append(line)
        rows = start[len(self.preamble) :]
        if len(self.preamble) == LONGEST_PREAMBLE or not (rows or self.header):
            raise ValueError(f"it holds no lines with a number for each of {', '.join(names)}")
        # Sorting a spreadsheet moves its header below the numbers.
        self.header = self.header or self._as_header(next(filter(has_content, rows[::-1]), ""))
        first = rows[0] if rows else ""
        # Commas among as many words as the header has are decimal signs.
        words = first.replace('"', "").split()
        is_spaced = len(words) == len(self.header or ()) and all(map(SPACED_CELL.fullmatch, words))
        self._delimiters = DELIMITERS.replace(",", "") if is_spaced else DELIMITERS
        self._delimiter, cells = split_line(first, len(names), self._delimiters)
        if not self.header:
            self._check_titles(len(cells))
        self.places = self._places(self.header) if self.header else list(range(len(names)))
        self._width = len(self.header or names)
        # A float cannot hold a Unix time in nanoseconds.
        is_long = any(cell.isdecimal() and int(cell) > 2**53 for cell in cells)
        self._dtype, self._lines = np.int64 if is_long else np.float64, chain(rows, lines)

    def blocks(self) -> Iterator[Block]:
        """The rows, with their values in the order of ``places``."""
        number = len(self.preamble) + 1
        while lines := list(islice(self._lines, BLOCK_LINES)):
            yield self._block(range(number, number + len(lines)), lines)
            number += len(lines)

    def cells(self, row: str) -> list[str]:
        return split_line(row, len(self._names), self._delimiters)[1]

    def bad_line(self, number: int, line: str) -> ValueError:
        return ValueError(
            f"line {number} is {line.strip()[:80]!r}, but {', '.join(self._names)} need plain "
            f"numbers, without thousands separators, in {self._width} columns; mend or remove the "
            "line, or name more columns in a header"
        )

    def _is_row(self, line: str) -> bool:
        delimiter, cells = split_line(line, len(self._names))
        numbers, spaced = (
            sum(bool(NUMBER.fullmatch(cell)) for cell in each)
            for each in (cells, line.replace('"', "").split() if self.header else ())
        )
        # A title may hold a number or two, such as the sensor's size.
        least = 1 if self.header or (delimiter and len(cells) == len(self._names)) else 3
        return not COMMENT.match(line) and (numbers >= least or spaced >= 3)

    def _places(self, cells: list[str]) -> list[int]:
        meanings = list(map(self._meaning, cells))
        return [meanings.index(name) for name in self._names if meanings.count(name) == 1]

    def _as_header(self, line: str) -> list[str] | None:
        """A line's cells, if they name each column once. NumPy writes its header as a comment."""
        text = re.sub(r" +(?=[(\[])", "", line.lstrip("#%/ "))
        delimiter, cells = split_line(text, len(self._names))
        may_be_sentence = delimiter is None and (COMMENT.match(line) or ":" in line)
        if may_be_sentence and len(cells) > len(self._names):
            return None
        return cells if len(self._places(cells)) == len(self._names) else None

    def _repeats_header(self, line: str) -> bool:
        """Files that were joined end to end do."""
        return self._places(self._as_header(line) or []) == self.places

    def _check_titles(self, width: int) -> None:
        """To pass over a header such as row,col,time,p would swap two columns."""
        titles = [x for x in enumerate(self.preamble, 1) if has_content(x[1])]
        for number, line in titles[-1:]:
            cells = split_line(line, len(self._names))[1]
            if len(cells) == width and any(map(self._meaning, cells)):
                raise ValueError(
                    f"line {number}, its header {cells}, must name each of "
                    f"{', '.join(self._names)} once; change it"
                )

    def _block(self, numbers: Sequence[int], lines: list[str]) -> Block:
        """Nearly every block is plain numbers; only any other is gone through line by line."""
        if self._count_cells("".join(lines), len(lines)) == self._width * len(lines):
            with suppress(ValueError):
                if len(values := self._parse(lines, self._delimiter)) == len(lines):
                    return Block(numbers, lines, values)
        kept = {
            number: line.rstrip(PADDING)
            for number, line in zip(numbers, lines, strict=True)
            if has_content(line) and not (NAME.search(line) and self._repeats_header(line))
        }
        numbers, lines = list(kept), list(kept.values())
        if not lines:
            return Block([], [], np.empty((0, len(self.places))))
        if max(map(self._count_cells, lines)) <= self._width:
            with suppress(ValueError):
                return Block(numbers, lines, self._parse(lines, self._delimiter))
        rows = [self.cells(line) for line in lines]
        grouped = (GROUPED_NUMBER.fullmatch(cell) for cells in rows for cell in cells)
        mark = next((match[1] or match[2] for match in grouped if match), "")
        plain = [self._plain(*each, mark) for each in zip(numbers, lines, rows, strict=True)]
        return Block(numbers, lines, self._parse(plain, ";"))

    def _plain(self, number: int, line: str, cells: list[str], mark: str) -> str:
        """A row with semicolons, and without the thousands separator ``mark``."""
        cells = [x.replace(mark, "").replace("\N{MINUS SIGN}", "-") for x in cells]
        wanted = [cells[place] if place < len(cells) else "" for place in self.places]
        doubtful = self._delimiter == "," and any(
            "," in cell and DOUBTFUL_NUMBER.fullmatch(cell) for cell in wanted
        )
        if len(cells) > self._width or doubtful or not all(map(NUMBER.fullmatch, wanted)):
            raise self.bad_line(number, line)
        return ";".join(x if place in self.places else "" for place, x in enumerate(cells))

    def _parse(self, lines: list[str], delimiter: str | None) -> Column:
        text = "\n".join(lines).lower().replace("true", "1").replace("false", "0")
        if delimiter:
            text = text.replace(' "', '"')
        if delimiter != ",":
            text = text.replace(",", ".")
        values: Column = np.loadtxt(
            text.replace("\N{MINUS SIGN}", "-").split("\n"),
            self._dtype,
            comments=None,
            delimiter=delimiter,
            usecols=self.places,
            ndmin=2,
            quotechar='"',
        )
        if not np.isfinite(values).all():
            raise ValueError("a value is not finite")
        return values

    def _count_cells(self, text: str, lines: int = 1) -> int:
        return text.count(self._delimiter) + lines if self._delimiter else len(text.split())


def has_content(line: str) -> bool:
    return bool(line.strip(f'{PADDING}"')) and not COMMENT.match(line)
