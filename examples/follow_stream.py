"""Classify events as a camera would deliver them, and say whenever the class changes.

lapis-snn train --data recordings --root gestures --frame-ms 50 --out qnn.safetensors
lapis-snn convert qnn.safetensors --out snn.safetensors
python examples/follow_stream.py snn.safetensors RECORDING
"""

import argparse
from collections.abc import Iterator

import numpy as np

from lapis_snn import load
from lapis_snn.datasets import read_events
from lapis_snn.streaming import Stream

PACKET_US = 10_000

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="from train --frame-ms, converted or not")
parser.add_argument("recording", help="any file that read_events reads")
parser.add_argument("--time-unit", help="s, ms, us or ns, where the file does not say")
parser.add_argument("--confidence", type=float, default=0.5, help="below it, no class is named")
args = parser.parse_args()


def camera() -> Iterator[tuple[np.ndarray, int]]:
    """Each packet of events, with the time by which it was complete. Put your driver here."""
    events = np.sort(read_events(args.recording, args.time_unit), order="t")
    times = events["t"].copy()
    for start in range(times[0], times[-1] + 1, PACKET_US):
        first, end = times.searchsorted([start, start + PACKET_US])
        yield events[first:end], start + PACKET_US


model = load(args.model)
stream, shown = Stream(model), None
for packet, now in camera():
    try:
        decisions = stream.feed(packet, until=now)
    except ValueError as error:
        print(f"a packet is left out: {error}")
        continue
    for decision in decisions:
        sure = decision.events and decision.logits.softmax(0).max() >= args.confidence
        name = model.class_names[decision.label] if sure else "nothing certain"
        if name != shown:
            print(f"{decision.time / 1e6:.3f} s: {name}")
        shown = name
