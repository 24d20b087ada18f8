"""Telling which array or column is x, y, t and p, in which unit t is, and of which camera."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lapis_snn.datasets.events.arrays import LARGEST_SENSOR, Column

NAMES = {
    "x": "xs?|x(?:pos|coord|addr)[a-z]*",
    "y": "ys?|y(?:pos|coord|addr)[a-z]*",
    "t": "ts?|times?|timestamps?",
    "p": "ps?|on|pols?|polarity|polarities",
}
UNITS = {
    "s": "s|secs?|seconds?",
    "ms": "ms|msecs?|millis|milliseconds?",
    "us": "[uµμ]s|[uµμ]secs?|micros|microseconds?",
    "ns": "ns|nsecs?|nanos|nanoseconds?",
}
# Most text files; Prophesee's CSV and tonic's arrays; MVSEC and the arrays made from N-Caltech101.
ORDERS = ("txyp", "xypt", "xytp")
LIMITS = {"x": (0, LARGEST_SENSOR[0] - 1), "y": (0, LARGEST_SENSOR[1] - 1), "p": (-1, 1)}


class Fields(NamedTuple):
    """The place of each of x, y, t and p among some names, and the unit that t's name states."""

    places: dict[str, int]
    time_unit: str | None = None


def named_fields(names: Iterable[str]) -> Fields:
    """Find the fields that are there, under any of their usual names.

    >>> named_fields(["index", "Time (ms)", "xs", "ys"])
    Fields(places={'t': 1, 'x': 2, 'y': 3}, time_unit='ms')
    """
    places: dict[str, int] = {}
    time_unit = None
    for place, name in enumerate(names):
        field, unit = meaning(name)
        if field in places:
            raise ValueError(f"it has {field} twice, the second time as {name!r}; remove one")
        if field:
            places[field], time_unit = place, unit or time_unit
    return Fields(places, time_unit)


def stated_unit(text: str) -> str | None:
    """The one of ``UNITS`` that a word such as ``"seconds"`` spells."""
    return next((unit for unit, word in UNITS.items() if re.fullmatch(word, text.lower())), None)


def column_order(rows: Column) -> str:
    """The one of ``ORDERS`` that the values of a table ``[N, 4]`` with no header fit.

    >>> column_order(np.array([[5, 7, 1, 100], [3, 9, 0, 250]]))
    'xypt'
    """
    columns = {order: dict(zip(order, rows.T, strict=True)) for order in ORDERS}
    wrong = {order: misfits(fields).sum() for order, fields in columns.items()}
    # A few bad values must not pass the table off as one of another order. They are named later.
    orders = [x for x in ORDERS if wrong[x] <= min(len(rows) // 10 + 1, (len(rows) - 1) // 2)]
    orders = [x for x in orders if (columns[x]["t"][1:] >= columns[x]["t"][:-1]).all()] or orders
    orders = [x for x in orders if wrong[x] == min(wrong[other] for other in orders)]
    if len(orders) != 1:
        known = "; ".join(", ".join(order) for order in orders or ORDERS)
        raise ValueError(
            f"its columns have no names, and their values fit {'each' if orders else 'none'} of "
            f"the orders {known}; name them, as with the header t,x,y,p"
        )
    return orders[0]


def meaning(name: str) -> tuple[str | None, str | None]:
    """The field that a name stands for, and the unit of time that it states."""
    words = re.findall(r"[^\W\d_]+", name.lower())
    if len(words) > 1:
        stem, last = "".join(word for word in words[:-1] if word != "in"), words[-1]
        if re.fullmatch(NAMES["t"], stem) and (unit := stated_unit(last)):
            return "t", unit
        if stem in ("x", "y") and last in ("px", "pixel", "pixels"):
            return stem, None
    name = "".join(words)
    return next((field for field, known in NAMES.items() if re.fullmatch(known, name)), None), None


def misfits(fields: dict[str, Column]) -> Column:
    """For each event, whether one of the given x, y and p is no whole number in its limits."""
    return np.logical_or.reduce(
        [
            fields[name] != fields[name].astype(np.float64).clip(*limits).round()
            for name, limits in LIMITS.items()
            if name in fields
        ]
    )


def chosen_camera(streams: Sequence[str], camera: str | None) -> str:
    """The stream whose name is ``camera``, or holds it.

    >>> chosen_camera(["/davis/left/events", "/davis/right/events"], "left")
    '/davis/left/events'
    """
    if camera is None or (len(streams) == 1 and not re.search("left|right", streams[0].lower())):
        found = list(streams)
    else:
        found = [x for x in streams if x.strip("/") == camera.strip("/")]
        found = found or [x for x in streams if camera.lower() in x.lower()]
    if len(found) != 1:
        raise ValueError(
            f"it holds the event streams {', '.join(streams)}; give camera (--camera) as a part "
            "of the name of just one" + f", which {camera!r} is not" * (camera is not None)
        )
    return found[0]
