"""Text and CSV, one event a line. The reader raises ValueError with the cause alone."""

import re
from collections.abc import Iterator
from pathlib import Path

from lapis_snn.datasets.events.arrays import Column, Events, joined, make_events
from lapis_snn.datasets.events.fields import LIMITS, column_order, meaning, misfits, stated_unit
from lapis_snn.datasets.events.tables import (
    Block,
    Table,
    opened_lines,
    shortened_numbers,
    split_line,
)

FIELDS = "txyp"
# A word, and the remark in brackets that may follow it, as in "time (float s)".
WORD = re.compile(r"(\w+)(?: *[(\[]((?:(?!\b[xy]\b)[^()\[\]])*)[)\]])?")
UNIT_NOTE = re.compile(r"\W*(?:t|time|timestamps?)\W+(?:is |are )?(?:in|units?)\W+(\w+)\W*", re.I)


def read_text(path: Path, time_unit: str | None) -> Events:
    with opened_lines(path) as lines:
        table = Table(lines, FIELDS, lambda cell: meaning(cell)[0])
        return joined(_events(table, _stated_time_unit(table) or time_unit))


def _events(table: Table, time_unit: str | None) -> Iterator[Events]:
    order = FIELDS if table.header else None
    for block in table.blocks():
        order = order or _order(table.preamble, block.values)
        fields = dict(zip(order, block.values.T, strict=True))
        _check_values(block, fields)
        _check_times_are_intact("\n".join(block.lines), fields["t"], time_unit)
        yield make_events(fields, time_unit)


def _order(preamble: list[str], values: Column) -> str:
    """The order that a note such as ``# Format: t y x p`` lists, or else that the values fit."""
    doubt = None
    for number, line in reversed(list(enumerate(preamble, 1))):
        named = "".join(meaning(word)[0] or " " for word, _ in WORD.findall(line))
        runs = (named[at : at + 4] for at in range(len(named)))
        listed = next((run for run in runs if set(run) == set(FIELDS)), None)
        if listed and 2 * misfits(dict(zip(listed, values.T, strict=True))).sum() < len(values):
            return listed
        if 0 <= named.find("y") < named.find("x") and set(named) >= set(FIELDS):
            doubt = number
    if doubt:
        raise ValueError(
            f"line {doubt} names y before x, but not the columns' order; put a header such as "
            "t,y,x,p above the events"
        )
    return column_order(values)


def _stated_time_unit(table: Table) -> str | None:
    """From the time's name, from a row of units below it, or from a note."""
    units, place = [], table.places[0]
    for line in table.preamble:
        if note := UNIT_NOTE.fullmatch(line):
            units.append(stated_unit(note[1]))
        words = [(*meaning(word), remark) for word, remark in WORD.findall(line)]
        if {field for field, _, _ in words} >= set(FIELDS):
            for _, unit, remark in (word for word in words if word[0] == "t"):
                units += [unit, *map(stated_unit, remark.split())]
        elif table.header and place < len(cells := split_line(line, len(FIELDS))[1]):
            units.append(stated_unit(cells[place].strip("()[]")))
    in_header = meaning(table.header[place])[1] if table.header else None
    return in_header or next(filter(None, reversed(units)), None)


def _check_values(block: Block, fields: dict[str, Column]) -> None:
    for name, (low, high) in LIMITS.items():
        if (wrong := misfits({name: fields[name]})).any():
            row, more = int(wrong.argmax()), wrong.sum() - 1
            raise ValueError(
                f"line {block.numbers[row]} has {name} = {fields[name][row]:.12g}, which must be a "
                f"whole number from {low} to {high}; mend or remove that line"
                + f", and at least {more:,} more like it"
                * bool(more)
            )


def _check_times_are_intact(text: str, t: Column, time_unit: str | None) -> None:
    """Refuse times that a spreadsheet has saved as it showed them."""
    # A few may be round numbers, which some programs write in this way.
    if len(short := shortened_numbers(text)) > len(t) / 2:
        raise ValueError(f"times such as {short[0]} have lost digits; export them in full")
    if time_unit in ("us", "ns") and len(broken := t[t % 1 != 0]) and t.max() < 1000:
        raise ValueError(
            f"{broken[0]} is an unlikely time in {time_unit}; check time_unit, or save the file "
            "without thousands separators"
        )
