"""The scores that read a block's attention or a token's neighbours, and fitted heads, in hosts."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lapis_snn import apply_uncert
from lapis_snn.nn import UncertSelector
from lapis_snn.nn.uncert.difference import Difference
from lapis_snn.uncert import find_handle, fit_heads, search
from tests.support import need
from tests.uncert import formula


def qkformer():
    module = need("spikingjelly.activation_based.model.qkformer")
    model = module.QKFormer(num_classes=10, embed_dims=32, num_heads=(1, 1, 2), depths=(1, 1, 2))
    x = torch.rand(6, 3, 64, 48)
    formula.settled(model, x)
    reset(model)
    return model, x


def reset(model):
    need("spikingjelly.activation_based.functional").reset_net(model)


def by_formula(states, changes, places, columns):
    spatial = torch.zeros(len(places), dtype=torch.float64)
    for at, place in enumerate(places):
        near = [
            other
            for other, there in enumerate(places)
            if other != at
            and abs(there // columns - place // columns) <= 1
            and abs(there % columns - place % columns) <= 1
        ]
        mean = states[:, near or slice(None)].double().mean(1)
        spatial[at] = (states[:, at] - mean).abs().sum()
    return spatial / spatial.sum() + changes / changes.sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
@pytest.mark.parametrize("places", [list(range(12)), [0, 1, 5, 11], [7]])
def test_difference_adds_the_shares_of_space_and_of_time(places, dtype):
    states = torch.randint(256, (2, 1, len(places), 9)).to(dtype)
    changes = torch.randint(1, 9, (1, len(places)))
    tokens = SimpleNamespace(states=lambda: states, changes=lambda: changes, grid=(3, 4))
    tokens.places = torch.tensor([places])
    found = Difference(0, 0).rank(tokens)[0]
    assert found.is_floating_point() == dtype.is_floating_point
    if len(places) > 1:
        expected = by_formula(states[:, 0], changes[0], places, 4)
        torch.testing.assert_close(2 * found.double() / found.sum(), expected, atol=1e-3, rtol=0)


def test_the_selector_keeps_what_differs_and_knows_no_attention():
    x = torch.zeros(4, 1, 3, 4, 4)
    x[::2, :, :, 1, 2] = 1
    selector = UncertSelector(nn.Linear(3, 2), 1 / 16, score="difference", layout="TBCHW")
    assert selector(x)[1].tolist() == [[6]]
    selector.score = "attention"
    with pytest.raises(ValueError, match="use apply_uncert"):
        selector(x)


@pytest.mark.parametrize("lapis", [False, True])
def test_attention_ranks_by_what_a_key_gets_from_all_queries(lapis):
    model, x = qkformer()
    if lapis:
        need("lapis_snn.neurons.spikingjelly").replace_attention(model)
    attention, seen = model.stage3[1].attn, []
    with attention.qkv_lif.register_forward_hook(lambda *call: seen.append(call[2])):
        model(x)
    reset(model)
    q, k, _ = seen[0].chunk(3, 2) if seen[0].shape[2] == 96 else seen[0].mT.chunk(3, 2)
    if lapis:
        q, k = ((1 - y).cumprod(0).sum(0).unflatten(1, (2, 16)).mT for y in (q, k))
        tau = 2 * (16 / 32) ** 0.5
        expected = (-torch.cdist(q, k, p=1) / tau).softmax(3).sum((1, 2))
    else:
        expected = (q.mT @ k).sum((0, 2))
    kept = apply_uncert(model, 0.5, score="attention", blocks="stage3.1").kept(x)["stage3.1"]
    kept = kept.flatten(1)
    assert expected.std() > 0
    assert (expected.where(kept, 1e9).amin(1) >= expected.where(~kept, 0).amax(1) - 1e-4).all()


def test_a_block_without_q_and_k_has_no_attention_to_read():
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    apply_uncert(net, 0.5, score="attention", blocks=["0"], head=net[1], layout="TBNC")
    with pytest.raises(ValueError, match="choose another score"):
        net(torch.rand(2, 1, 6, 4))


def test_fitted_heads_let_uncert_score_the_early_stages():
    model, x = qkformer()
    with pytest.raises(ValueError, match="the head takes 32 channels"):
        apply_uncert(model, blocks="all")
    heads, seen = fit_heads(model, [x]), []
    assert [head.in_features for head in heads.values()] == [8, 16, 32, 32]
    with model.stage1[0].register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        model(x)
    kept = apply_uncert(model, 0.5, blocks="all", head=heads).kept(x)
    assert list(kept) == list(heads)
    scores, first = formula.scores(heads["stage1.0"](seen[0].flatten(3).mT)), kept["stage1.0"]
    first = first.flatten(1)
    assert (scores.where(first, 9).amin(1) >= scores.where(~first, 0).amax(1) - 1e-6).all()


def test_the_search_passes_over_what_a_host_does_not_allow():
    model, x = qkformer()
    choice = search(model, [x[:1]], 0.95, score=["uncert", "std"], mode="prune", blocks=[1, 2, 3])
    assert choice.operations <= 0.95 and find_handle(model) is None
    assert choice.blocks == ("stage3.0", "stage3.1")
    assert apply_uncert(model, **choice.options).keep == choice.keep
