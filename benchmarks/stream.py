"""How many times as fast as it was recorded each form of a model follows a 128 x 128 stream.

    python -m benchmarks stream
    python -m benchmarks.stream QNN RECORDING --time-unit s

Without arguments, a briefly trained model follows simulated events, 100,000 a second.
"""

import argparse
import dataclasses
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from torch import nn

from benchmarks.harness import describe_machine, print_table, race
from lapis_snn import load
from lapis_snn.cli.starting_models import new_model
from lapis_snn.converters import freeze, to_snn
from lapis_snn.datasets import read_events
from lapis_snn.datasets.events.arrays import Events, make_events
from lapis_snn.streaming import Stream
from lapis_snn.training import RECIPES, train

SECONDS, EVENTS_A_SECOND, PACKET_US = 4, 100_000, 10_000


def circling(turn: int, seed: int) -> Events:
    """A blob that circles once a second, one way or the other, among a tenth of noise."""
    random, count = np.random.default_rng(seed), SECONDS * EVENTS_A_SECOND
    t = np.sort(random.integers(0, SECONDS * 10**6, count))
    angles = turn * 2 * np.pi * t / 1e6
    places = 64 + 35 * np.stack([np.cos(angles), np.sin(angles)]) + random.normal(0, 9, (2, count))
    noise = random.integers(0, 128, (2, count))
    x, y = np.where(random.random(count) < 0.1, noise, places.clip(0, 127).astype(int))
    return make_events({"x": x, "y": y, "t": t, "p": random.integers(0, 2, count)})


def trained_model() -> nn.Module:
    """The SNN's work follows its firing rate, which a short training makes realistic."""
    recipe = dataclasses.replace(RECIPES["stream"], epochs=20)
    with tempfile.TemporaryDirectory() as root:
        for seed in range(8):
            path = Path(root, "train", str(seed % 2), f"{seed}.npy")
            path.parent.mkdir(parents=True, exist_ok=True)
            np.save(path, circling((-1) ** seed, seed))
        qnn, split = new_model("recordings", root, recipe)
        train(qnn, split, recipe)
    return qnn


def follow(model: nn.Module, pieces: list[Events]) -> list[list[float]]:
    stream = Stream(model)
    return [decision.logits.tolist() for piece in pieces for decision in stream.feed(piece)]


def compare(qnn: nn.Module, events: Events) -> None:
    integer_net = freeze(qnn)
    forms = {"QNN": qnn, "integer network": integer_net, "SNN": to_snn(integer_net)}
    first, last = events["t"][[0, -1]]
    packets = np.split(events, events["t"].searchsorted(range(first, last, PACKET_US)))
    if follow(forms["SNN"], packets) != follow(integer_net, [events]):
        raise RuntimeError("the SNN's decisions differ from the integer network's")
    cuts = {"in packets of 10 ms": packets, "in one piece": [events]}
    runs = {f"{x} {cut}": partial(follow, forms[x], cuts[cut]) for x in forms for cut in cuts}
    seconds, recorded = race(runs, rounds=5), (last - first) / 1e6
    print_table(
        f"Times as fast as {recorded:.1f} s with {len(events):,} events were recorded",
        ["network", *cuts],
        [[x, *(recorded / seconds[f"{x} {cut}"] for cut in cuts)] for x in forms],
    )


def main() -> None:
    compare(trained_model(), circling(1, seed=8))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("qnn", help="from train --frame-ms")
    parser.add_argument("recording")
    parser.add_argument("--time-unit")
    args = parser.parse_args()
    print(describe_machine())
    compare(load(args.qnn), read_events(args.recording, args.time_unit))
