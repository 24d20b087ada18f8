"""Pictures of a spiking network at work."""

import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from lapis_snn.common.files import PathLike, check_writable, replacing
from lapis_snn.common.text import printable
from lapis_snn.datasets.events.arrays import Events
from lapis_snn.datasets.events.framing import ToFrames
from lapis_snn.datasets.preprocessing import Preprocessing
from lapis_snn.graph import Conv, SpikingNetwork
from lapis_snn.graph.nodes.attention import Affinities
from lapis_snn.nn.network import Network
from lapis_snn.streaming import Decision

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["spikes_and_attention", "timeline"]

CREATOR = "lapis-snn"
_NEURONS_A_LAYER = 48
_MOST_LABELS = 24
_LINES = {1: ("ON", "tab:blue"), -1: ("OFF", "tab:orange")}
# Class, distillation and register tokens.
_MOST_LEADING_TOKENS = 8
_STRIP_FRAMES, _MOST_CLASSES = 10, 9


def spikes_and_attention(snn: SpikingNetwork, image: Tensor) -> "Figure":
    """Draw an image ``[C, H, W]``, the spikes that it causes, and its attention.

    With a class token, the attention is what that token gives to each patch: the median of all
    heads and blocks. Without, it is the last block's matrix for its first head.
    The raster shows some neurons of every layer, each layer in the window in which it fires.
    """
    from matplotlib.figure import Figure

    snn = SpikingNetwork.of(snn)
    if image.dim() != 3 or image.isnan().any():
        raise ValueError(f"image must be one sample [C, H, W] without NaN, got {list(image.shape)}")
    traced = snn.trace(image[None].to(snn.device))
    values = {node.name: x[0].cpu() for node, x in traced if node.kind != "membrane"}
    affinities = [node for node in snn if isinstance(node, Affinities)]
    if not affinities:
        raise ValueError("this network has no attention to draw; snn.record(x) gives its spikes")

    grid = _patch_grid(snn, affinities)
    figure = Figure(figsize=(12, 4.4), layout="constrained")
    if grid:
        panels = figure.subplot_mosaic([["input", "attention", "raster"]], width_ratios=[1, 1, 1.4])
    else:
        mosaic: Any = [["input", "raster"], ["attention", "raster"]]
        panels = figure.subplot_mosaic(mosaic, width_ratios=[1, 4])
    coding = snn.layers[0].coding
    pixels = coding.codes(values[snn.layers[0].name]) / coding.top
    if isinstance(snn.preprocessing, Preprocessing):
        pixels = snn.preprocessing.pixels(image.cpu()).clamp(0, 1)
    shown = pixels.permute(1, 2, 0) if len(pixels) == 3 else pixels.mean(0)
    panels["input"].imshow(shown.numpy(), cmap="gray_r")
    label = int(values[snn.signature.outputs[0]].argmax())
    name = printable(snn.class_names[label] if snn.class_names else label)
    panels["input"].set_title(f"Input, read as {name.split(', ')[0]}", parse_math=False)
    panels["input"].set(xticks=[], yticks=[])

    weights = [values[x.name] / values[x.name].sum(2, keepdim=True) for x in affinities]
    if grid:
        given = torch.cat([x[:, 0, -grid[0] * grid[1] :] for x in weights]).median(0).values
        # Late blocks park their attention on a few empty patches, which would outshine the rest.
        given = given.clamp(max=given.quantile(0.95)).view(grid)
        panels["attention"].imshow(given.numpy(), cmap="magma", interpolation="bicubic")
        panels["attention"].set(title="The class token's attention", xticks=[], yticks=[])
    else:
        panels["attention"].imshow(weights[-1][0].numpy(), cmap="Blues")
        panels["attention"].set(
            title="Attention", xlabel="key", ylabel="query", xticks=[], yticks=[]
        )
    _draw_raster(panels["raster"], snn, values)
    return figure


def timeline(model: Network[Any], events: Events, decisions: Sequence[Decision]) -> "Figure":
    """Draw a `Stream`'s decisions over time, above a strip of the events that it was fed.

    The band shows the decision, and the curves the probability of each class. The classes that
    lead longest have a colour. In the strip, red pixels got brighter, and blue ones darker.
    """
    from matplotlib.figure import Figure

    if not decisions or not len(events["t"]):
        raise ValueError("there is no decision to draw; feed a recording, and then call flush")
    start, sensor_size = int(np.min(events["t"])), model.preprocessing.sensor_size
    seconds = np.array([x.time - start for x in decisions]) / 1e6
    # A decision holds until the next, and the last is shown for as long.
    edges = np.append(seconds, seconds[-1] + model.preprocessing.frame_ms / 1000)
    strip_height = min(2.5, 10 / _STRIP_FRAMES * sensor_size[1] / sensor_size[0])
    figure = Figure(figsize=(12, 3.6 + strip_height), layout="constrained")
    band, curves, strip = figure.subplots(3, sharex=True, height_ratios=[0.25, 2.5, strip_height])

    logits, labels = torch.stack([x.logits for x in decisions]), [x.label for x in decisions]
    shares = (logits if model.signature.softmax == "softmax" else logits.softmax(1)).numpy()
    leaders = [label for label, _ in Counter(labels).most_common(_MOST_CLASSES)]
    # C7 is the grey of all other classes.
    colours = {label: f"C{at + (at >= 7)}" for at, label in enumerate(leaders)}
    others = [label for label in shares.max(0).argsort()[::-1] if label not in colours]
    for label in others[:_MOST_LABELS]:
        curves.stairs(100 * shares[:, label], edges, baseline=None, color="0.8")
    lines = [
        curves.stairs(100 * shares[:, label], edges, baseline=None, color=colour, linewidth=2)
        for label, colour in colours.items()
    ]
    names = [printable(model.class_names[x] if model.class_names else x) for x in leaders]
    legend = curves.legend(lines, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    curves.set(ylabel="probability, %", ylim=(0, 102))
    firsts = np.flatnonzero(np.diff(labels, prepend=-1))
    spans = list(zip(edges[firsts], np.diff(edges[[*firsts, -1]]), strict=True))
    band.broken_barh(spans, (0, 1), facecolors=[colours.get(labels[at], "0.8") for at in firsts])
    band.set(title="The decision over time", yticks=[], ylim=(0, 1))

    frames = ToFrames(sensor_size, _STRIP_FRAMES, "time", start, edges[-1] * 1e6)(events)
    balance = np.hstack([on - off for off, on in frames])
    # A percentile, so that one hot pixel cannot wash out the picture.
    limit = max(1.0, np.percentile(np.abs(balance), 99))
    extent = (0, edges[-1], 0, 1)
    strip.imshow(balance, cmap="RdBu_r", vmin=-limit, vmax=limit, extent=extent, aspect="auto")
    strip.vlines(np.linspace(0, edges[-1], _STRIP_FRAMES + 1), 0, 1, color="0.6", linewidth=0.6)
    strip.set(xlabel="time since the first event, s", yticks=[], xlim=extent[:2], ylim=(0, 1))
    return figure


def check_picture_path(path: PathLike) -> Path:
    """Refuse a path that cannot be written, or whose ending names no picture format."""
    target = check_writable(path)
    if target.suffix.lower() not in (".png", ".jpg", ".jpeg", ".svg", ".pdf", ".webp"):
        raise ValueError(f"{target} must end in .png, .jpg, .svg, .pdf or .webp")
    return target


def write(figure: "Figure", path: PathLike) -> None:
    """Save a figure with the mark by which a later command knows that it may replace it."""
    form = Path(path).suffix[1:].lower()
    options: Any = {"metadata": {"Creator": CREATOR}}
    if form not in ("svg", "pdf"):
        exif = Image.Exif()
        exif[ExifTags.Base.Software] = CREATOR
        options = {"pil_kwargs": {"exif": exif.tobytes()}}
    with replacing(check_picture_path(path)) as temporary:
        figure.savefig(temporary, dpi=110, format=form, **options)


def _patch_grid(snn: SpikingNetwork, affinities: list[Affinities]) -> tuple[int, ...] | None:
    """Rows and columns of patches, if in every block they follow a class token."""
    keys = {node.shape[-1] for node in affinities}
    grids = (node.shape[1:] for node in snn if isinstance(node, Conv) and len(node.shape) == 3)
    fitting = (x for x in grids if 0 < min(keys) - x[0] * x[1] <= _MOST_LEADING_TOKENS)
    return next(fitting, None) if len(keys) == 1 else None


def _draw_raster(axes: "Axes", snn: SpikingNetwork, values: dict[str, Tensor]) -> None:
    stages, starts = snn.schedule(), [0, *itertools.accumulate(snn.stage_steps())]
    layers = [node for node in snn if node.fires]
    for row, node in enumerate(layers):
        times = values[node.name].flatten()
        # Evenly spaced neurons could all be of one channel.
        chosen = torch.randperm(len(times), generator=torch.Generator().manual_seed(0))
        times = times[chosen[:_NEURONS_A_LAYER]].long()
        steps = starts[stages[node.name]] + node.coding.steps(times)
        heights = row + torch.arange(len(times)) / len(times) * 0.8 - 0.4
        signs = node.coding.signs(times)
        # Both lines in one call, so that the dots of neither all lie on top.
        colours = [_LINES[sign][1] for sign in signs[signs != 0].tolist()]
        axes.scatter(steps[signs != 0], heights[signs != 0], 4, colours, linewidths=0)
    if any(node.signed for node in layers):
        keys = [axes.plot([], "o", color=colour, label=line)[0] for line, colour in _LINES.values()]
        axes.legend(handles=keys, loc="upper right")
    if len(layers) <= _MOST_LABELS:
        names = [printable(node.name) for node in layers]
        axes.set_yticks(range(len(layers)), names, fontsize=8, parse_math=False)
        axes.set_xticks(starts)
    else:
        axes.set_ylabel("layer")
    axes.grid(axis="x", color="0.9")
    axes.set(title="Each neuron fires at most once", xlabel="time step", axisbelow=True)
    axes.invert_yaxis()
