"""Layers with ``window=`` equal the same layers under the host's reset every so many steps."""

import pytest
import torch
from torch import nn

from lapis_snn import energy
from lapis_snn.functional import encode_ttfs
from lapis_snn.neurons.mixing import SpikeTimeAttention
from tests.hosts.hosts import currents, for_snntorch, for_spikingjelly, random_spikes
from tests.hosts.hosts import jelly_neurons as jelly
from tests.hosts.hosts import snntorch as snn
from tests.hosts.test_attention import settled

WINDOW = 3
PIECES = [[14], [1] * 14, [3, 6, 5], [2, 2, 1, 8, 1]]
FIRE_ONCE = {"spikingjelly": for_spikingjelly.TTFSLIFNode, "snntorch": for_snntorch.TTFSLeaky}


def reset_by_hand(host, layer, x):
    parts = []
    for window in x.split(WINDOW):
        host.reset(nn.Sequential(layer))
        parts.append(layer(window))
    return torch.cat(parts)


def with_fixed_norms(layer):
    """In evaluation mode, the neurons of spikingjelly 0.0.0.0.14 have no gradient."""
    for module in layer.modules():
        module.training = not hasattr(module, "running_mean")
    return layer


def fed(layer, x, pieces):
    if pieces is None:
        return torch.stack([layer(step) for step in x])
    return torch.cat([layer(piece) for piece in x.split(pieces)])


def assert_same_with_gradients(found, expected, x):
    assert torch.equal(found, expected)
    assert expected[-2 * WINDOW :].any()
    weights = torch.randn_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, weights) for y in (found, expected)))


@pytest.mark.parametrize("pieces", [None, *PIECES])
def test_a_neuron_starts_anew_however_the_steps_are_cut(host, pieces):
    x = currents(14, 4, 50).requires_grad_()
    found = fed(host.neuron(pieces is not None, window=WINDOW), x, pieces)
    assert_same_with_gradients(found, reset_by_hand(host, host.neuron(), x), x)


@pytest.mark.parametrize("fire_once", [False, True])
@pytest.mark.parametrize("pieces", [None, *PIECES])
def test_causal_attention_starts_anew_however_the_steps_are_cut(host, pieces, fire_once):
    arguments = 16, 2, *[FIRE_ONCE[host.name]] * fire_once
    plain = with_fixed_norms(settled(host.attention(*arguments, causal=True)))
    layer = host.attention(*arguments, causal=True, window=WINDOW, multi_step=pieces is not None)
    with_fixed_norms(layer).load_state_dict(plain.state_dict())
    x = random_spikes(14, 3, 5, 16).requires_grad_()
    assert_same_with_gradients(fed(layer, x, pieces), reset_by_hand(host, plain, x), x)


def test_attention_that_is_not_causal_takes_whole_windows(host):
    plain = with_fixed_norms(settled(host.attention(16, 2)))
    layer = with_fixed_norms(host.attention(16, 2, window=WINDOW))
    layer.load_state_dict(plain.state_dict())
    x = random_spikes(12, 3, 5, 16).requires_grad_()
    with pytest.raises(ValueError, match="4 steps do not fill windows of 3"):
        layer(x[:4])
    assert_same_with_gradients(fed(layer, x, [3, 9]), reset_by_hand(host, plain, x), x)


@pytest.mark.parametrize("restart", ["reset", "another batch size"])
def test_a_restart_within_a_window_counts_from_the_start(host, restart):
    def network():
        torch.manual_seed(0)
        attention = host.attention(16, 2, causal=True, window=WINDOW)
        return nn.Sequential(host.neuron(window=WINDOW), attention)

    used, x = network(), currents(7, 3, 5, 16)
    if restart == "reset":
        used(x[:4])
        host.reset(used)
    else:
        used(x[:4, :2])
    assert torch.equal(used(x), network()(x))


@pytest.mark.parametrize("multi_step", [False, True])
def test_batches_of_whole_windows_train_without_a_reset(host, multi_step):
    attention = host.attention(16, 2, causal=True, window=WINDOW, multi_step=multi_step)
    net = nn.Sequential(nn.Linear(4, 16), host.neuron(multi_step, window=WINDOW), attention)
    x, pieces = 3 * torch.randn(6, 3, 5, 4), [6] if multi_step else None
    first, second = (torch.autograd.grad(fed(net, x, pieces).sum(), net[0].weight) for _ in "12")
    assert first[0].any()
    torch.testing.assert_close(first, second)


def test_silence_does_not_hold_up_the_count(host):
    x = torch.cat([torch.zeros(2, 1), torch.full((5, 1), 2.0)])
    spikes = fed(host.neuron(False, window=WINDOW), x, None)
    assert spikes.flatten().tolist() == [0, 0, 1, 1, 0, 0, 1]


@pytest.mark.parametrize("zeroed", [torch.zeros_like, torch.Tensor.zero_])
def test_in_snntorch_a_zeroed_membrane_restarts_the_count(zeroed):
    neuron, x = for_snntorch.TTFSLeaky(0.5, window=WINDOW), torch.tensor([2.0])
    mem, spikes = zeroed(neuron(x)[1]), []
    for _ in range(4):
        spike, mem = neuron(x, mem.clone())
        spikes.append(spike.item())
    assert spikes == [1, 0, 0, 1]


def test_in_spikingjelly_a_window_starts_at_v_reset_and_v_seq_holds_every_step():
    neuron = for_spikingjelly.TTFSLIFNode(v_reset=-1.0, step_mode="m", store_v_seq=True, window=2)
    neuron(torch.ones(5, 1))
    assert neuron.v_seq.flatten().tolist() == [-0.5, -0.25, -0.5, -0.25, -0.5]


def test_replaced_neurons_take_a_window(host):
    own = jelly.LIFNode() if host.name == "spikingjelly" else snn.Leaky(0.5, init_hidden=True)
    net = nn.Sequential(own)
    with pytest.raises(ValueError, match="window must be a whole number"):
        host.ours.replace_neurons(net, window=0)
    host.ours.replace_neurons(net, window=WINDOW)
    assert fed(net, torch.full((7, 1), 3.0), None).flatten().tolist() == [1, 0, 0, 1, 0, 0, 1]


def test_first_weights_and_the_report_go_by_each_window(host):
    net, x = nn.Sequential(nn.Linear(8, 200), host.neuron(window=WINDOW)), torch.randn(12, 5, 8)
    net.append(nn.Linear(200, 2))
    host.ours.init_first_spike(net, [x], firing=0.2)
    layer = host.ours.firing_report(net, [x]).layers["1"]
    assert layer.firing == pytest.approx(0.2, abs=0.01)
    assert layer.spikes == pytest.approx(4 * 200 * layer.firing)
    assert layer.latency < WINDOW


@pytest.mark.parametrize("causal", [False, True])
def test_windows_cost_what_they_cost_apart(causal):
    qkv = [random_spikes(2 * WINDOW, 2, 5, 8) for _ in "qkv"]
    together = SpikeTimeAttention(2, causal=causal, window=WINDOW).cost(*qkv)
    windows = zip(*(x.split(WINDOW) for x in qkv), strict=True)
    first, second = (SpikeTimeAttention(2, causal=causal).cost(*x).work for x in windows)
    assert together.work == [
        a._replace(number=a.number + b.number) for a, b in zip(first, second, strict=True)
    ]


@pytest.mark.parametrize("fire_once", [False, True])
def test_the_energy_of_two_windows_is_twice_that_of_each(host, fire_once):
    arguments = 16, 2, *[FIRE_ONCE[host.name]] * fire_once
    plain, layer = settled(host.attention(*arguments)), host.attention(*arguments, window=WINDOW)
    layer.load_state_dict(plain.state_dict())
    x = random_spikes(2 * WINDOW, 2, 5, 16)
    each, both = energy.estimate(plain, x.split(WINDOW)), energy.estimate(layer, [x])
    assert both.papers.sops == pytest.approx(2 * each.papers.sops)
    assert both.window == 2 * WINDOW


@pytest.mark.parametrize("causal", [False, True])
def test_a_sustained_spike_gives_its_code_at_the_end_of_each_window(host, causal):
    codes = torch.tensor([[3, 1, 0], [0, 2, 3]])
    spikes = torch.cat([encode_ttfs(window, WINDOW) for window in codes])
    currents = host.ours.Sustain(WINDOW, causal=causal)(spikes).unflatten(0, (2, WINDOW))
    if causal:
        assert currents.sum(1).tolist() == codes.tolist()
    torch.testing.assert_close(currents.sum(1), codes.float())
    first = (codes == WINDOW).float() if causal else codes / WINDOW
    torch.testing.assert_close(currents[:, 0], first)
