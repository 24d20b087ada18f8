"""Replay a file of `export_vectors` in plain numpy, and check every value in it.

python examples/replay_vectors.py VECTORS.npz

It imports nothing of lapis-snn. Take it as the golden model of a test bench: RULES gives the
arithmetic of each type of node.
"""

import argparse
import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

Array, Node = np.ndarray, SimpleNamespace
DEFAULTS = {"signed": False, "weight_signed": False, "dead_zone": None}


def replay(path: Path) -> tuple[dict[str, Any], dict[str, Array], dict[str, Array]]:
    """Every node's output, from the inputs and the parameters alone, and the file's own arrays."""
    with np.load(path, allow_pickle=False) as file:
        arrays = dict(file)
    graph, values = json.loads(str(arrays["graph"])), {}
    for fields in graph["nodes"]:
        own = {
            key.rpartition("/")[2]: x.astype(np.int64) if x.dtype.kind in "iub" else x
            for key, x in arrays.items()
            if key.rpartition("/")[0] == fields["name"]
        }
        own["given"] = own["output"] if fields["type"] == "Score" else None
        for result in ("output", "held", "fall"):
            own.pop(result, None)
        node = SimpleNamespace(**(DEFAULTS | fields | own))
        node.top = node.window * (1 + node.signed)
        output = RULES[node.type](node, *(values[name] for name in node.inputs))
        values[node.name] = output if node.dead_zone is None else silenced(node, output)
    return graph, values, arrays


def first_spikes(node: Node, reaches: Callable[[int], Array]) -> Array:
    """Step by step. ``reaches(code)`` says where a membrane is at that code's level or past it."""
    times = np.full(reaches(1).shape, node.window)
    for step in reversed(range(node.window)):
        times[reaches(node.top - step)] = step
        if node.signed:
            times[~reaches(step + 1)] = node.top - step
    return times


def fired(node: Node, held: Array, fall: Array | int) -> Array:
    return first_spikes(node, lambda code: held >= code * fall)


def silenced(node: Node, times: Array) -> Array:
    late = abs(node.window - times) <= node.dead_zone
    late[:, : node.spared_tokens] = False
    return np.where(late, node.window, times)


def values_of(node: Node, x: Array) -> Array:
    """z: what the spikes stand for, negative on an OFF line."""
    if getattr(node, "pooled", False):
        return np.tensordot(x, node.window - np.arange(node.window), (1, 0))
    return node.window - x


def encode(node: Node) -> Array:
    scaled = node.input * (1 / np.float32(node.step)) + np.float32(0.5)
    return node.top - (np.floor(scaled).astype(np.int64) + node.zero_point).clip(0, node.top)


def taps(
    node: Node, x: Array, size: Sequence[int], fill: Array | int
) -> Iterator[tuple[tuple[int, ...], Array]]:
    """What each tap of a sliding window sees."""
    fill = np.reshape(fill, (-1, *[1] * len(size)))
    padded = np.pad(x - fill, [(0, 0), (0, 0), *node.padding]) + fill
    for tap in np.ndindex(*size):
        axes = zip(tap, node.dilation, node.stride, node.shape[1:], strict=True)
        yield tap, padded[(..., *(slice(k * d, k * d + n * s, s) for k, d, s, n in axes))]


def conv(node: Node, x: Array) -> Array:
    sums, groups = 0, node.groups
    fill = node.padding_codes - node.signed * node.window
    for tap, seen in taps(node, values_of(node, x), node.weight.shape[2:], fill):
        weight = node.weight[(..., *tap)].reshape(groups, -1, node.weight.shape[1])
        sums = sums + weight @ seen.reshape(len(x), groups, weight.shape[2], -1)
    return node.gain * sums.reshape(len(x), *node.shape) + node.bias


def sum_pool(node: Node, x: Array) -> Array:
    if node.of_spikes:
        x = np.stack([x == step for step in range(node.window)], 1)
    axis = node.axis + (node.kind == "counts")
    return np.moveaxis(np.moveaxis(x, axis, -1) @ node.members.T, -1, axis)


def ladder(node: Node, membrane: Array) -> Array:
    def reaches(code: int) -> Array:
        below = code <= node.lower.shape[-1] and membrane <= node.lower[..., code - 1]
        return (membrane >= node.upper[..., code - 1]) | below

    return first_spikes(node, reaches)


def norm(node: Node, x: Array) -> Array:
    axes, width = tuple(range(-node.axes, 0)), math.prod(node.shape[-node.axes :])
    x = x - node.centred * (x.sum(axes, keepdims=True) // width)
    largest = np.maximum(abs(x).max(axes, keepdims=True), node.floor)
    shift = np.vectorize(lambda size: max(0, int(size).bit_length() - 16))(largest)
    x, floor = x >> shift, node.floor >> shift
    root = np.vectorize(math.isqrt)((x * x).sum(axes, keepdims=True) // width + floor * floor)
    return divided(node, x, root.clip(min=1))


def divided(node: Node, x: Array, divisor: Array) -> Array:
    return fired(node, x * node.gain + divisor * node.offset, 4096 * divisor)


def by_head(x: Array, heads: int) -> Array:
    return x.reshape(*x.shape[:-1], heads, -1).swapaxes(-2, -3)


def of_head(table: Array, places: Array) -> Array:
    return table[np.arange(len(table))[:, None, None], places]


def masked(node: Node, scores: Array, tokens: Array | None) -> tuple[Array, Array]:
    """The scores with their offsets, and which of them are hidden."""
    grouped = scores.reshape(len(scores), -1, *scores.shape[-3:]) + node.offsets
    hidden = np.broadcast_to(node.hidden > 0, grouped.shape)
    if tokens is not None:
        hidden = hidden | (tokens == node.padding)[:, None, None, None]
    hidden = hidden & ~hidden.all(-1, keepdims=True)
    return grouped.reshape(scores.shape), hidden.reshape(scores.shape)


def affinity(node: Node, q: Array, k: Array, tokens: Array | None = None) -> Array:
    q, k = by_head(q, node.shape[-3]), by_head(k, node.shape[-3])
    distances = abs(q[..., None, :] - k[..., None, :, :]).sum(-1)
    if node.type == "MaskedAffinity":
        distances, hidden = masked(node, distances, tokens)
        distances = np.where(hidden, -1, distances >> node.shifts[:, None, None])
    octaves = of_head(node.octaves, distances)
    shifts = (octaves - octaves.min(-1, keepdims=True)).clip(max=15)
    return 8 * of_head(node.mantissas, distances) >> shifts


def dot_affinity(node: Node, q: Array, k: Array, tokens: Array | None = None) -> Array:
    q, k = (by_head(z, node.shape[-3]) for z in (node.top - q - node.zero_points, node.window - k))
    scores = q @ k.swapaxes(-1, -2)
    if node.type == "MaskedDotAffinity":
        scores, hidden = masked(node, scores, tokens)
        scores[hidden] = -(2**50)
    gaps = scores.max(-1, keepdims=True) - scores >> node.shifts[:, None, None]
    return of_head(node.table, gaps.clip(max=node.table.shape[1] - 1))


def mixed(node: Node, affinities: Array, v: Array) -> Array:
    top = getattr(node, "input_window", node.window) * (1 + getattr(node, "input_signed", False))
    sums, row = (
        affinities @ by_head(top - v, affinities.shape[-3]),
        affinities.sum(-1, keepdims=True),
    )
    divisor = row if node.normalize == "exact" else 2 ** np.rint(np.log2(row)).astype(np.int64)
    if node.type == "Attend":
        times = fired(node, sums + divisor // 2, divisor)
    else:
        times = divided(node, sums - row * node.zero_points, divisor)
    return times.swapaxes(-2, -3).reshape(len(v), *node.shape)


def pad(node: Node, x: Array) -> Array:
    sides = [(node.before, node.after) if axis == node.axis else (0, 0) for axis in range(x.ndim)]
    return np.pad(x, sides)


def embed(node: Node, tokens: Array) -> Array:
    if node.padding is not None:
        real = tokens != node.padding
        tokens = node.padding + real * real.cumsum(-1)
    return node.table[tokens]


def product(node: Node, first: Array, second: Array) -> Array:
    weights = node.weight_window * (1 + node.weight_signed) - first - node.weight_zero_point
    return weights * (node.top - second - node.zero_point)


def masked_mean(node: Node, x: Array, tokens: Array) -> Array:
    real = (tokens != node.padding)[..., None]
    return 256 * (x * real).sum(1) // real.sum(1).clip(min=1)


def batch_axes(node: Node) -> int:
    return 2 if node.kind == "counts" else 1


def permute(node: Node, x: Array) -> Array:
    lead = batch_axes(node)
    return x.transpose(*range(lead), *(axis + lead - 1 for axis in node.axes[1:]))


def score(node: Node, times: Array, *others: Array) -> Array:
    """The manual's page on tokens defines the other scores, which are taken from the file."""
    if node.score != "attention":
        return node.given
    received = (others[0] * 2**16 // others[0].sum(-1, keepdims=True)).sum((1, 2))
    return received[:, node.fixed[0] : times.shape[1] - node.fixed[1]]


def select(node: Node, scores: Array, real: Array | None = None) -> Array:
    before, after = node.fixed
    ranks = np.argsort(np.argsort(-scores, kind="stable"))
    if real is not None:
        places, padding = np.arange(scores.shape[1]), real[:, before : real.shape[1] - after] == 0
        ranks = np.where(padding, len(places) + places, ranks)
    ranks = np.pad(ranks, [(0, 0), (before, after)], constant_values=-1)
    return np.sort(np.argsort(ranks)[:, : node.shape[0]])


def gather(x: Array, places: Array) -> Array:
    return x[np.arange(len(x))[:, None], places]


def members(node: Node, groups: Array, sizes: Array | None = None) -> Array:
    """``[B, groups, tokens]``: for how many each token counts in each group."""
    belongs = groups[:, None] == np.arange(node.shape[0])[:, None]
    return belongs * (1 if sizes is None else sizes[:, None])


def group(node: Node, times: Array, kept: Array) -> Array:
    before, after = node.fixed
    free = gather(times, kept[:, before : kept.shape[1] - after])
    groups = abs(times[:, :, None] - free[:, None]).sum(-1).argmin(-1) + before
    np.put_along_axis(groups, kept, np.arange(kept.shape[1]), 1)
    return groups


def merge(node: Node, x: Array, *grouping: Array) -> Array:
    weights, are_spikes = members(node, *grouping), node.kind == "spikes"
    held = weights.sum(-1, keepdims=True).clip(min=1)
    means = (weights @ (node.top - x if are_spikes else x) + held // 2) // held
    return node.top - means if are_spikes else means


def weigh(node: Node, affinities: Array, sizes: Array) -> Array:
    weighed = affinities * sizes[:, None, None]
    bits = np.frexp(weighed.max(-1, keepdims=True))[1]
    return weighed >> (bits - 15).clip(min=0)


RULES = {
    "Encode": encode,
    "EncodeOnLadder": lambda n: n.top - (n.input[..., None] >= np.float64(n.levels)).sum(-1),
    "Tokens": lambda n: n.input,
    "Embed": embed,
    "MaskedMean": masked_mean,
    "Product": product,
    "MatrixProduct": lambda n, weights, x: (n.top - x - n.zero_point) @ weights,
    "Linear": lambda n, x: n.gain * (values_of(n, x) @ n.weight.T) + n.bias,
    "Conv": conv,
    "Skip": lambda n, x: n.weight * values_of(n, x) + n.bias,
    "Sum": lambda n, *parts: sum(g * x for g, x in zip(n.gains, parts, strict=True)) + n.bias,
    "Narrow": lambda n, x: (x + 2**n.shifts // 2) >> n.shifts,
    "Rectify": lambda n, x: x.clip(min=0),
    "Fire": lambda n, x: fired(n, x + n.threshold // 2 + n.zero_point * n.threshold, n.threshold),
    "Ladder": ladder,
    "Norm": norm,
    "MaxPool": lambda n, x: np.min([seen for _, seen in taps(n, x, n.size, n.top)], 0),
    "SumPool": sum_pool,
    "Affinity": affinity,
    "DotAffinity": dot_affinity,
    "MaskedAffinity": affinity,
    "MaskedDotAffinity": dot_affinity,
    "Attend": mixed,
    "Mix": mixed,
    "Reshape": lambda n, x: x.reshape(*x.shape[: batch_axes(n)], *n.shape),
    "Permute": permute,
    "Concat": lambda n, *parts: np.concatenate(parts, n.axis + batch_axes(n) - 1),
    "Take": lambda n, x: x.take(n.indices, n.axis + batch_axes(n) - 1),
    "Pad": pad,
    "PadSpikes": lambda n, x: n.top - n.codes - pad(n, n.top - x - n.codes),
    "Unpadded": lambda n, x: 1 * ((x != n.padding) | (x == n.padding).all(1, keepdims=True)),
    "Score": score,
    "Select": select,
    "Gather": lambda n, x, places: gather(x, places),
    "Scatter": lambda n, x, places: members(n, places) @ x,
    "Group": group,
    "Sizes": lambda n, *grouping: members(n, *grouping).sum(-1),
    "Merge": merge,
    "Weigh": weigh,
    "Stretch": lambda n, x: ((x - n.bias) * n.tokens + n.kept // 2) // n.kept + n.bias,
    "Readout": lambda n, x: (x * np.float64(n.unit)).astype(np.float32),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("vectors", type=Path)
    _, values, arrays = replay(parser.parse_args().vectors)
    for name, found in values.items():
        if wrong := np.count_nonzero(found != arrays[f"{name}/output"]):
            raise SystemExit(f"{name}: {wrong:,} of {found.size:,} values differ from the file's")
    print(f"all {sum(x.size for x in values.values()):,} values of {len(values)} nodes are equal")


if __name__ == "__main__":
    main()
