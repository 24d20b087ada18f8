"""The token pass gives ordinary nodes, takes a registered score, and follows padding."""

import copy
import functools
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from lapis_snn import apply_uncert, load, save
from lapis_snn.common.batches import take_samples
from lapis_snn.converters import compare, freeze, quantize, to_snn, verify
from lapis_snn.graph import SpikingNetwork
from lapis_snn.models import LapisViT
from lapis_snn.nn import UncertSelector
from lapis_snn.uncert import TokenScore, find_handle, search, sweep
from tests.core.token_oracles import TOKEN_ORACLES
from tests.quantize.test_text import hugging_face, sentences
from tests.support import outputs
from tests.uncert import formula
from tests.uncert.formula import small_qnn
from tests.uncert.test_converted import FORMS, error, every_form, every_way


class Peak(TokenScore, name="peak of a test"):
    reads = "keys"

    def rank(self, tokens):
        return tokens.states().amax((0, 3))


@every_form
def test_a_registered_score_is_used_and_saved_by_its_name(form, tmp_path):
    qnn, x = small_qnn(window=255)
    codes = qnn.blocks[0].attention.input_codes.codes(qnn.tokens(qnn.stem(qnn.input(x))))
    network = FORMS[form](qnn)
    apply_uncert(network, 0.5, score="peak of a test", blocks=0)
    save(network, tmp_path / "network")
    kept = find_handle(load(tmp_path / "network")).kept(x)["blocks.0"].flatten(1)
    peaks = codes.amax(2)
    assert (peaks.where(kept, 999).amin(1) >= peaks.where(~kept, 0).amax(1) - 1).all()


def test_a_registered_score_serves_a_host_and_cannot_take_a_known_name():
    x = torch.rand(4, 2, 8, 3)
    _, kept = UncertSelector(nn.Linear(3, 2), 0.25, score="peak of a test")(x)
    assert kept.tolist() == formula.highest(x.amax((0, 3)), 2)
    with pytest.raises(ValueError, match="there is a score 'random' already"):
        type("Mine", (TokenScore,), {}, name="random")


@every_way
def test_the_nodes_of_a_pruned_network_are_saved_as_a_network_of_their_own(mode, restore, tmp_path):
    qnn, x = small_qnn()
    apply_uncert(qnn, 0.5, mode=mode, restore=restore, blocks="all")
    integer_net = freeze(qnn)
    save(SpikingNetwork(integer_net), tmp_path / "nodes")
    snn = load(tmp_path / "nodes")
    assert find_handle(snn) is None and verify(integer_net, snn, [x])


def test_compare_pairs_the_layers_of_a_pruned_lapis_vit():
    qnn, x = small_qnn(window=63)
    whole = copy.deepcopy(qnn)
    apply_uncert(qnn, 0.5, score="firing_rate")
    layers = compare(qnn, freeze(qnn), [x]).layers
    assert {"blocks.0.mlp.hidden_codes", "blocks.1.mlp.hidden_codes"} <= layers.keys()
    layers = compare(whole, qnn, [x]).layers
    assert layers["blocks.0.add_2"] == 0 < layers["blocks.1.add_2"]


def test_a_lapis_vit_is_pruned_inside_a_wrapper_and_when_it_is_pickled(tmp_path):
    qnn, x = small_qnn()
    with apply_uncert(qnn, 0.5):
        expected = qnn(2 * x)
    wrapper = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), qnn)
    nn.init.constant_(wrapper[0].weight, 2)
    handle = apply_uncert(wrapper, 0.5)
    assert handle.kept(x)["1.blocks.1"].sum() == 6 * 6
    torch.save(wrapper, tmp_path / "pickle")
    assert torch.equal(torch.load(tmp_path / "pickle", weights_only=False)(x), expected)


def test_a_subclass_that_bypasses_the_list_of_layers_is_refused():
    class Features(LapisViT):
        def forward(self, images):
            return self.blocks(self.tokens(self.stem(self.input(images))))

    class Doubled(LapisViT):
        def forward(self, images):
            return 2 * super().forward(images)

    qnn, x = small_qnn()
    with pytest.raises(ValueError, match=r"call super\(\).forward"):
        apply_uncert(Features(qnn.architecture))
    assert apply_uncert(Doubled(qnn.architecture), 0.5).kept(x)["blocks.1"].sum() == 6 * 6


@functools.cache
def text_model(attention):
    torch.manual_seed(0)
    model = hugging_face("bert", intermediate_size=32)
    model.bert.encoder.layer.append(copy.deepcopy(model.bert.encoder.layer[0]))
    batch = sentences()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return quantize(model, [batch], 127, attention=attention).requires_grad_(False), batch


@every_form
@every_way
def test_padding_goes_first_so_a_short_sentence_loses_nothing(mode, restore, form):
    qnn, batch = text_model("lapis")
    network, lengths = FORMS[form](qnn), batch["attention_mask"].sum(1)
    whole = network(batch)["logits"]
    keep = [4 / 7, 3 / 7 if restore else 3 / 4]
    handle = apply_uncert(network, keep, score="random", mode=mode, restore=restore, blocks="all")
    found, (first, second) = network(batch)["logits"], handle.kept(batch).values()
    assert first.shape == (48, 1, 7) and (second.sum(2) == 3).all()
    real = (first[:, 0] * batch["attention_mask"][:, 1:]).sum(1)
    assert torch.equal(real, (lengths - 1).clamp(max=4))
    assert error(found[lengths <= 4], whole[lengths <= 4]) < 0.01
    assert error(found[lengths > 4], whole[lengths > 4]) > 0.03


@every_way
@pytest.mark.parametrize("attention", ["lapis", "dot"])
def test_a_reduced_sentence_does_not_depend_on_what_pads_it(attention, mode, restore):
    qnn, batch = text_model(attention)
    qnn = copy.deepcopy(qnn)
    apply_uncert(qnn, 0.4, score="attention", mode=mode, restore=restore, blocks="all")
    integer_net, mask = freeze(qnn), batch["attention_mask"]
    assert verify(integer_net, to_snn(integer_net), [batch, batch | {"attention_mask": 0 * mask}])
    other = batch | {"input_ids": batch["input_ids"].where(mask == 1, 17)}
    for network in qnn, integer_net:
        torch.testing.assert_close(network(other)["logits"], network(batch)["logits"])


def pruned_networks():
    """Each with a batch. Together they hold every type of token node."""
    for (qnn, x), score in (small_qnn(), "firing_rate"), (text_model("lapis"), "attention"):
        for mode, restore in ("prune", True), ("prune", False), ("merge", False):
            network = freeze(qnn)
            apply_uncert(network, 0.6, score=score, mode=mode, restore=restore, blocks="all")
            yield network, take_samples(x, slice(6))


def test_each_token_node_gives_what_its_oracle_gives():
    seen = set()
    for network, x in pruned_networks():
        values = {name: value.long().numpy() for name, value in outputs(network, x).items()}
        for node in network:
            if oracle := TOKEN_ORACLES.get(type(node)):
                samples = zip(*(values[name] for name in node.inputs), strict=True)
                expected = [oracle(node, *sample) for sample in samples]
                np.testing.assert_array_equal(values[node.name], expected, node.name)
                seen.add(type(node))
    assert seen == set(TOKEN_ORACLES)


def test_the_search_and_the_sweep_take_a_text_models_dicts():
    qnn, batch = text_model("lapis")
    choice = search(qnn, [batch], 0.8, score="attention", mode="merge", restore=False)
    labels = qnn(batch)["logits"].argmax(1)
    found = sweep(qnn, [(batch, labels)], keep=0.5, score="attention")
    assert choice.operations <= 0.8 and found.unpruned.accuracy == 1
    assert found.rows[0].operations < found.unpruned.operations
