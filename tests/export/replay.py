"""A test bench in plain numpy, written from the table in docs/reference/vectors.md."""

import json
import math
from types import SimpleNamespace

import numpy as np


def replay(path):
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
        for result in ("output", "held", "fall"):
            own.pop(result, None)
        node = SimpleNamespace(**(fields | own))
        values[node.name] = RULES[node.type](node, *(values[name] for name in node.inputs))
    return graph, values, arrays


def fired(node, held, fall):
    """Step by step: the first step in which the membrane reaches the falling level."""
    times = np.full(np.broadcast_shapes(held.shape, np.shape(fall)), node.window)
    for step in reversed(range(node.window)):
        times[held >= (node.window - step) * fall] = step
    return times


def codes(node, x):
    if getattr(node, "pooled", False):
        return np.tensordot(x, node.window - np.arange(node.window), (1, 0))
    return node.window - x


def encode(node):
    scaled = node.input * (1 / np.float32(node.step)) + np.float32(0.5)
    return node.window - (np.floor(scaled).astype(np.int64) + node.zero_point).clip(0, node.window)


def taps(node, x, size, fill):
    """What each tap of a sliding window sees."""
    fill = np.reshape(fill, (-1, *[1] * len(size)))
    padded = np.pad(x - fill, [(0, 0), (0, 0), *node.padding]) + fill
    for tap in np.ndindex(*size):
        axes = zip(tap, node.dilation, node.stride, node.shape[1:], strict=True)
        yield tap, padded[(..., *(slice(k * d, k * d + n * s, s) for k, d, s, n in axes))]


def conv(node, x):
    sums, groups = 0, node.groups
    for tap, seen in taps(node, codes(node, x), node.weight.shape[2:], node.padding_codes):
        weight = node.weight[(..., *tap)].reshape(groups, -1, node.weight.shape[1])
        sums = sums + weight @ seen.reshape(len(x), groups, weight.shape[2], -1)
    return node.gain * sums.reshape(len(x), *node.shape) + node.bias


def sum_pool(node, x):
    if node.of_spikes:
        x = np.stack([x == step for step in range(node.window)], 1)
    axis = node.axis + (node.kind == "counts")
    return np.moveaxis(np.moveaxis(x, axis, -1) @ node.members.T, -1, axis)


def ladder(node, membrane):
    times = np.full(membrane.shape, node.window)
    for code in range(1, node.window + 1):
        reached = membrane >= node.upper[..., code - 1]
        if code <= node.lower.shape[-1]:
            reached |= membrane <= node.lower[..., code - 1]
        times[reached] = node.window - code
    return times


def norm(node, x):
    axes, width = tuple(range(-node.axes, 0)), math.prod(node.shape[-node.axes :])
    x = x - node.centred * (x.sum(axes, keepdims=True) // width)
    largest = np.maximum(abs(x).max(axes, keepdims=True), node.floor)
    shift = np.vectorize(lambda size: max(0, int(size).bit_length() - 16))(largest)
    x, floor = x >> shift, node.floor >> shift
    root = np.vectorize(math.isqrt)((x * x).sum(axes, keepdims=True) // width + floor * floor)
    return divided(node, x, root.clip(min=1))


def divided(node, x, divisor):
    return fired(node, x * node.gain + divisor * node.offset, 4096 * divisor)


def by_head(x, heads):
    return x.reshape(*x.shape[:-1], heads, -1).swapaxes(-2, -3)


def of_head(table, places):
    return table[np.arange(len(table))[:, None, None], places]


def masked(node, scores, tokens):
    """The scores with their offsets, and which of them are hidden."""
    grouped = scores.reshape(len(scores), -1, *scores.shape[-3:]) + node.offsets
    hidden = np.broadcast_to(node.hidden > 0, grouped.shape)
    if tokens is not None:
        hidden = hidden | (tokens == node.padding)[:, None, None, None]
    hidden = hidden & ~hidden.all(-1, keepdims=True)
    return grouped.reshape(scores.shape), hidden.reshape(scores.shape)


def affinity(node, q, k, tokens=None):
    q, k = by_head(q, node.shape[-3]), by_head(k, node.shape[-3])
    distances = abs(q[..., None, :] - k[..., None, :, :]).sum(-1)
    if node.type == "MaskedAffinity":
        distances, hidden = masked(node, distances, tokens)
        distances = np.where(hidden, -1, distances >> node.shifts[:, None, None])
    octaves = of_head(node.octaves, distances)
    shifts = (octaves - octaves.min(-1, keepdims=True)).clip(max=15)
    return 8 * of_head(node.mantissas, distances) >> shifts


def dot_affinity(node, q, k, tokens=None):
    q, k = (by_head(z, node.shape[-3]) for z in (codes(node, q) - node.zero_points, codes(node, k)))
    scores = q @ k.swapaxes(-1, -2)
    if node.type == "MaskedDotAffinity":
        scores, hidden = masked(node, scores, tokens)
        scores[hidden] = -(2**50)
    gaps = scores.max(-1, keepdims=True) - scores >> node.shifts[:, None, None]
    return of_head(node.table, gaps.clip(max=node.table.shape[1] - 1))


def mixed(node, affinities, v):
    z = by_head(getattr(node, "input_window", node.window) - v, affinities.shape[-3])
    sums, row = affinities @ z, affinities.sum(-1, keepdims=True)
    divisor = row if node.normalize == "exact" else 2 ** np.rint(np.log2(row)).astype(np.int64)
    if node.type == "Attend":
        times = fired(node, sums + divisor // 2, divisor)
    else:
        times = divided(node, sums - row * node.zero_points, divisor)
    return times.swapaxes(-2, -3).reshape(len(v), *node.shape)


def pad(node, x):
    sides = [(node.before, node.after) if axis == node.axis else (0, 0) for axis in range(x.ndim)]
    return np.pad(x, sides)


def embed(node, tokens):
    if node.padding is not None:
        real = tokens != node.padding
        tokens = node.padding + real * real.cumsum(-1)
    return node.table[tokens]


def product(node, first, second):
    weights = node.weight_window - first - node.weight_zero_point
    return weights * (codes(node, second) - node.zero_point)


def masked_mean(node, x, tokens):
    real = (tokens != node.padding)[..., None]
    return 256 * (x * real).sum(1) // real.sum(1).clip(min=1)


def batch_axes(node):
    return 2 if node.kind == "counts" else 1


def permute(node, x):
    lead = batch_axes(node)
    return x.transpose(*range(lead), *(axis + lead - 1 for axis in node.axes[1:]))


RULES = {
    "Encode": encode,
    "EncodeOnLadder": lambda n: n.window - (n.input[..., None] >= np.float64(n.levels)).sum(-1),
    "Tokens": lambda n: n.input,
    "Embed": embed,
    "MaskedMean": masked_mean,
    "Product": product,
    "Linear": lambda n, x: n.gain * (codes(n, x) @ n.weight.T) + n.bias,
    "Conv": conv,
    "Skip": lambda n, x: n.weight * codes(n, x) + n.bias,
    "Sum": lambda n, *parts: sum(g * x for g, x in zip(n.gains, parts, strict=True)) + n.bias,
    "Narrow": lambda n, x: (x + 2**n.shifts // 2) >> n.shifts,
    "Rectify": lambda n, x: x.clip(min=0),
    "Fire": lambda n, x: fired(n, x + n.threshold // 2 + n.zero_point * n.threshold, n.threshold),
    "Ladder": ladder,
    "Norm": norm,
    "MaxPool": lambda n, x: np.min([seen for _, seen in taps(n, x, n.size, n.window)], 0),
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
    "PadSpikes": lambda n, x: n.window - n.codes - pad(n, codes(n, x) - n.codes),
    "Readout": lambda n, x: (x * np.float64(n.unit)).astype(np.float32),
}
