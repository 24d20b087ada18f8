"""For each node type: small nodes of it, and what they must give, in plain integer arithmetic.

An oracle takes one sample's inputs as numpy arrays of Python integers, which cannot overflow.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
import torch

from lapis_snn import graph
from lapis_snn.graph.nodes.attention import affinity_table

WINDOW = 7


@dataclass
class Case:
    """A node, the kind and shape of each input, its oracle, and some of its operations' counts."""

    node_type: type
    inputs: list[tuple[str, tuple[int, ...]]]
    kind: str
    shape: tuple[int, ...]
    fields: dict
    oracle: Callable
    operations: dict[str, int] = field(default_factory=dict)
    window: int = WINDOW


CASES: list[Callable[[], Case]] = []


def case(make):
    CASES.append(make)
    return make


def ints(low, high, *shape, dtype=torch.int64):
    return torch.randint(low, high + 1, shape).to(dtype)


def exact(tensor):
    return np.array(tensor.tolist(), dtype=object)


def each(function, *arrays):
    return np.vectorize(function, otypes=[object])(*arrays)


def to_codes(quotients, window=WINDOW):
    return each(lambda x: min(max(math.floor(x), 0), window), quotients)


def by_head(tokens, heads):
    return tokens.reshape(len(tokens), heads, -1).transpose(1, 0, 2)


@case
def encode():
    def oracle(x):
        return to_codes(each(Fraction, x) * [[4], [2]] + Fraction(1, 2) + [[3], [-1]])

    fields = {"step": [[0.25], [0.5]], "zero_point": [[3], [-1]]}
    return Case(graph.Encode, [], "spikes", (2, 5), fields, oracle, {"multiplication": 10})


@case
def readout():
    unit = [0.5, 0.25, 2.0]
    return Case(
        graph.Readout,
        [("membrane", (3,))],
        "real",
        (3,),
        {"unit": unit},
        lambda v: v * unit,
        {"multiplication": 3},
    )


@case
def fire():
    threshold, zero_point = ints(20, 90, 4), ints(-1, 4, 4)

    def oracle(v):
        return to_codes(each(Fraction, v, exact(threshold)) + Fraction(1, 2) + exact(zero_point), 5)

    fields = {"threshold": threshold, "zero_point": zero_point}
    return Case(
        graph.Fire,
        [("membrane", (3, 4))],
        "spikes",
        (3, 4),
        fields,
        oracle,
        {"comparison": 16 * 5},
        5,
    )


@case
def ladder():
    upper = ints(-60, 300, 3, 1, WINDOW).sort().values.int()
    lower = ints(-300, -80, 3, 1, 2).sort(descending=True).values.int()

    def oracle(v):
        above, below = v[..., None] >= exact(upper), v[..., None] <= exact(lower)
        return np.maximum(above.sum(-1), below.sum(-1))

    fields = {"upper": upper, "lower": lower}
    return Case(
        graph.Ladder,
        [("membrane", (3, 6))],
        "spikes",
        (3, 6),
        fields,
        oracle,
        {"comparison": 18 * 9},
    )


def norm(centred, size, floor):
    gain, offset = ints(-3 * 4096, 3 * 4096, 6), ints(2 * 4096, 5 * 4096, 6)

    def token(v):
        v = v - sum(v) // 6 if centred else v
        shift = max(0, max(floor, *map(abs, v)).bit_length() - 16)
        v = v // 2**shift
        deviation = max(1, math.isqrt(sum(v * v) // 6 + (floor >> shift) ** 2))
        return to_codes((v * exact(gain) * Fraction(1, deviation) + exact(offset)) / 4096)

    fields = {"gain": gain, "offset": offset, "axes": 1, "centred": centred, "floor": floor}
    multiplications = {"multiplication": 3 * 24 + 4 * (2 + centred)}
    return Case(
        graph.Norm,
        [(size, (4, 6))],
        "spikes",
        (4, 6),
        fields,
        lambda v: np.stack([*map(token, v)]),
        multiplications,
    )


@case
def layer_norm():
    return norm(True, "membrane", 100)


@case
def rms_norm_of_a_wide_stream():
    return norm(False, "wide", 2**38)


def synapses(*shape):
    return {"weight": ints(-128, 127, *shape, dtype=torch.int8), "weight_bits": 8}


@case
def linear():
    fields = synapses(3, 5) | {
        "gain": torch.tensor([1, 4, 3]),
        "bias": ints(1, 99, 3),
        "pooled": False,
    }

    def oracle(z):
        return z.dot(exact(fields["weight"]).T) * [1, 4, 3] + exact(fields["bias"])

    return Case(
        graph.Linear,
        [("spikes", (2, 5))],
        "membrane",
        (2, 3),
        fields,
        oracle,
        {"multiplication": 2, "shift": 2},
    )


@case
def linear_of_pooled_spikes():
    made = linear()
    made.fields["pooled"], made.inputs = True, [("counts", (2, 5))]
    return made


@case
def convolution():
    fields = synapses(4, 1, 2, 3) | {"gain": ints(1, 5, 4, 1, 1), "bias": ints(1, 99, 4, 1, 1)}
    fields |= {"stride": [2, 1], "padding": [[1, 0], [2, 1]], "dilation": [1, 2], "groups": 2}
    fields |= {"padding_codes": torch.tensor([3, 0], dtype=torch.uint8), "pooled": False}

    def oracle(z):
        sums = np.zeros((4, 3, 3), dtype=object)
        for out, y, x, i, j in itertools.product(*map(range, (4, 3, 3, 2, 3))):
            row, column = 2 * y + i - 1, x + 2 * j - 2
            inside = 0 <= row < 5 and 0 <= column < 4
            code = z[out // 2, row, column] if inside else (3, 0)[out // 2]
            sums[out, y, x] += code * int(fields["weight"][out, 0, i, j])
        return sums * exact(fields["gain"]) + exact(fields["bias"])

    return Case(
        graph.Conv,
        [("spikes", (2, 5, 4))],
        "membrane",
        (4, 3, 3),
        fields,
        oracle,
        {"membrane": 36 * (WINDOW + 1)},
    )


@case
def skip():
    weight, bias = ints(-999, 999, 4), ints(1, 99, 4)
    fields = {"weight": weight, "bias": bias, "pooled": False}
    return Case(
        graph.Skip,
        [("spikes", (4,))],
        "membrane",
        (4,),
        fields,
        lambda z: z * exact(weight) + exact(bias),
        {"membrane": 4 * WINDOW},
    )


@case
def residual_sum():
    bias = ints(1, 99, 2)
    fields = {"gains": torch.tensor([[2, 1], [-3, 8]]), "bias": bias}

    def oracle(first, second):
        return first * [2, 1] + second * [-3, 8] + exact(bias)

    return Case(
        graph.Sum,
        [("membrane", (2,))] * 2,
        "membrane",
        (2,),
        fields,
        oracle,
        {"membrane": 4, "multiplication": 1},
    )


@case
def narrow():
    def oracle(v):
        return each(math.floor, each(Fraction, v, [1, 2, 32]) + Fraction(1, 2))

    return Case(
        graph.Narrow,
        [("membrane", (3,))],
        "membrane",
        (3,),
        {"shifts": torch.tensor([0, 1, 5])},
        oracle,
        {"shift": 2},
    )


@case
def rectify():
    return Case(
        graph.Rectify,
        [("membrane", (6,))],
        "membrane",
        (6,),
        {},
        lambda v: each(max, v, 0),
        {"comparison": 6},
    )


@case
def max_pool():
    def oracle(z):
        return [
            [max(row[x] for x in (2 * at - 1, 2 * at + 1) if 0 <= x < 6) for at in range(4)]
            for row in z
        ]

    fields = {"size": [2], "stride": [2], "padding": [[1, 2]], "dilation": [2]}
    return Case(graph.MaxPool, [("spikes", (2, 6))], "spikes", (2, 4), fields, oracle)


def sum_pool(source, kind, operations):
    members = torch.tensor([[1, 1, 0, 0], [0, 2, 1, 1]])
    fields = {"axis": 1, "members": members, "of_spikes": source == "spikes"}
    return Case(
        graph.SumPool, [(source, (4, 3))], kind, (2, 3), fields, exact(members).dot, operations
    )


@case
def sum_pool_of_spikes():
    return sum_pool("spikes", "counts", {})


@case
def sum_pool_of_membranes():
    return sum_pool("membrane", "membrane", {"membrane": 15, "multiplication": 3})


@case
def affinity():
    mantissas, octaves = affinity_table(torch.tensor([1.5, 4.0]), 3 * WINDOW)

    def oracle(q, k):
        apart = abs(by_head(q, 2)[:, :, None] - by_head(k, 2)[:, None]).sum(3).astype(int)
        mantissa, octave = (
            np.stack([exact(x[h])[apart[h]] for h in (0, 1)]) for x in (mantissas, octaves)
        )
        return 8 * mantissa // 2 ** (octave - octave.min(2, keepdims=True))

    inputs, fields = (
        [("spikes", (4, 6)), ("spikes", (5, 6))],
        {"mantissas": mantissas, "octaves": octaves},
    )
    return Case(
        graph.Affinity,
        inputs,
        "integers",
        (2, 4, 5),
        fields,
        oracle,
        {"distance": 3 * 40 * 3, "table": 40},
    )


@case
def dot_affinity():
    zero_points, table = ints(-2, 9, 6), ints(1, 2**15 - 1, 2, 20, dtype=torch.int16)

    def oracle(q, k):
        heads = zip(
            by_head(q - exact(zero_points), 2), by_head(k, 2), exact(table), (1, 4), strict=True
        )
        scores = [(a.dot(b.T), row, width) for a, b, row, width in heads]
        return [
            row[((x.max(1, keepdims=True) - x) // width).astype(int).clip(max=19)]
            for x, row, width in scores
        ]

    fields = {"zero_points": zero_points, "shifts": torch.tensor([0, 2]), "table": table}
    return Case(
        graph.DotAffinity,
        [("spikes", (4, 6)), ("spikes", (5, 6))],
        "integers",
        (2, 4, 5),
        fields,
        oracle,
        {"table": 40},
    )


def mixed(affinities, v, normalize):
    """``[N, C]``: the weighted sums over each row's sum, or over the nearest power of two."""
    totals = affinities.sum(2, keepdims=True)
    if normalize == "pow2":
        totals = each(lambda total: 2 ** ((total**2).bit_length() // 2), totals)
    sums = np.stack([a.dot(b) for a, b in zip(affinities, by_head(v, 2), strict=True)])
    return each(Fraction, sums, totals).transpose(1, 0, 2).reshape(4, 6)


def attend(normalize):
    def oracle(affinities, v):
        return to_codes(mixed(affinities, v, normalize) + Fraction(1, 2))

    inputs = [("affinities", (2, 4, 5)), ("spikes", (5, 6))]
    return Case(
        graph.Attend,
        inputs,
        "spikes",
        (4, 6),
        {"normalize": normalize},
        oracle,
        {"membrane": 40 + 24 * WINDOW},
    )


def mix(normalize):
    zero_points, gain, offset = ints(0, 6, 6), ints(4096, 4 * 4096, 6), ints(0, 9 * 4096, 6)

    def oracle(affinities, v):
        values = mixed(affinities, v - exact(zero_points), normalize)
        return to_codes((values * exact(gain) + exact(offset)) / 4096, 11)

    tensors = {"zero_points": zero_points, "gain": gain, "offset": offset}
    fields = {name: x.view(2, 1, 3) for name, x in tensors.items()}
    fields |= {"normalize": normalize, "input_window": WINDOW}
    inputs = [("affinities", (2, 4, 5)), ("spikes", (5, 6))]
    return Case(graph.Mix, inputs, "spikes", (4, 6), fields, oracle, {"multiplication": 3 * 24}, 11)


@case
def attend_exactly():
    return attend("exact")


@case
def attend_by_a_shift():
    return attend("pow2")


@case
def mix_exactly():
    return mix("exact")


@case
def mix_by_a_shift():
    return mix("pow2")


@case
def reshape():
    return Case(
        graph.Reshape, [("spikes", (2, 6))], "spikes", (4, 3), {}, lambda z: z.reshape(4, 3)
    )


@case
def permute():
    fields = {"axes": [0, 2, 3, 1]}
    return Case(
        graph.Permute,
        [("spikes", (2, 3, 4))],
        "spikes",
        (3, 4, 2),
        fields,
        lambda z: z.transpose(1, 2, 0),
    )


@case
def concat():
    inputs = [("membrane", (2, 3)), ("membrane", (2, 1))]
    return Case(
        graph.Concat, inputs, "membrane", (2, 4), {"axis": 2}, lambda a, b: np.hstack([a, b])
    )


@case
def take():
    fields = {"axis": 2, "indices": torch.tensor([3, 0, 3])}
    return Case(
        graph.Take, [("spikes", (2, 4))], "spikes", (2, 3), fields, lambda z: z[:, [3, 0, 3]]
    )


@case
def pad():
    fields = {"axis": 1, "before": 2, "after": 1}
    return Case(
        graph.Pad,
        [("membrane", (1, 2))],
        "membrane",
        (4, 2),
        fields,
        lambda v: [[0, 0], [0, 0], *v, [0, 0]],
    )


@case
def pad_spikes():
    fields = {"axis": 2, "before": 1, "after": 2, "codes": torch.tensor([[3], [0]]).byte()}

    def oracle(z):
        return [[3, *z[0], 3, 3], [0, *z[1], 0, 0]]

    return Case(graph.PadSpikes, [("spikes", (2, 3))], "spikes", (2, 6), fields, oracle)


@case
def product():
    first, second = ints(-2, 9, 3, 1, 1), ints(1, 5, 1, 1, 4)
    fields = {"weight_zero_point": first, "zero_point": second, "weight_window": WINDOW}
    return Case(
        graph.Product,
        [("spikes", (3, 2, 1)), ("spikes", (3, 1, 4))],
        "membrane",
        (3, 2, 4),
        fields,
        lambda a, b: (a - exact(first)) * (b - exact(second)),
        {"membrane": (6 + 24) * WINDOW},
    )


@case
def matrix_product():
    return Case(
        graph.MatrixProduct,
        [("membrane", (1, 4, 3)), ("spikes", (2, 5, 4))],
        "membrane",
        (2, 5, 3),
        {"zero_point": 2},
        lambda weights, codes: np.stack([(head - 2).dot(weights[0]) for head in codes]),
        {"membrane": 30 * WINDOW},
    )


@case
def tokens():
    return Case(graph.Tokens, [], "integers", (5,), {"pads": False}, lambda ids: ids)


def embed(padding, rows_of):
    table = ints(-(2**15), 2**15 - 1, 8, 3, dtype=torch.int16)
    return Case(
        graph.Embed,
        [("tokens", (5,))],
        "membrane",
        (5, 3),
        {"table": table, "padding": padding},
        lambda ids: [exact(table)[row] for row in rows_of(list(ids))],
        {"table": 15},
    )


@case
def embed_words():
    return embed(None, list)


@case
def embed_positions():
    def positions(ids):
        return [1 if x == 1 else 2 + at - ids[:at].count(1) for at, x in enumerate(ids)]

    return embed(1, positions)


@case
def masked_mean():
    def mean(membrane, ids):
        rows = [row for row, token in zip(membrane, ids, strict=True) if token != 1]
        return 256 * sum(rows, 0 * membrane[0]) // max(1, len(rows))

    inputs = [("membrane", (5, 3)), ("tokens", (5,))]
    work = {"membrane": 15, "multiplication": 3}
    return Case(graph.MaskedMean, inputs, "membrane", (3,), {"padding": 1}, mean, work)


def masked(node_type, fields, row_of):
    """Two groups of two heads. ``row_of(head, q, keys, offsets)`` weighs the keys that are seen."""
    offsets, hidden = ints(0, 9, 2, 2, 4, 5), ints(0, 3, 2, 1, 4, 5) == 0

    def oracle(q, k, ids):
        weights = np.zeros((2, 2, 4, 5), dtype=object)
        for group, head, at in itertools.product(range(2), range(2), range(4)):
            seen = [j for j in range(5) if ids[j] != 2 and not hidden[group, 0, at, j]]
            seen = seen or list(range(5))
            query, keys = by_head(q[group], 2)[head, at], by_head(k[group], 2)[head, seen]
            added = exact(offsets)[group, head, at, seen]
            weights[group, head, at, seen] = row_of(head, query, keys, added)
        return weights

    inputs = [("spikes", (2, 4, 6)), ("spikes", (2, 5, 6)), ("tokens", (5,))]
    fields |= {"offsets": offsets, "hidden": hidden, "padding": 2}
    return Case(node_type, inputs, "integers", (2, 2, 4, 5), fields, oracle, {"table": 80})


@case
def masked_affinity():
    mantissas, octaves = affinity_table(torch.tensor([1.5, 4.0]), 3 * WINDOW + 10)
    octaves[:, -1] += 15

    def row_of(head, query, keys, delays):
        apart = ((abs(query - keys).sum(1) + delays) // (1, 2)[head]).astype(int)
        mantissa, octave = (exact(x[head])[apart] for x in (mantissas, octaves))
        return 8 * mantissa // 2 ** (octave - min(octave))

    fields = {"mantissas": mantissas, "octaves": octaves, "shifts": torch.tensor([0, 1])}
    return masked(graph.MaskedAffinity, fields, row_of)


@case
def masked_dot_affinity():
    fields = dot_affinity().fields
    fields["table"][:, -1] = 0

    def row_of(head, query, keys, bias):
        scores = keys.dot(query - exact(fields["zero_points"]).reshape(2, 3)[head]) + bias
        gaps = (max(scores) - scores) // (1, 4)[head]
        return exact(fields["table"][head])[gaps.astype(int).clip(max=19)]

    return masked(graph.MaskedDotAffinity, fields, row_of)


@case
def encode_on_a_ladder():
    levels = (torch.randn(2, 1, WINDOW) / 2).sort().values
    fields = {"step": 1.0, "zero_point": 0, "levels": levels.tolist()}
    return Case(
        graph.EncodeOnLadder,
        [],
        "spikes",
        (2, 5),
        fields,
        lambda x: (x[..., None] >= exact(levels)).sum(-1),
    )
