"""DVS-Gesture's label files and trial lists, as published or as an editor saved them again."""

import re
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from lapis_snn.datasets.events.files import naming
from lapis_snn.datasets.events.tables import (
    DOUBTFUL_NUMBER,
    Table,
    has_content,
    opened_lines,
    shortened_numbers,
    split_line,
)

COLUMNS = {
    "class": "class|label",
    "startTime_usec": "start(?:time(?:usec)?)?",
    "endTime_usec": "end(?:time(?:usec)?)?",
}
TRIAL = re.compile(r"(?:.*[/\\])?(?:([^/\\]+)\.aedat|(user[0-9]+_\w+))", re.IGNORECASE)


class Gesture(NamedTuple):
    """One row of a label file, with its label counted from 0 and its times in microseconds."""

    label: int
    start: int
    stop: int


def read_labels(path: Path, classes: int) -> list[Gesture]:
    """Every gesture of one trial, in order of time."""
    with naming(path), opened_lines(path) as lines:
        gestures = list(_gestures(Table(lines, list(COLUMNS), _meaning), classes))
        if not gestures:
            raise ValueError(f"it lists no gestures; it needs rows of {','.join(COLUMNS)}")
    return sorted(gestures, key=lambda gesture: gesture.start)


def read_trials(path: Path, may_be_empty: bool = False) -> set[str]:
    """The trials that a list names, in lower case and without ``.aedat``."""
    trials: set[str] = set()
    with naming(path) if path.stat().st_size else nullcontext(), opened_lines(path) as lines:
        for number, line in enumerate(lines, 1):
            delimiter, cells = split_line(line, 1) if has_content(line) else (None, [])
            if not (delimiter or all(map(TRIAL.fullmatch, cells))):
                cells = [" ".join(cells)]
            named = {(x[1] or x[2]).casefold() for x in map(TRIAL.fullmatch, cells) if x}
            if trials and cells and not named:
                raise ValueError(f"line {number} is {cells}, not a trial such as user01_led.aedat")
            trials |= named
    if not trials and not may_be_empty:
        raise ValueError(f"{path} lists no trials; it needs lines such as user01_led.aedat")
    return trials


def _gestures(table: Table, classes: int) -> Iterator[Gesture]:
    for number, line in enumerate(table.preamble, 1):
        # With no header, a row that lacks a value would pass for a title.
        if not table.header and re.fullmatch(r"\W*[0-9][\W0-9]*", line) and has_content(line):
            raise table.bad_line(number, line)
    rows = (row for block in table.blocks() for row in zip(*block, strict=True))
    for number, line, values in rows:
        cells = table.cells(line)
        # A spreadsheet may add .0, but 48.000 may mean 48000.
        doubtful = any(
            DOUBTFUL_NUMBER.fullmatch(cells[place]) or shortened_numbers(cells[place])
            for place in table.places
        )
        if doubtful or (values % 1).any() or values.min() < 0:
            raise table.bad_line(number, line)
        label, start, stop = map(int, values)
        if not 1 <= label <= classes:
            raise ValueError(f"line {number}: classes run from 1 to {classes}, got {label}")
        if stop <= start:
            raise ValueError(
                f"line {number}: the gesture ends at {stop}, not after its start at {start}; "
                "the file may be cut short"
            )
        yield Gesture(label - 1, start, stop)


def _meaning(cell: str) -> str | None:
    name = re.sub("[^a-z]", "", cell.lower())
    return next((column for column, known in COLUMNS.items() if re.fullmatch(known, name)), None)
