"""What each node of token reduction must give for one sample, in plain Python.

Their inputs must fit each other, so tests/uncert/test_one_pass.py checks them in pruned networks.
"""

import numpy as np

from lapis_snn import graph


def score(node, codes, *others):
    """The other scores are checked against their formulas in tests/uncert."""
    if node.score == "attention":
        rows = others[0].reshape(-1, len(codes))
        found = sum(row * 2**16 // sum(row) for row in rows)
    else:
        assert node.score == "firing_rate"
        found = (codes != node.coding.silent).sum(1)
    return found[node.fixed[0] : len(codes) - node.fixed[1]]


def select(node, scores, real=None):
    before, after = node.fixed
    others = range(before, before + len(scores))
    ranked = sorted(others, key=lambda at: (real is not None and -real[at], -scores[at - before]))
    chosen = sorted(ranked[: node.shape[0] - before - after])
    return [*range(before), *chosen, *range(others.stop, others.stop + after)]


def scatter(node, x, places):
    rows = dict(zip(places, x, strict=True))
    return [rows.get(place, 0 * x[0]) for place in range(node.shape[0])]


def group(node, codes, kept):
    free = range(node.fixed[0], len(kept) - node.fixed[1])
    return [
        list(kept).index(at)
        if at in kept
        else min(free, key=lambda x: abs(row - codes[kept[x]]).sum())
        for at, row in enumerate(codes)
    ]


def sizes(node, groups, earlier=1):
    return [((groups == each) * earlier).sum() for each in range(node.shape[0])]


def merge(node, x, groups, earlier=1):
    members = [(groups == each) * earlier for each in range(node.shape[0])]
    return [(2 * weights.dot(x) + sum(weights)) // max(1, 2 * sum(weights)) for weights in members]


def weigh(node, affinities, sizes):
    rows = (affinities * sizes).reshape(-1, len(sizes))
    halved = [row >> max(0, int(max(row)).bit_length() - 15) for row in rows]
    return np.reshape(halved, affinities.shape)


def stretch(node, membrane):
    bias = np.asarray(node.bias)
    return (2 * (membrane - bias) * node.tokens + node.kept) // (2 * node.kept) + bias


TOKEN_ORACLES = {
    graph.Score: score,
    graph.Unpadded: lambda node, x: [token != node.padding or all(x == token) for token in x],
    graph.Select: select,
    graph.Gather: lambda node, x, places: [x[place] for place in places],
    graph.Scatter: scatter,
    graph.Group: group,
    graph.Sizes: sizes,
    graph.Merge: merge,
    graph.Weigh: weigh,
    graph.Stretch: stretch,
}
