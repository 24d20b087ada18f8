"""The integer kernels against whole-number arithmetic, and whole networks against plain torch."""

import re

import numpy as np
import pytest
import torch
from torch import nn

from lapis_snn.converters import freeze, quantize, to_snn, verify
from lapis_snn.graph.nodes.attention import affinity_table
from lapis_snn.models import lapis_vit
from lapis_snn.ops import integer
from lapis_snn.ops.charges import Charge, Later, Layout, taken, total
from lapis_snn.ops.fields import Windows
from lapis_snn.ops.integer import cpu, reference
from lapis_snn.ops.integer.cpu_attention import affinities_of_codes
from lapis_snn.ops.integer.cpu_ladders import rungs_reached
from lapis_snn.ops.integer.cpu_neurons import floor_to_codes
from lapis_snn.ops.integer.cpu_norms import norm_codes
from lapis_snn.ops.integer.cpu_products import multiplies_bytes, weigh
from lapis_snn.ops.spiking.cpu_neurons import fire_on_norms
from tests.attention.cases import run_python

on_x86 = pytest.mark.skipif(not multiplies_bytes(1, 1), reason="needs AVX2")


def held(membrane, *constants):
    return Charge.of(Later.of(membrane), *(x.shape for x in constants))


def weighed(codes, weights, window):
    no_padding, synapses = np.zeros(0, np.uint8), weights.char().numpy()[None]
    source = weigh(Later.of(codes.byte()), synapses, Windows(), no_padding, window)
    return Layout.along(1, (len(codes), len(weights))).holding(source)


def assert_weighs(codes, weights, window):
    gain, bias = torch.randint(1, 2**20, (2, len(weights)))
    found = weighed(codes, weights, window).scaled(gain, -bias << 20).tensor().read(None)
    assert torch.equal(found, codes @ weights.T * gain - (bias << 20))


@on_x86
@pytest.mark.parametrize("shape", [(1, 1, 1), (6, 16, 64), (13, 147, 67), (700, 1000, 3)], ids=str)
@pytest.mark.parametrize(("window", "bits"), [(1, 8), (15, 4), (63, 6), (63, 8), (255, 8)])
def test_products_of_bytes_are_exact(shape, window, bits):
    rows, taps, neurons = shape
    weights = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (neurons, taps))
    assert_weighs(torch.randint(window + 1, (rows, taps)), weights, window)


@on_x86
@pytest.mark.parametrize("window", [2, 15, 63, 64, 127, 128, 255])
def test_products_do_not_saturate_on_the_largest_codes(window):
    for size in (-128, -65, -32, -1, 9, 31, 52, 127):
        # One heavy neuron, late in a tile of light ones, and heavy only in its later inputs.
        weights = torch.ones(70, 300, dtype=torch.int64)
        weights[61, 130:] = size
        assert_weighs(torch.full((2, 300), window), weights, window)


@on_x86
@pytest.mark.parametrize("shape", [(1, 1, 1), (53, 147, 67), (700, 1000, 3)], ids=str)
@pytest.mark.parametrize(("scale", "window"), [(2, 63), (2**26, 63), (2, 255)])
def test_fused_neurons_change_exactly_at_their_thresholds(shape, scale, window):
    rows, taps, neurons = shape
    codes = torch.randint(window + 1, (rows, taps))
    weights = torch.randint(-31, 32, (neurons, taps))
    gain, threshold = torch.randint(1, scale, (2, neurons)) * torch.tensor([[1], [999]])
    sums = codes @ weights.T * gain
    # The first row lands on a threshold, or one below it.
    bias = 30 * threshold - sums[0] - torch.randint(2, (neurons,))
    charge = weighed(codes, weights, window).scaled(gain, bias)
    found = floor_to_codes(charge, threshold, 200, torch.tensor(0)).read(None)
    assert torch.equal(found.long(), ((sums + bias) // threshold).clamp(0, 200))

    upper = (threshold[:, None] * torch.arange(20, 60)).to(
        torch.int32 if scale == 2 else torch.int64
    )
    for lower in (-upper[:, :0], upper[:, :9].flip(1) - upper[:, :1]):
        membrane = (sums + bias)[..., None]
        expected = (membrane >= upper).sum(2).maximum((membrane <= lower).sum(2))
        assert torch.equal(rungs_reached(charge, upper, lower).read(None).long(), expected)


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("shape", [(1, 1), (1, 70), (5, 70)])
def test_sums_and_shifts_of_membranes_are_exact(count, shape):
    membranes = [x.mT for x in torch.randint(-(2**40), 2**40, (count, 3, 70, 5))]
    gains, bias = torch.randint(-999, 999, (count, *shape)), torch.randint(2**45, (5, 1))
    expected = sum(x * gain for x, gain in zip(membranes, gains, strict=True)) + bias
    terms = [held(x).scaled(gain, 0) for x, gain in zip(membranes, gains, strict=True)]
    assert torch.equal(total(terms, np.int64).scaled(1, bias).tensor().read(None), expected)
    shifts = torch.randint(9, shape)
    found = held(expected, shifts).settled(shifts=shifts).tensor().read(None)
    assert torch.equal(found, (2 * expected + 2**shifts) // 2 ** (shifts + 1))


def test_weights_of_another_width_are_refused():
    with pytest.raises(ValueError, match="8 inputs do not fit"):
        weighed(torch.ones(1, 8), torch.ones(1, 12), 15)


@pytest.mark.parametrize("shape", [(), (5, 1, 1), (37,), (2, 1, 3, 1)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("scale", [2, 1000, 2**43])
def test_codes_change_exactly_at_multiples_of_the_threshold(shape, layout, scale):
    threshold, head_start = torch.randint(1, scale, shape), torch.randint(scale, shape)
    charged = torch.randint(-3, 260, (2, 5, 3, 37)) * threshold - torch.randint(2, (2, 5, 3, 37))
    membrane = (charged - head_start).contiguous(memory_format=layout)
    found = floor_to_codes(held(membrane), threshold, 255, head_start).read(None)
    assert torch.equal(found.long(), (charged // threshold).clamp(0, 255))


@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (1, 150), (3, 150)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(("window", "falling"), [(1, 0), (20, 5), (63, 1), (255, 255)])
def test_a_membrane_reaches_the_rungs_that_it_is_at_or_beyond(shape, dtype, window, falling):
    upper = torch.randint(300, (*shape, window)).sort().values
    lower = -torch.randint(300, (*shape, falling)).sort().values
    membrane = torch.randint(-320, 320, (2, 3, 150))
    membrane[0, 0, :2] = torch.tensor([-(2**40), 2**40])
    above, below = membrane[..., None] >= upper, membrane[..., None] <= lower
    expected = above.sum(3).maximum(below.sum(3))
    found = rungs_reached(held(membrane), upper.to(dtype), lower.to(dtype)).read(None)
    assert torch.equal(found.long(), expected)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(("rungs", "falling"), [(1, 1), (31, 31), (126, 64), (255, 200)])
def test_ladders_that_overlap_give_every_membrane_their_common_rungs(dtype, rungs, falling):
    upper = torch.randint(-100, 300, (19, rungs)).sort().values
    lower = -torch.randint(-100, 300, (19, falling)).sort().values
    upper[0, -1], lower[1, -1] = 2**31 - 1, -(2**31)
    membrane = torch.cat([torch.arange(-310, 310), torch.tensor([-(2**31), 2**31 - 1])])
    membrane = membrane[:, None].repeat(1, 19)
    expected = (membrane[..., None] >= upper).sum(2).maximum((membrane[..., None] <= lower).sum(2))
    ladders = upper.to(dtype), lower.to(dtype)
    assert torch.equal(rungs_reached(held(membrane), *ladders).read(None).long(), expected)
    missed = rungs_reached(held(membrane), *ladders, missed=True).read(None)
    assert torch.equal(missed.long(), rungs - expected)


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(("size", "floor"), [(1, 0), (2**16, 3), (2**31, 9), (50, 2**30)])
def test_a_norms_codes_and_spikes_are_the_references(centred, size, floor):
    tokens, unit = torch.randint(-size, size, (3, 7, 45)), torch.randint(1, 2**14, (45,))
    arguments = centred, floor, list(torch.randint(2**17, (2, 45))), 63
    expected = reference.norm_codes(tokens * unit + 5, *arguments)
    charge = held(tokens).scaled(unit, 5)
    assert torch.equal(norm_codes(charge, *arguments).read(None), expected)
    assert torch.equal(fire_on_norms(charge, *arguments).read(None), 63 - expected)


def test_affinities_of_scores_are_the_references():
    scores, table = torch.randint(40, 900, (2, 3, 5, 33)), torch.randint(2**15, (3, 100)).short()
    arguments = scores, torch.tensor([0, 2, 5]), table
    found, expected = (form.affinities_of_scores(*arguments) for form in (cpu, reference))
    assert torch.equal(found, expected)
    assert torch.equal(cpu.row_sums(found), expected.long().sum(3, keepdim=True))


@pytest.mark.parametrize(("queries", "keys", "width"), [(1, 1, 1), (35, 33, 13), (5, 70, 16)])
@pytest.mark.parametrize("masked", [False, True])
def test_affinities_of_codes_are_the_references(queries, keys, width, masked):
    q, k = (torch.randint(64, (2, 4, tokens, 3 * width)).byte() for tokens in (queries, keys))
    by_head = (x.long().unflatten(3, (3, width)).transpose(2, 3) for x in (q, k))
    apart, mask = (next(by_head)[..., None, :] - next(by_head)[..., None, :, :]).abs().sum(-1), ()
    mantissas, octaves = affinity_table(torch.tensor([0.5, 30.0, 900.0]), 1200)
    if masked:
        delays, hidden = (
            torch.randint(99, (4, 1, queries, keys)),
            torch.rand(2, 1, 1, 1, keys) < 0.3,
        )
        mask = delays, torch.tensor([0, 1, 3]), hidden
        apart = (apart + delays >> mask[1][:, None, None]).masked_fill(hidden, 1200)
    expected = reference.affinities_of_distances(apart.flatten(0, 1), mantissas << 3, octaves)
    found = affinities_of_codes(q, k, (mantissas, octaves), 3, mask)
    assert torch.equal(found.flatten(0, 1), expected)


@pytest.mark.parametrize("indices", [[2, 2, 0], [*range(70)] * 3, [*range(5, 60), 69, 3, 4]])
def test_columns_are_taken_with_their_gains(indices):
    membrane, gain = torch.randint(-(2**40), 2**40, (3, 5, 70)), torch.randint(99, (70,))
    found = taken(held(membrane).scaled(gain, 7), torch.tensor(indices)).tensor().read(None)
    assert torch.equal(found, (membrane * gain + 7)[..., indices])


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 197, 64), (13, 256, 5), (2, 1031, 70)], ids=str)
def test_mixed_codes_are_the_rounded_quotients(shape, exact):
    queries, keys, width = shape
    affinities = torch.randint(1, 2**15, (2, 3, queries, keys))
    v = torch.randint(256, (2, 3, keys, width))
    affinities[0, 0, 0], v[0, 0] = 2**15 - 1, 255
    zero_points, gain = torch.randint(100, (3, 1, width)), torch.randint(2**10, 2**12, (3, 1, 1))
    offset, total = torch.randint(2**15, (width,)), affinities.sum(3, keepdim=True)
    # The nearest power of two is half the bits of the square.
    octaves = [(int(x) ** 2).bit_length() // 2 for x in total.flatten()]
    divisor = total if exact else 2 ** torch.tensor(octaves).view_as(total)
    expected = (affinities @ (v - zero_points) * gain + divisor * offset) // (divisor << 12)
    for form in (cpu, reference):
        line = [zero_points, gain, offset]
        found = form.mixed_codes(affinities.short(), v.byte(), exact, line, 200)
        assert torch.equal(found.long(), expected.clamp(0, 200))


class Mixed(nn.Module):
    """Convolutions with and without groups, a skip, a norm, a GELU and softmax attention."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 10, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2))
        self.grouped = nn.Conv2d(10, 10, 3, padding=1, groups=2)
        self.block = nn.Sequential(
            nn.LayerNorm(10), nn.Linear(10, 24), nn.GELU(), nn.Linear(24, 24)
        )
        self.places = nn.Parameter(torch.randn(12, 24))

    def forward(self, x):
        x = self.stem(x)
        tokens = self.block((x + self.grouped(x)).flatten(2).transpose(1, 2)) + self.places
        q, k, v = tokens.unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return (
            nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2).mean(1)
        )


@pytest.fixture(scope="module", params=["lapis_vit", "converted"])
def network(request):
    torch.manual_seed(0)
    if request.param == "lapis_vit":
        return freeze(lapis_vit("tiny", image_size=16, channels=1, classes=10))
    return freeze(quantize(Mixed(), [torch.rand(16, 3, 12, 16)], 63, attention="dot"))


def test_every_node_gives_the_same_by_kernels_and_by_plain_torch(network, monkeypatch):
    x = torch.rand(3, *network.input_shape)
    monkeypatch.setattr(integer, "VALUES_WORTH_A_LAUNCH", 2**62)
    expected = list(network.trace(x))
    monkeypatch.setattr(integer, "VALUES_WORTH_A_LAUNCH", 1)
    for (node, found), (_, plain) in zip(network.trace(x), expected, strict=True):
        assert found.dtype == plain.dtype and torch.equal(found, plain), node.name
    # Unlike a trace, a call fuses synapses and sums with their neurons.
    assert torch.equal(network(x), expected[-1][1])
    assert verify(network, to_snn(network), [x])


@pytest.mark.parametrize("spiking", [False, True])
def test_long_attention_runs_a_few_queries_at_a_time(network, spiking, monkeypatch):
    network, x = to_snn(network) if spiking else network, torch.rand(2, *network.input_shape)
    *_, (_, expected) = network.trace(x)
    monkeypatch.setattr("lapis_snn.graph.network._PAIRS_AT_ONCE", 1)
    monkeypatch.setattr("lapis_snn.graph.network._FEWEST_QUERIES", 5)
    run, queries = network._run, set()

    def watch(node, *arguments):
        value = run(node, *arguments)
        if node.role == "affinities":
            queries.add(value.shape[2])
        return value

    monkeypatch.setattr(network, "_run", watch)
    assert torch.equal(network(x), expected)
    assert max(queries) == 5


def passes_in_a_new_process(some, **variables):
    # Never the slow tests, which include the caller, and would start one another for ever.
    chosen = __file__, "tests/kernels/test_plans.py", "-k", some, "-m", "not slow"
    return " passed" in run_python("-m", "pytest", "-q", *chosen, **variables)


@on_x86
@pytest.mark.slow
def test_products_are_exact_with_avx2_alone():
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    some = "of_bytes or saturate or fused_neurons or overlap or convolution or (every_node and vit)"
    assert passes_in_a_new_process(some, ONEDNN_MAX_CPU_ISA="AVX2", **avx2)


@pytest.mark.slow
def test_mixing_ladders_and_convolutions_are_exact_without_x86s_instructions():
    some = "mixed_codes or overlap or convolution"
    assert passes_in_a_new_process(some, NUMBA_CPU_NAME="generic")


@on_x86
@pytest.mark.slow
def test_the_vnni_form_is_exact_for_every_byte(tmp_path):
    run_python("-m", "tests.kernels.vnni", "emulate", NUMBA_CACHE_DIR=tmp_path)


@on_x86
@pytest.mark.parametrize(
    ("name", "features", "registers"),
    [("cascadelake", "+avx512bw,+avx512vnni", "zmm"), ("alderlake", "+avx2,+fma,+avxvnni", "ymm")],
)
@pytest.mark.slow
def test_the_vnni_form_compiles_to_its_instruction(name, features, registers):
    target = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    assert re.search(
        f"vpdpbusd.*{registers}", run_python("-m", "tests.kernels.vnni", "assemble", **target)
    )
