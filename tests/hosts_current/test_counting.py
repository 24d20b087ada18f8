"""Other libraries' counters and exporters must not mistake our layers for something else."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lapis_snn.converters import freeze, quantize, to_snn
from tests.hosts.hosts import (
    for_snntorch,
    for_spikingjelly,
    functional,
    jelly_neurons,
    random_spikes,
)
from tests.support import need

base = need("spikingjelly.activation_based.base")
monitor = need("spikingjelly.activation_based.monitor")
op_counter = need("spikingjelly.activation_based.op_counter")
benchmarks = need("neurobench.benchmarks")
workload = need("neurobench.metrics.workload")
ours = need("lapis_snn.neurons.neurobench")

STEPS, BATCH, TOKENS, CHANNELS = 4, 2, 5, 16


def counted(counter, module, *inputs):
    with torch.no_grad(), op_counter.DispatchCounterMode([counter]):
        module(*inputs)
    return counter.get_total()


def test_spikingjellys_counters_count_attention_with_no_extra_rule():
    q, k, v = random_spikes(3, STEPS, BATCH, TOKENS, CHANNELS)
    attention = for_spikingjelly.SpikeTimeAttention(2)
    synaptic = counted(op_counter.SynOpCounter(), attention, q, k, v)
    assert synaptic == v.sum() * TOKENS

    accumulates = op_counter.ACCounter()
    counted(accumulates, attention, q, k, v)
    by_operator = accumulates.get_counts()["Global"]
    pairs = BATCH * TOKENS**2
    assert by_operator[torch.ops.aten.sub.Tensor] >= pairs * CHANNELS
    assert by_operator[torch.ops.aten.sum.dim_IntList] == pairs * (CHANNELS - 2)


def test_spikingjellys_counters_see_the_neuron():
    x = torch.rand(STEPS, BATCH, CHANNELS)
    net = nn.Sequential(for_spikingjelly.TTFSLIFNode(step_mode="m"))
    assert counted(op_counter.FlopCounter(), net, x) >= 4 * x.numel()
    functional.reset_net(net)
    states = op_counter.NeuronStateCounter()
    counted(states, net, x)
    assert states.get_metric_counts()["Global"]["state_adds"] >= 2 * x.numel()
    functional.reset_net(net)
    counts = op_counter.estimate_simple_energy(net, x).counts
    assert counts["neuron_state_read_bytes"] == (4 + 1) * x.numel()


def test_spikingjellys_monitors_see_spikes_and_membranes():
    net = nn.Sequential(for_spikingjelly.TTFSLIFNode())
    outputs = monitor.OutputMonitor(net, jelly_neurons.BaseNode)
    membranes = monitor.AttributeMonitor("v", False, net, jelly_neurons.BaseNode)
    for _ in range(3):
        net(torch.tensor(1.5))
    assert torch.stack(outputs.records).tolist() == [0, 1, 0]
    assert torch.stack(membranes.records).tolist() == [0.75, 0, 0]


def test_spikingjelly_monitors_and_counts_a_converted_network():
    x = torch.rand(6, 8)
    model = nn.Sequential(nn.Linear(8, 7), nn.ReLU(), nn.Linear(7, 3))
    snn = to_snn(freeze(quantize(model, [x], 15, input_window=15)))
    net = for_spikingjelly.ConvertedNetwork(snn, step_mode="m")
    recorded = monitor.OutputMonitor(net, jelly_neurons.BaseNode)
    synaptic = counted(op_counter.SynOpCounter(), net, x.expand(net.steps, *x.shape))
    inputs, hidden = snn.record(x).values()
    torch.testing.assert_close(recorded.records, [inputs, hidden], check_dtype=False)
    assert synaptic == 7 * inputs.sum() + 3 * hidden.sum()


@pytest.mark.parametrize("step_mode", ["s", "m"])
def test_spikingjellys_functional_form_fires_once(step_mode):
    node = for_spikingjelly.TTFSLIFNode(step_mode=step_mode)
    forward, x = base.to_functional_forward(node), torch.full((2, 3), 5.0)
    (first,), states = forward((x,), tuple(node.memories()))
    (second,), _ = forward((x,), states)
    assert first[0].all()
    assert not second.any()
    assert node.v == 0


def neurobench(model, x, *metrics):
    batches = DataLoader(TensorDataset(x, torch.zeros(len(x))), batch_size=1)
    return benchmarks.Benchmark(model, batches, [], [], [[], list(metrics)]).run(quiet=True)


class SelfAttention(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.lapis = for_spikingjelly.SpikeTimeAttention(2, layout="TBCN", causal=causal)

    def forward(self, batch):
        spikes = batch.transpose(0, 1)
        return self.lapis(spikes, spikes, v=spikes)


@pytest.mark.parametrize("causal", [False, True])
def test_neurobench_counts_attention(causal):
    x = random_spikes(BATCH, STEPS, CHANNELS, TOKENS)
    net = SelfAttention(causal)
    model = ours.TorchModel(net)
    results = neurobench(model, x, ours.SynapticOperations)["SynapticOperations"]
    distances = 2 * TOKENS**2 * CHANNELS * (STEPS if causal else 1)
    assert results["Effective_ACs"] == distances + x.sum() * TOKENS / BATCH
    assert results["Dense"] == distances + STEPS * TOKENS**2 * CHANNELS
    model.cleanup_hooks()
    assert not net.lapis._forward_pre_hooks


def test_neurobench_sees_the_spikingjelly_neuron():
    x = torch.tensor([[5.0, 0, 0, 0]])
    model = ours.TorchModel(nn.Sequential(for_spikingjelly.TTFSLIFNode()))
    assert neurobench(model, x, workload.ActivationSparsity)["ActivationSparsity"] == 0.75


def test_neurobench_sees_a_neuron_that_is_no_basenode_of_this_spikingjelly():
    from tests.hosts.test_research_code import Undeclared

    model = ours.TorchModel(nn.Sequential(Undeclared()))
    x = torch.tensor([[5.0, 0, 0, 0]])
    assert neurobench(model, x, workload.ActivationSparsity)["ActivationSparsity"] == 0.75


def test_neurobench_sees_the_snntorch_neuron():
    net = nn.Sequential(for_snntorch.TTFSLeaky(0.5, init_hidden=True, output=True))
    metrics = workload.ActivationSparsity, workload.MembraneUpdates, workload.NeuronOperations
    results = neurobench(ours.SNNTorchModel(net), torch.full((BATCH, STEPS, 3), 5.0), *metrics)
    assert results["ActivationSparsity"] == 1 - 1 / STEPS
    assert results["MembraneUpdates"] == 3
    assert results["NeuronOperations"]["Neuron Dense Ops"] == 4 * STEPS * 3


def test_the_metric_refuses_a_wrapper_that_would_count_no_attention():
    blind = need("neurobench.models").TorchModel(SelfAttention(False))
    with pytest.raises(ValueError, match="wrap the network"):
        ours.SynapticOperations()(blind, None, None)


def test_snntorchs_nir_export_refuses_the_neuron():
    export = need("snntorch.export_nir")
    neuron = for_snntorch.TTFSLeaky(torch.full((3,), 0.5), torch.ones(3), init_hidden=True)
    with pytest.raises(ValueError, match="NIR has no neuron that fires once"):
        export.export_to_nir(nn.Sequential(nn.Linear(2, 3), neuron), torch.zeros(2))
