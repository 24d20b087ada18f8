"""The nodes that the CPU's kernels run, against formulas, and the plans that are kept for them."""

import gc
import weakref

import pytest
import torch
from torch import nn

from lapis_snn import graph
from lapis_snn.converters import freeze, quantize, to_snn
from lapis_snn.functional.coding import Coding
from lapis_snn.graph.plans import by_kernels
from lapis_snn.ops import charges, integer
from lapis_snn.ops.integer.cpu_products import multiplies_bytes
from lapis_snn.ops.spiking import cpu_sources

each_coding = pytest.mark.parametrize(
    "coding", [Coding(1), Coding(63, True), Coding(127, True), Coding(255)], ids=str
)


def run(node, spiking, *inputs):
    return by_kernels(node, spiking, 0, list(inputs))


def random_codes(coding, *shape):
    return torch.randint(coding.top + 1, shape, dtype=torch.uint8)


# Input channels, output channels, groups, input size, kernel, stride, dilation, padding.
CONVOLUTIONS = {
    "colours": (3, 70, 1, (13, 11), (7, 5), (2, 3), (1, 1), [[3, 2], [0, 4]]),
    "pointwise": (24, 300, 1, (5, 4), (1, 1), (1, 1), (1, 1), [[0, 0], [0, 0]]),
    "strided pointwise": (6, 5, 1, (5, 4), (1, 1), (2, 2), (1, 1), [[0, 0], [0, 0]]),
    "dilated": (40, 33, 1, (9, 8), (3, 3), (1, 1), (3, 2), [[3, 3], [2, 2]]),
    "grouped": (15, 21, 3, (6, 7), (3, 2), (1, 2), (1, 1), [[1, 1], [1, 0]]),
    "wide groups": (16, 150, 2, (4, 4), (3, 3), (1, 1), (1, 1), [[1, 1], [1, 1]]),
    "depthwise": (37, 37, 37, (9, 10), (5, 5), (2, 1), (1, 2), [[2, 2], [4, 3]]),
    "depthwise, unpadded": (2, 2, 2, (3, 3), (3, 3), (1, 1), (1, 1), [[0, 0], [0, 0]]),
    "multiplier": (5, 15, 5, (6, 5), (3, 3), (1, 1), (1, 1), [[1, 1], [1, 1]]),
    "large kernel": (4, 4, 4, (8, 8), (31, 31), (1, 1), (1, 1), [[15, 15], [15, 15]]),
    "many rows": (18, 18, 18, (47, 50), (3, 3), (1, 1), (1, 1), [[1, 1], [1, 1]]),
    "causal": (7, 1, 1, (30,), (3,), (1,), (4,), [[8, 0]]),
    "causal depthwise": (33, 66, 33, (20,), (4,), (2,), (2,), [[6, 0]]),
    "video": (2, 9, 1, (4, 5, 6), (2, 3, 3), (1, 2, 1), (1, 1, 2), [[1, 0], [1, 1], [2, 2]]),
}


@each_coding
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_gives_the_sums_of_its_patches(name, coding, monkeypatch):
    inputs, outputs, groups, sides, size, stride, dilation, padding = CONVOLUTIONS[name]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    codes, fill = random_codes(coding, 2, inputs, *sides), random_codes(coding, inputs)
    weight = torch.randint(-128, 128, (outputs, inputs // groups, *size))
    each = (-1, *[1] * len(sides))
    gain, bias = (x.view(each) for x in torch.randint(-(2**20), 2**20, (2, outputs)))
    around = [n for pair in reversed(padding) for n in pair]
    z = nn.functional.pad(codes.long() - fill.view(each), around) + fill.view(each) - coding.silent
    convolve = getattr(torch, f"conv{len(sides)}d")
    sums = convolve(z.double(), weight.double(), None, stride, 0, dilation, groups).long()
    node = graph.Conv(
        *(name, ["x"], "membrane", sums.shape[1:], coding.window, 2**50, None, coding.signed),
        **{"weight": weight.char(), "weight_bits": 8, "gain": gain, "bias": bias, "pooled": False},
        **{"stride": stride, "padding": padding, "dilation": dilation, "groups": groups},
        padding_codes=fill,
        silent_charge=gain * coding.silent * weight.flatten(1).sum(1).view(each),
    )
    for x in (codes, codes.movedim(1, -1).contiguous().movedim(-1, 1)):
        if multiplies_bytes(1, 1) or groups == inputs:
            assert torch.equal(run(node, False, x), sums * gain + bias)
        for by_tables in (False, True):
            monkeypatch.setattr(cpu_sources, "_tables_pay", lambda *_, choice=by_tables: choice)
            # A copy has no plan yet.
            assert torch.equal(run(node.changed(), True, coding.times(x)), sums * gain + bias)


@each_coding
@pytest.mark.parametrize("gate", [(37, 1, 1), (1, 4, 5), (37, 4, 5), (1, 1, 1), (37, 4, 1)])
@pytest.mark.parametrize("gate_first", [False, True])
def test_a_product_broadcasts_either_factor(coding, gate, gate_first):
    shapes = [(37, 4, 5), gate][:: -1 if gate_first else 1]
    first, second = (
        random_codes(Coding(31, True), 3, *shapes[0]),
        random_codes(coding, 3, *shapes[1]),
    )
    zeros = [torch.randint(-3000, 3000, (shape[0], 1, 1)) for shape in shapes]
    node = graph.Product(
        *("gate", ["a", "b"], "membrane", (37, 4, 5), coding.window, 2**30, None, coding.signed),
        **{"weight_zero_point": zeros[0], "weight_window": 31, "weight_signed": True},
        zero_point=zeros[1],
    )
    expected = (first - zeros[0]) * (second - zeros[1])
    assert torch.equal(run(node, False, first, second), expected)
    assert torch.equal(run(node, True, 62 - first, coding.times(second)), expected)


@each_coding
@pytest.mark.parametrize(("shape", "heaviest"), [((1, 1), 2**22), ((35, 1), 2**40), ((35, 3), 9)])
def test_a_skip_charges_its_weight_times_the_code(coding, shape, heaviest):
    codes, weight = random_codes(coding, 2, 35, 3), torch.randint(-heaviest, heaviest, shape)
    fields = {"weight": weight, "bias": torch.randint(2**45, (3,)), "pooled": False}
    node = graph.Skip(
        "skip", ["x"], "membrane", (35, 3), coding.window, 2**50, None, coding.signed, **fields
    )
    expected = (codes.long() - coding.silent) * weight + node.bias
    assert torch.equal(run(node, False, codes), expected)
    assert torch.equal(run(node, True, coding.times(codes)), expected)


@pytest.mark.parametrize("axis", [1, 2])
def test_a_pool_weighs_its_members(axis):
    membrane, members = torch.randint(-(2**40), 2**40, (2, 7, 7, 19)), torch.randint(-2, 3, (3, 7))
    expected = (membrane.movedim(axis, -1) @ members.T).movedim(-1, axis)
    fields = {"axis": axis, "members": members, "of_spikes": False}
    node = graph.SumPool("pool", ["x"], "membrane", expected.shape[1:], 15, 2**45, **fields)
    assert torch.equal(run(node, False, membrane), expected)


@pytest.mark.parametrize("normalize", ["exact", "pow2"])
@pytest.mark.parametrize("keys", [1, 37, 700])
def test_attending_neurons_fire_at_the_rounded_mean(normalize, keys):
    coding, weights = Coding(20), torch.randint(1, 2**15, (2, 3, 5, keys), dtype=torch.int16)
    v = random_codes(coding, 2, keys, 3 * 7)
    total = weights.sum(3, keepdim=True).double()
    total = total if normalize == "exact" else total.log2().round().exp2()
    means = weights.double() @ v.double().unflatten(2, (3, 7)).transpose(1, 2) / total
    expected = (means + 0.5).floor().clamp(max=20).byte().transpose(1, 2).flatten(2)
    node = graph.Attend("mixed", ["a", "v"], "spikes", (5, 21), 20, 20, normalize=normalize)
    assert torch.equal(run(node, True, weights, coding.times(v)), coding.times(expected))


class Mobile(nn.Module):
    """Residual streams, a depthwise layer, a gate, pools, and a norm between permutations."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 18, 3, 2, 1), nn.ReLU())
        self.blocks = nn.ModuleList(nn.Conv2d(18, 18, 3, padding=1, groups=n) for n in (1, 18, 3))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(18, 18, 1), nn.Sigmoid())
        self.norm, self.head = nn.LayerNorm(18), nn.Linear(36, 5)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks[:2]:
            x = (x + block(x)).relu()
        y = nn.functional.silu(self.blocks[2](x))
        y = nn.functional.avg_pool2d(y * self.gate(y) + x, 3, 2, 1, count_include_pad=False)
        y = y.permute(0, 2, 3, 1).roll(1, 1)
        return self.head(torch.cat([self.norm(y), y], 3)).mean((1, 2))


@pytest.fixture(scope="module")
def frozen():
    torch.manual_seed(0)
    return freeze(quantize(Mobile(), [torch.randn(16, 3, 14, 10)]))


@pytest.fixture(params=["integer", "spiking"])
def network(request, frozen, monkeypatch):
    monkeypatch.setattr(integer, "VALUES_WORTH_A_LAUNCH", 1)
    snn = to_snn(frozen)
    return snn if request.param == "spiking" else graph.IntegerNetwork.of(snn)


def by_definition(network, x):
    values = {}
    for node in network:
        values[node.name] = node.on_codes(*([values[name] for name in node.inputs] or [x]))
    return values[node.name]


@pytest.fixture(params=[1, 3])
def threads(request, monkeypatch):
    monkeypatch.setattr(charges, "_WORK_A_THREAD", 1)
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def test_plans_serve_batches_of_any_size_in_any_order(network, threads):
    for samples in (3, 1, 3, 0, 7, 1):
        x = torch.randn(samples, 3, 14, 10)
        expected = by_definition(network, x)
        assert torch.equal(network(x), expected)
        assert torch.equal(list(network.trace(x))[-1][1], expected)


@pytest.mark.parametrize("name", ["weight", "bias", "gains", "threshold", "upper", "padding_codes"])
@pytest.mark.parametrize("way", ["through numpy", "new data", "new tensor"])
def test_a_changed_tensor_counts_at_once(network, name, way):
    x = torch.randn(4, 3, 14, 10)
    before = network(x)
    for node in (node for node in network if name in node._buffers):
        tensor = getattr(node, name)
        if way == "through numpy":
            tensor.numpy()[...] //= 2
        elif way == "new data":
            tensor.data = tensor // 2
        else:
            setattr(node, name, tensor // 2)
        if name == "threshold":
            node.threshold.numpy()[...] += 1
    assert not torch.equal(network(x), before)
    snn = graph.SpikingNetwork.of(network)
    snn.event_driven = False
    is_spiking = isinstance(network, graph.SpikingNetwork)
    assert torch.equal(network(x), snn(x) if is_spiking else by_definition(network, x))


def test_a_changed_setting_counts_at_once(network):
    x = torch.randn(4, 3, 14, 10)
    before = network(x)
    next(node for node in network if isinstance(node, graph.Norm)).centred = False
    assert not torch.equal(network(x), before)
    assert torch.equal(network(x), by_definition(network, x))


def test_plans_do_not_keep_a_network_alive(frozen):
    snn = to_snn(frozen)
    snn(torch.randn(2, 3, 14, 10))
    nodes = [weakref.ref(node) for node in snn]
    del snn
    gc.collect()
    assert not any(node() for node in nodes)
