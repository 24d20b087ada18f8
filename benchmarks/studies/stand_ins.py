"""Write stand-ins for DVS-Gesture and CIFAR10-DVS, laid out as tonic's copies are.

    python -m benchmarks.studies.stand_ins stand-ins --signs DVS_Sign --cifar10 data

DVS_Sign (github.com/najie1314/DVS) has DVS-Gesture's sensor, and its first 11 signs take the
gestures' places. CIFAR10-DVS was recorded from pictures that moved on a screen, which is
simulated here. An accuracy on a stand-in says nothing about the real set.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from lapis_snn.datasets import load_split
from lapis_snn.datasets.cifar import CIFAR10_CLASSES
from lapis_snn.datasets.events.arrays import Events, make_events
from lapis_snn.datasets.events.dvs_gesture import CLASSES, LAST_TRAINING_USER
from tests.datasets import writers

SIDE = 128
LIGHTS = ("led", "natural")
# The picture's top left corner goes once round this diamond, a pixel on each axis at a time.
CORNERS = ((0, 4), (4, 8), (8, 4), (4, 0), (0, 4))
MOVE_MICROSECONDS = 20_000
CONTRAST = 0.3
NOISE_EVENTS = 300
LUMA = torch.tensor([0.299, 0.587, 0.114])


def simulate_events(brightness: np.ndarray, random: np.random.Generator) -> Events:
    """What an event camera gives for the frames ``[steps, H, W]``, with values in 0..1.

    A pixel fires whenever its log brightness has moved by its threshold since its last event.
    Between two frames that brightness changes linearly. Thresholds differ by 10%.
    """
    steps, height, width = brightness.shape
    levels = np.log(brightness + 0.05).reshape(steps, -1)
    levels = (levels - levels[0]) / (CONTRAST * random.normal(1, 0.1, height * width))
    last_event = np.zeros(height * width)
    pixels = [random.integers(height * width, size=NOISE_EVENTS)]
    times = [random.uniform(0, steps - 1, NOISE_EVENTS)]
    signs = [random.choice([-1.0, 1.0], NOISE_EVENTS)]
    for step, (before, after) in enumerate(pairwise(levels)):
        while len(fired := np.flatnonzero(np.abs(after - last_event) >= 1)):
            signs.append(np.sign(after[fired] - last_event[fired]))
            last_event[fired] += signs[-1]
            pixels.append(fired)
            times.append(step + (last_event - before)[fired] / (after - before)[fired])
    t = np.concatenate(times) * MOVE_MICROSECONDS
    order = t.argsort()
    y, x = np.divmod(np.concatenate(pixels)[order], width)
    return make_events({"x": x, "y": y, "t": t[order], "p": np.concatenate(signs)[order]})


def moving(picture: Tensor) -> np.ndarray:
    """The grey frames that a camera sees of an enlarged picture ``[3, H, W]`` on its path."""
    reach = int(np.max(CORNERS))
    grey = torch.einsum("chw,c->hw", picture, LUMA)[None, None]
    screen = interpolate(grey, SIDE + reach, mode="bicubic")[0, 0].clamp(0, 1).numpy()
    legs = map(np.linspace, CORNERS, CORNERS[1:], [reach // 2 + 1] * len(CORNERS))
    path = np.concatenate([CORNERS[:1], *(leg[1:] for leg in legs)]).astype(int)
    return np.stack([screen[top : top + SIDE, left : left + SIDE] for top, left in path])


def write_cifar10_dvs(cifar10: Path, out: Path, count: int) -> None:
    split, random = load_split("cifar10", cifar10, train=True), np.random.default_rng(0)
    for label, name in enumerate(CIFAR10_CLASSES):
        for number, index in enumerate((split.labels == label).nonzero()[:count, 0].tolist()):
            events = simulate_events(moving(split[index][0]), random)
            path = out / "CIFAR10DVS" / name / f"cifar10_{name}_{number}.aedat4"
            writers.created(path).write_bytes(writers.aedat4(events))
    # tonic's own classes download unless they also find an archive.
    (out / "CIFAR10DVS" / "CIFAR10DVS.zip").touch()


def write_dvs_gesture(signs: Path, out: Path) -> None:
    for part, first_user in ("train", 1), ("test", LAST_TRAINING_USER + 1):
        for label in range(len(CLASSES)):
            paths = sorted((signs / part / str(label)).glob("*.csv"), key=lambda x: int(x.stem))
            if not paths:
                raise FileNotFoundError(f"{signs / part / str(label)} holds no CSV file")
            for number, path in enumerate(paths):
                # Six of the published files have a fraction such as 51.1 for a coordinate.
                seconds, *xyp = np.loadtxt(path, delimiter=",").T
                user, light = divmod(number, len(LIGHTS))
                trial = f"ibmGesture{part.title()}/user{first_user + user:02}_{LIGHTS[light]}"
                rows = np.stack([*np.floor(xyp), np.rint(seconds * 1000)], 1).astype(np.int32)
                np.save(writers.created(out / "DVSGesture" / trial / f"{label}.npy"), rows)
        (out / "DVSGesture" / f"ibmGesture{part.title()}.tar.gz").touch()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--signs", type=Path, help="DVS_Sign's folder, with train/ and test/")
    parser.add_argument("--cifar10", type=Path, help="CIFAR-10's folder or its parent")
    parser.add_argument("--count", type=int, default=400, help="pictures of each class")
    args = parser.parse_args()
    if not args.signs and not args.cifar10:
        parser.error("pass --signs, --cifar10 or both")
    if args.signs:
        write_dvs_gesture(args.signs, args.out)
    if args.cifar10:
        write_cifar10_dvs(args.cifar10, args.out, args.count)


if __name__ == "__main__":
    main()
