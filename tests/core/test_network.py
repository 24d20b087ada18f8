"""What every form of a network has in common."""

import pytest
import torch

from lapis_snn.converters import freeze, quantize, to_snn
from lapis_snn.converters.float_layers import float_layers
from tests.core.networks import samples, small_vit
from tests.support import outputs

FORMS = {
    "lapis_vit": lambda vit, x: vit,
    "QNN": lambda vit, x: quantize(vit, [x]),
    "integer": lambda vit, x: freeze(vit),
    "SNN": lambda vit, x: to_snn(freeze(vit)),
}


@pytest.fixture(params=FORMS)
def network_and_batch(request):
    vit = small_vit()
    x = samples(vit, 8)
    return FORMS[request.param](vit, x), x


def test_the_trace_ends_in_what_a_call_gives(network_and_batch):
    network, x = network_and_batch
    values = outputs(network, x)
    assert list(values) == [layer.name for layer in network]
    assert torch.equal(values[network.signature.outputs[0]], network(x))


def test_a_hook_changes_a_layers_output_only_within_its_block(network_and_batch):
    network, x = network_and_batch
    before, last = network(x), network.signature.outputs[0]
    with network.hooked(lambda layer, value: -value if layer.name == last else value):
        assert torch.equal(network(x), -before)
    assert torch.equal(network(x), before)


@pytest.mark.parametrize("options", [{}, {"stage_depth": 0}, {"stage_depth": 2, "halvings": 2}])
def test_a_lapis_vit_lists_its_own_modules_as_a_tracer_finds_them(options):
    vit = small_vit(**options)
    _, *traced = float_layers(vit, samples(vit, 3)).layers
    assert [(x.name, x.inputs) for x in vit.layers[1:]] == [(x.name, x.inputs) for x in traced[1:]]
    assert vit["blocks.1.mlp.expand.linear"] is vit.blocks[1].mlp.expand.linear
