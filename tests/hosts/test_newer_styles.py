"""Models in the styles of E-SpikeFormer, Meta-SpikeFormer and SpikingResformer."""

import pytest
import torch
from torch import nn

from lapis_snn import apply_uncert, energy
from lapis_snn.converters import export_nir
from tests.hosts import research
from tests.hosts.hosts import for_snntorch, for_spikingjelly, functional, jelly_neurons, snntorch
from tests.hosts.research import WIDTH, Transformer, images


class Quarters(nn.Module):
    def forward(self, x):
        return x.clamp(0, 4).round() / 4


class WholeNumbers(nn.Module):
    def forward(self, excess):
        return (excess + 1).round().clamp(0, 4)


class DualAttention(research.Mixer):
    """Spikes times convolved spikes, and neurons between the two products."""

    def forward(self, x):
        spikes = self.fire[0](x)
        first, second = self.maps[0](spikes), self.maps[1](spikes)
        return self.maps[2](self.last(second @ self.after(first.mT @ spikes)))


class CausalMixer(research.Mixer):
    def product(self, q, k, v):
        return (q @ k.mT).tril() @ v


@pytest.fixture
def one_step(monkeypatch):
    monkeypatch.setattr(research, "STEPS", 1)
    return Transformer(research.OnAGrid).eval()


@torch.no_grad()
def test_the_four_calls_work_in_a_window_of_one_step(one_step):
    model, x = (
        for_spikingjelly.replace_neurons(for_spikingjelly.replace_attention(one_step)),
        images(),
    )
    handle = apply_uncert(model, keep=0.5)
    assert model(x).isfinite().all()
    assert handle.kept(x)["layers.1"].sum((1, 2)).tolist() == [8, 8, 8]
    report = energy.estimate(model, [x])
    assert (report.papers.steps, report.samples) == (1, 3)
    # The stem reads real values, and so do the maps of q, k and v, for 16 tokens and then for 8.
    assert report.papers.macs == 16 * WIDTH * 48 + 3 * (16 + 8) * WIDTH**2


@torch.no_grad()
def test_in_one_step_the_distance_is_hammings(one_step):
    lapis = for_spikingjelly.replace_attention(one_step, tau=2, gain=1, normalize="exact")
    q, k, v = (torch.rand(3, 1, 2, WIDTH, 5) < 0.5).float()
    heads = [x[0].unflatten(1, (research.HEADS, -1)).mT for x in (q, k, v)]
    differing = (heads[0][..., None, :] != heads[1][..., None, :, :]).sum(-1)
    expected = ((-differing / 2).softmax(-1) @ heads[2]).mT.flatten(1, 2)
    torch.testing.assert_close(lapis.layers[0].mixer.lapis(q, k, v)[0], expected)


@pytest.mark.parametrize(
    "call", [for_spikingjelly.replace_attention, for_spikingjelly.replace_neurons, apply_uncert]
)
def test_a_network_of_whole_numbers_is_sent_to_quantize(call):
    with pytest.raises(ValueError, match=r"no time steps.*up to 4.*quantize.*energy\.estimate"):
        call(nn.Sequential(nn.Linear(4, 4), Quarters(), nn.Linear(4, 2)))


def test_attention_without_q_and_k_is_refused_with_each_reason_once():
    with pytest.raises(ValueError, match=r"between its two products.*replace_neurons") as error:
        for_spikingjelly.replace_attention(nn.Sequential(DualAttention(), DualAttention()))
    assert str(error.value).count("between its two products") == 1


@pytest.mark.parametrize(
    "other",
    [
        Quarters,
        lambda: jelly_neurons.LIFNode(surrogate_function=WholeNumbers()),
        lambda: jelly_neurons.PSN(4) if hasattr(jelly_neurons, "PSN") else jelly_neurons.QIFNode(),
        lambda: snntorch.LeakyParallel(3, 3),
    ],
)
def test_a_neuron_that_is_left_is_named(other, caplog):
    net = nn.Sequential(jelly_neurons.LIFNode(), other())
    kind = type(net[1])
    for_spikingjelly.replace_neurons(net)
    assert type(net[1]) is kind and "left 1: " in caplog.text


@pytest.mark.parametrize(
    "make",
    [
        lambda: for_spikingjelly.TTFSLIFNode(surrogate_function=WholeNumbers()),
        lambda: for_snntorch.TTFSLeaky(0.5, spike_grad=WholeNumbers()),
        lambda: for_snntorch.replace_neurons(snntorch.Leaky(0.5, spike_grad=WholeNumbers())),
    ],
)
def test_a_fire_once_neuron_takes_no_surrogate_that_gives_whole_numbers(make):
    with pytest.raises(ValueError, match="other values than 0 and 1"):
        make()


@pytest.mark.parametrize(
    "neuron",
    [
        lambda: jelly_neurons.LIFNode(surrogate_function=WholeNumbers()),
        lambda: snntorch.Leaky(0.5, spike_grad=WholeNumbers(), reset_mechanism="zero"),
    ],
)
def test_nir_gets_no_binary_neuron_for_one_that_gives_whole_numbers(neuron, tmp_path):
    with pytest.raises(ValueError, match="other values than 0 and 1"):
        export_nir(nn.Sequential(nn.Linear(3, 2), neuron()), tmp_path / "net.nir")


def test_pruning_refuses_attention_that_is_causal_in_time_unless_it_is_blind():
    model = for_spikingjelly.replace_attention(Transformer(research.OnAGrid), causal=True)
    with pytest.raises(ValueError, match="a step would depend on later ones"):
        apply_uncert(model)
    functional.reset_net(model)
    assert apply_uncert(model, score="random").blocks


def test_pruning_refuses_a_block_whose_tokens_see_only_earlier_ones():
    blocks = nn.Sequential(research.Block(CausalMixer)).eval()
    with pytest.raises(ValueError, match="sees only those before it"):
        apply_uncert(blocks, blocks=["0"], head=nn.Linear(WIDTH, 3), layout="TBCN")
