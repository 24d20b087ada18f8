"""Models that round, against their own outputs: E-SpikeFormer's style, QCFS, fake quantisers."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lapis_snn import energy, load, save
from lapis_snn.converters import compare, freeze, quantize, to_snn, verify
from lapis_snn.nn import Quantizer
from lapis_snn.nn.staircase import Staircase
from lapis_snn.training.distillation import shorten_window
from tests.support import need


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Inline(nn.Module):
    """The function is no module of its own."""

    def __init__(self, function):
        super().__init__()
        self.first, self.function, self.last = nn.Linear(8, 6), function, nn.Linear(6, 4)

    def forward(self, x):
        return self.last(self.function(self.first(x)))


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, top):
        ctx.save_for_backward(x)
        return x.clamp(0, top).round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


TOPS = torch.linspace(0.5, 3, 6)
# Each with the number of its steps.
STAIRCASES = {
    "qcfs": (lambda x: (4 * x / 1.5 + 0.5).floor().clamp(0, 4) * 1.5 / 4, 4),
    "floor without a shift": (lambda x: torch.floor(F.relu(x) * 2).clamp(max=3), 3),
    "autograd function": (lambda x: Round.apply(x, 4) / 4, 4),
    "straight through": (lambda x: x + ((x * 8).round().clamp(0, 7) / 8 - x).detach(), 7),
    "signed": (lambda x: (3 * x).round().clamp(-3, 3), 6),
    "a top a channel": (lambda x: ((x / TOPS).clamp(0, 1) * 4).round() * TOPS / 4, 4),
    "a sum of steps": (lambda x: (x > 0.1).float() + (x >= 0.3).float() + (x > 1).float(), 3),
    "fake quantiser": (lambda x: torch.fake_quantize_per_tensor_affine(x, 0.02, 100, 0, 255), 255),
    "fake quantiser by channel": (
        lambda x: torch.fake_quantize_per_channel_affine(x, TOPS / 8, TOPS.int(), 1, 0, 15),
        15,
    ),
    "after a sigmoid": (lambda x: (x.sigmoid() * 5).round() / 5, 5),
}


def hidden_neurons(qnn):
    return [x for x in qnn.layers[1:] if isinstance(x.module, Quantizer)]


def convert(model, x, **options):
    qnn = quantize(model, [x], **options)
    integer_net = freeze(qnn)
    assert verify(integer_net, to_snn(integer_net), [x[:8]])
    return qnn, integer_net


@pytest.mark.parametrize("as_module", [False, True])
@pytest.mark.parametrize("name", STAIRCASES)
@torch.no_grad()
def test_a_staircase_keeps_its_levels_however_it_is_written(name, as_module):
    function, steps = STAIRCASES[name]
    model, x = Inline(Apply(function) if as_module else function), 2 * torch.randn(512, 8)
    qnn, integer_net = convert(model, x)
    [(layer, neurons, _)] = hidden_neurons(qnn)
    assert neurons.coding.top == steps and (layer == "function") == as_module
    currents = 3 * torch.randn(200, 6)
    torch.testing.assert_close(neurons(currents), function(currents))
    # An input of 8 bits tips a code now and then.
    assert (integer_net(x) - model(x)).norm() < 0.12 * (model(x) - model(x).mean(0)).norm()


def test_no_other_window_is_advised_for_a_staircase_which_would_keep_its_own(caplog):
    quantize(Inline(STAIRCASES["qcfs"][0]), [torch.randn(512, 8)])
    assert "Try distill;" in caplog.text


@torch.no_grad()
def test_a_relu_before_it_needs_no_neurons():
    model = Inline(nn.Sequential(nn.ReLU(), Apply(STAIRCASES["qcfs"][0])))
    assert len(hidden_neurons(quantize(model, [torch.randn(64, 8)]))) == 1


@torch.no_grad()
def test_values_that_no_zero_point_gives_are_kept():
    model, x = Inline(lambda x: torch.where(x >= 0, 1.0, -1.0)), torch.randn(512, 8)
    assert compare(model, convert(model, x)[1], [x]).agreement > 0.95


def test_torchs_observers_keep_the_range_that_they_have_learned():
    from torch.ao.quantization import FakeQuantize, MovingAverageMinMaxObserver

    fake = FakeQuantize(MovingAverageMinMaxObserver, quant_min=0, quant_max=15)
    model, x = Inline(nn.Sequential(nn.ReLU(), fake)), torch.randn(256, 8)
    model(x)
    [(_, neurons, _)] = hidden_neurons(quantize(model, [5 * x]))
    assert neurons.window == 15 and neurons.grid[0].item() == pytest.approx(fake.scale.item())


@torch.no_grad()
def test_a_rounded_input_is_the_inputs_code():
    model = nn.Sequential(Apply(lambda x: (x * 7).round().clamp(0, 7) / 7), nn.Linear(8, 3))
    x = torch.rand(64, 8)
    integer_net = freeze(quantize(model, [x]))
    assert [node.window for node in integer_net if node.fires] == [7]
    assert (integer_net(x) - model(x)).abs().max() < 0.01


class Stepping(nn.Module):
    """A host's neuron that gives whole numbers, run for some steps."""

    def __init__(self, step_mode, steps):
        super().__init__()
        host = need("tests.hosts.integer_neurons")
        levels = Apply(lambda excess: (excess + 1).round().clamp(0, 4))
        self.neuron = host.AnySpikes(levels, step_mode)
        self.first, self.last, self.steps = nn.Linear(8, 6), nn.Linear(6, 4), steps

    def forward(self, x):
        x = self.first(x)
        if self.neuron.step_mode == "m":
            return self.last(self.neuron(x.repeat(self.steps, 1, 1)).mean(0))
        return self.last(sum(self.neuron(x) for _ in range(self.steps)))


@pytest.mark.parametrize("step_mode", ["s", "m"])
@torch.no_grad()
def test_a_hosts_integer_neuron_converts_if_it_runs_one_step(step_mode):
    model, x = Stepping(step_mode, 1), 3 * torch.randn(256, 8)
    [(name, neurons, _)] = hidden_neurons(convert(model, x)[0])
    assert name == "neuron"
    assert torch.equal(neurons(x[:, :6]), x[:, :6].round().clamp(0, 4))


@pytest.mark.parametrize("step_mode", ["s", "m"])
def test_a_neuron_that_runs_several_steps_is_refused(step_mode):
    with pytest.raises(ValueError, match=r"neuron \(AnySpikes\).*several steps.*energy\.estimate"):
        quantize(Stepping(step_mode, 2), [torch.randn(16, 8)])


@pytest.mark.parametrize("function", [torch.round, lambda x: (x * 100).floor().clamp(0, 300)])
def test_rounding_without_few_levels_is_refused(function):
    with pytest.raises(ValueError, match="at most 256"):
        quantize(Inline(function), [torch.randn(16, 8)])


class LinearAttention(nn.Module):
    def __init__(self, mix, activation):
        super().__init__()
        self.mix, self.activation = mix, activation

    def forward(self, x):
        q, k, v = self.activation(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return self.activation(self.mix(q, k, v).transpose(1, 2).flatten(2))


MIXES = {
    "scores first": lambda q, k, v: (q @ k.mT) @ v * 0.5,
    "keys and values first": lambda q, k, v: q @ (k.mT @ v) / 2,
    "scaled between": lambda q, k, v: (q * 0.25) @ k.mT * 2 @ v,
    "einsum": lambda q, k, v: torch.einsum(
        "bhde,bhnd->bhne", torch.einsum("bhnd,bhne->bhde", k, v), q
    ),
    "bmm": lambda q, k, v: torch.bmm(
        torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT), v.flatten(0, 1)
    ).view(q.shape),
}


@pytest.mark.parametrize("lowest", [0, -2, -4])
@pytest.mark.parametrize("mix", MIXES)
@torch.no_grad()
def test_attention_without_a_softmax_is_exact_down_to_its_ties(mix, lowest):
    quarters = Apply(lambda x: x.clamp(lowest, 4).round() / 4)
    model, x = LinearAttention(MIXES[mix], quarters), 2 * torch.randn(64, 5, 24).round() + 0.1
    first = Apply(lambda x: x.round().clamp(-8, 8))
    _, integer_net = convert(nn.Sequential(first, model), x)
    torch.testing.assert_close(integer_net(x), model(first(x)), rtol=0, atol=1e-4)


@pytest.mark.parametrize("mix", ["scores first", "keys and values first"])
@torch.no_grad()
def test_float_attention_without_a_softmax_converts(mix):
    model = nn.Sequential(nn.Linear(6, 24), LinearAttention(MIXES[mix], nn.ReLU()))
    x = torch.randn(64, 5, 6)
    assert compare(model, convert(model, x, window=255)[1], [x]).error < 0.06


def test_it_fires_less_fine_tunes_and_opens_again(tmp_path):
    quarters = Apply(lambda x: x.clamp(0, 4).round() / 4)
    attention = LinearAttention(MIXES["scores first"], quarters)
    model = nn.Sequential(nn.Linear(2, 24), attention, nn.Linear(8, 30))
    x = 4 * torch.randn(32, 5, 2)
    qnn, integer_net = convert(model, x)
    own, ours = (energy.estimate(form, [x]).papers for form in (model, integer_net))
    # Its first layer's MACs have become SOPs.
    assert ours.sops < own.sops + own.macs and ours.steps == own.steps == 4
    qnn(x).sum().backward()
    assert all(weight.grad.any() for weight in qnn.parameters())
    for form in qnn, integer_net:
        save(form, tmp_path / "net.safetensors")
        assert torch.equal(load(tmp_path / "net.safetensors")(x), form(x))


@torch.no_grad()
def test_a_shorter_window_keeps_the_range():
    qnn = quantize(Inline(Apply(lambda x: x.round().clamp(0, 8) / 8)), [torch.randn(64, 8)])
    shorten_window(qnn, 4)
    [(_, neurons, _)] = hidden_neurons(qnn)
    x = 10 * torch.rand(100, 6) - 1
    torch.testing.assert_close(neurons(x), (x / 2).round().clamp(0, 4) / 4)


@torch.no_grad()
def test_linear_layers_in_a_row_need_no_neurons_between_them_in_a_window_of_one_step():
    quarters = Apply(lambda x: x.clamp(0, 4).round() / 4)
    row = nn.Sequential(nn.Conv1d(4, 6, 3), nn.BatchNorm1d(6), nn.Conv1d(6, 4, 1), nn.Flatten())
    in_time = Apply(lambda x: x[None]), quarters, Apply(lambda x: x.flatten(0, 1))
    model, x = nn.Sequential(nn.Conv1d(2, 4, 1), *in_time, row), 4 * torch.randn(128, 2, 9)
    model(x)
    qnn, integer_net = convert(model.eval(), x)
    assert [x.module.window for x in hidden_neurons(qnn)] == [4]
    assert (integer_net(x) - model(x)).norm() < 0.12 * (model(x) - model(x).mean(0)).norm()


@torch.no_grad()
def test_each_product_takes_a_window_and_a_host_runs_them():
    host = need("lapis_snn.neurons.spikingjelly")
    quarters = Apply(lambda x: x.clamp(0, 4).round() / 4)
    model = nn.Sequential(nn.Linear(2, 24), LinearAttention(MIXES["scores first"], quarters))
    x = 4 * torch.randn(2, 5, 2)
    snn = to_snn(convert(model, x, input_window=7)[1])
    net = host.ConvertedNetwork(snn, step_mode="m")
    # The input; q, k and v; two products; and the last neurons.
    assert net.steps == 7 + 4 * 4
    assert torch.equal(net(x.expand(net.steps, -1, -1, -1))[-1], snn(x))


class _OffGrid(nn.Module):
    """Its thresholds are neither halfway between its values, nor as far apart as those."""

    def __init__(self, even):
        super().__init__()
        self.edges = [-0.3, 0.0, 0.3, 0.6] if even else [-0.6, -0.1, 0.1, 1.0]

    def forward(self, x):
        return sum((x >= edge).float() for edge in self.edges) / 8


class _Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(8, 8) for _ in "qkv")

    def forward(self, x):
        return (self.q(x) @ self.k(x).mT).softmax(-1) @ self.v(x)


@pytest.mark.filterwarnings("ignore:quantize lost much")
@pytest.mark.parametrize("even", [True, False])
@pytest.mark.parametrize("make", [lambda: nn.LayerNorm(8), lambda: nn.GroupNorm(2, 4), _Attention])
def test_a_staircase_keeps_its_thresholds_behind_neurons_that_divide(make, even):
    model = nn.Sequential(nn.Linear(8, 8), make(), _OffGrid(even), nn.Linear(8, 6))
    x = torch.randn(64, 4, 8)
    qnn = quantize(model, [x], attention="dot")
    assert any(isinstance(layer, Staircase) for layer in qnn.steps)
    # Among five levels, the few codes that tip make a large error.
    assert compare(qnn, freeze(qnn), [x]).error < 0.3
