"""The papers' figure and the counts behind it, against formulas and convolutions with ones."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lapis_snn import energy
from lapis_snn.neurons.firing_report import firing_report
from tests.hosts.hosts import jelly_neurons, random_spikes, snntorch
from tests.hosts.integer_neurons import AnySpikes

STEPS, SAMPLES = 4, 3


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Net(nn.Module):
    """Neurons that pass binary input on, and then layers that take steps and batch as one axis."""

    def __init__(self, *layers, surrogate=None):
        super().__init__()
        self.fire = AnySpikes(Apply(surrogate or (lambda excess: (excess >= 0).float())))
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(self.fire(x).flatten(0, 1))


def spikes():
    return random_spikes(STEPS, SAMPLES, 4, 6, 6)


def sops(net, x):
    papers = energy.estimate(net, [x]).papers
    assert papers.macs == 0
    return papers.sops * SAMPLES


@pytest.mark.parametrize(
    ("between", "width"),
    [
        (nn.AvgPool2d(2), 36),
        (nn.Sequential(nn.AvgPool2d(2), nn.AvgPool2d(3)), 4),
        (nn.AdaptiveAvgPool2d(3), 36),
        (nn.AdaptiveAvgPool2d(1), 4),
        (Apply(lambda x: x.mean(1) * 0.3), 36),
        (Apply(lambda x: x.sum((2, 3))), 4),
        (nn.BatchNorm2d(4), 144),
        (Apply(lambda x: torch.cat([x[:, :1] / 3, -x[:, 1:]], 1).transpose(1, 3)), 144),
    ],
)
def test_pooling_and_scaling_pass_spikes_on(between, width):
    x = spikes()
    net = Net(between, nn.Flatten(), nn.Linear(width, 5))
    assert sops(net, x) == pytest.approx(5 * x.sum().item())


def test_a_spike_reaches_each_of_the_pools_that_overlap_on_it():
    x = spikes()
    pooled = F.conv2d(x.flatten(0, 2)[:, None], torch.ones(1, 1, 3, 3), stride=2, padding=1)
    net = Net(nn.AvgPool2d(3, 2, 1), nn.Flatten(), nn.Linear(36, 5))
    assert sops(net, x) == pytest.approx(5 * pooled.sum().item())


@pytest.mark.parametrize(
    ("surrogate", "height", "most"),
    [
        (lambda excess: (excess + 1).round().clamp(0, 8), 1, 8),
        (lambda excess: (excess + 1).round().clamp(0, 4) / 4, 0.25, 4),
        (lambda excess: (excess >= 0).float() - (excess <= -2).float(), 1, 1),
        (lambda excess: (excess >= 0) * 2.0, 2, 1),
    ],
)
def test_an_integer_is_that_many_spikes_and_a_sign_or_a_height_is_one(surrogate, height, most):
    net = Net(nn.AvgPool1d(2), nn.Linear(10, 7), surrogate=surrogate)
    x = 8 * torch.randn(STEPS, SAMPLES, 20)
    given = net.fire(x).abs().sum().item() / height / SAMPLES
    report = energy.estimate(net, [x])
    assert report.total.spikes == pytest.approx(given)
    assert firing_report(net, [x]).layers["fire"].spikes == pytest.approx(given)
    assert (report.papers.sops, report.papers.steps) == (pytest.approx(7 * given), STEPS * most)


def test_saturated_integer_neurons_are_not_taken_for_tall_binary_ones():
    net = Net(nn.Linear(2, 1), surrogate=lambda excess: (excess + 1).round().clamp(0, 4))
    assert sops(net, torch.full((STEPS, SAMPLES, 2), 50.0)) == 4 * STEPS * SAMPLES * 2


def test_each_channels_spikes_may_have_their_own_height():
    cell = snntorch.Leaky(0.5, graded_spikes_factor=torch.tensor([0.5, 1, 1.7]), init_hidden=True)
    net, x = nn.Sequential(cell, nn.Linear(3, 5)), torch.full((STEPS, SAMPLES, 3), 9.0)
    report = energy.estimate(net, [x], predict=lambda net, x: [net(step) for step in x])
    assert (report.papers.sops, report.papers.macs) == (STEPS * 3 * 5, 0)


@pytest.mark.parametrize(
    ("layers", "folded"),
    [
        (
            [nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.BatchNorm2d(4), nn.Conv2d(4, 7, 1)],
            nn.Conv2d(4, 7, 3, padding=1),
        ),
        (
            [nn.Conv2d(4, 5, 1), nn.ZeroPad2d(1), nn.Conv2d(5, 5, 3, groups=5), nn.Conv2d(5, 7, 1)],
            nn.Conv2d(4, 7, 3, padding=1),
        ),
        (
            [nn.Conv2d(4, 4, 2, 2, groups=2), nn.Conv2d(4, 6, 2, padding=1, groups=2)],
            nn.Conv2d(4, 6, 4, 2, padding=2, groups=2),
        ),
        ([nn.Linear(6, 9), nn.Dropout(), nn.Linear(9, 2)], nn.Linear(6, 2)),
    ],
)
def test_linear_layers_in_a_row_count_as_the_one_that_they_fold_into(layers, folded):
    x = spikes()
    nn.init.ones_(folded.weight)
    nn.init.zeros_(folded.bias)
    assert sops(Net(*layers), x) == pytest.approx(folded(x.flatten(0, 1)).sum().item())


def test_a_layer_that_something_else_reads_is_not_folded_away():
    first, second, x = nn.Linear(6, 9), nn.Linear(9, 2), spikes()
    fork = Apply(lambda y: second(y) + y.relu().mean())
    fork.second = second
    assert sops(Net(first, fork), x) == pytest.approx((9 + 2) * x.sum().item())


@pytest.mark.parametrize("between", [nn.ReLU(inplace=True), Apply(lambda x: x.mT)])
def test_layers_that_cannot_be_folded_multiply(between):
    papers = energy.estimate(Net(nn.Linear(6, 6), between, nn.Linear(6, 2)), [spikes()]).papers
    assert papers.macs == STEPS * 4 * 6 * 6 * 2


def test_a_pruned_weight_is_no_synapse():
    net, x = Net(nn.Linear(6, 5)), spikes()
    nn.init.zeros_(net.layers[0].weight[:3])
    assert sops(net, x) == pytest.approx(2 * x.sum().item())


@pytest.mark.parametrize("frames", [1, STEPS])
def test_a_still_image_is_multiplied_once_and_each_frame_of_a_recording(frames):
    net = nn.Sequential(nn.Linear(6, 20), jelly_neurons.IFNode(step_mode="m"), nn.Linear(20, 7))
    x = torch.randn(frames, SAMPLES, 6).expand(STEPS, -1, -1)
    given = net[:2](x).sum().item() / SAMPLES
    report = energy.estimate(net, [x])
    assert report.papers.parameters == 7 * 20 + 21 * 7
    assert report.papers.picojoules == pytest.approx(0.9 * 7 * given + 4.6 * frames * 120)
    assert report.total.dense_picojoules["float32"] == pytest.approx(4.6 * frames * (120 + 140))


def test_one_neuron_may_serve_two_layers():
    layers = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8), snntorch.Leaky(0.9, threshold=0.3)])

    def predict(layers, window):
        early = late = torch.zeros(window.shape[1:])
        for step in window:
            hidden, early = layers[2](layers[0](step), early)
            _, late = layers[2](layers[1](hidden), late)

    report = energy.estimate(layers, [3 * torch.rand(6, 4, 8)], predict=predict)
    assert (report.window, report.total.neurons, report.total.dense_macs) == (6, 16, 128)


def test_leaky_parallel_has_neurons_and_synapses():
    net = nn.Sequential(snntorch.LeakyParallel(6, 4, threshold=0.1), nn.Linear(4, 2))
    x = 5 * torch.rand(30, 5, 6)
    given = net[0](x).sum().item() / 5
    report = energy.estimate(net, [x])
    assert (report.window, report.total.neurons) == (30, 4) and given > 0
    assert (report.papers.sops, report.papers.macs) == (pytest.approx(2 * given), 30 * 6 * 4)


def test_an_activation_that_rounds_is_a_layer_of_neurons():
    quarters = Apply(lambda x: x.clamp(0, 4).round() / 4)
    net, x = nn.Sequential(nn.Linear(6, 20), quarters, nn.Linear(20, 7)), 4 * torch.randn(5, 6)
    report = energy.estimate(net, [x])
    assert report.papers.sops == pytest.approx(7 * 4 * net[:2](x).sum().item() / 5)
    assert (report.papers.macs, report.papers.steps, report.total.neurons) == (120, 4, 20)


@pytest.mark.parametrize(
    ("stairs", "height"),
    [
        (lambda x: x.clamp(0, 4).round() / 4, 0.25),
        (lambda x: ((x * 8 / 3 + 0.5).floor() / 8).clamp(0, 1) * 3, 3 / 8),
        (lambda x: (x + (x.round() - x).detach()).clamp_(-3, 3).mul_(0.3), 0.3),
        (lambda x: (((x / 0.2).round() + 5).clamp(0, 15) - 5) * 0.2, 0.2),
        (lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 31), 0.1),
        (lambda x: x.round().tanh(), None),
        (lambda x: x.round() + x / 3, None),
    ],
)
def test_a_staircase_that_is_written_out_in_a_forward_gives_spikes(stairs, height):
    class Inline(nn.Sequential):
        def forward(self, x):
            return self[1](stairs(self[0](x)))

    net, x = Inline(nn.Linear(6, 20), nn.Linear(20, 7)), 4 * torch.randn(5, 6)
    papers = energy.estimate(net, [x]).papers
    spikes = stairs(net[0](x)).abs().sum().item() / height / 5 if height else 0
    assert (papers.sops, papers.macs) == (pytest.approx(7 * spikes, 1e-5), 120 if height else 260)


def test_a_float_network_has_only_multiply_accumulates():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    report = energy.estimate(layer, [torch.randn(3, 5, 8)])
    assert report.papers.macs == 5 * (4 * 8 * 8 + 2 * 8 * 16) + 2 * 5 * 5 * 8
    assert report.papers.sops == 0 and "No neurons" in str(report)


def test_a_neuron_without_a_largest_value_counts_as_far_as_it_went():
    net = Net(nn.Linear(2, 3), surrogate=lambda excess: (excess + 1).round().relu())
    papers = energy.estimate(net, [torch.full((STEPS, SAMPLES, 2), 9.0)]).papers
    assert (papers.steps, papers.sops) == (STEPS * 9, STEPS * 9 * 2 * 3)


def test_finding_a_fake_quantisers_levels_does_not_move_its_range():
    fake = torch.ao.quantization.FakeQuantize(quant_min=0, quant_max=15)
    net, x = nn.Sequential(nn.ReLU(), fake, nn.Linear(6, 2)), torch.randn(5, 6)
    given, scale = net[:2](x).sum().item(), fake.scale.item()
    assert energy.estimate(net, [x]).papers.sops == pytest.approx(2 * given / scale / 5)
    assert fake.scale.item() == pytest.approx(scale)
