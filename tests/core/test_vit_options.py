"""The models that `lapis_vit` builds beside its sizes: other shapes, controls, stochastic depth."""

import pytest
import torch

from lapis_snn import apply_uncert, load, save
from lapis_snn.converters import freeze, to_snn, verify
from lapis_snn.models import lapis_vit
from lapis_snn.nn.converted_attention import split_heads


def build(**options):
    torch.manual_seed(0)
    return lapis_vit("tiny", image_size=8, channels=1, classes=10, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"depth": 3, "dim": 24, "heads": 3, "drop_path": 0.2},
        {"attention": "dot"},
        {"attention": "dot", "normalize": "exact"},
        {"attention": "none", "drop_path": 0.2},
    ],
)
def test_each_model_trains_converts_and_opens_again(options, tmp_path):
    model, x = build(**options), torch.rand(32, 1, 8, 8)
    for _ in range(20):
        logits = model(x)
    logits.square().sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())
    save(model.eval(), tmp_path / "qnn.safetensors")
    assert torch.equal(load(tmp_path / "qnn.safetensors").eval()(x), model(x))
    integer_net = freeze(model)
    assert verify(integer_net, to_snn(integer_net), [x[:4]])
    assert (integer_net(x) - model(x)).norm() < 0.05 * model(x).norm()


@pytest.mark.parametrize("normalize", ["exact", "pow2"])
def test_frozen_dot_products_mix_as_the_qnns_do(normalize):
    model, x = build(attention="dot", normalize=normalize, depth=1), torch.rand(32, 1, 8, 8)
    for _ in range(20):
        model(x)
    attention, mixed = model.eval().blocks[0].attention, []
    attention.output.register_forward_pre_hook(lambda _, inputs: mixed.append(inputs[0]))
    model(x)
    found = {node.name: value for node, value in freeze(model).trace(x)}
    expected = (mixed[0] / attention.value_codes.step).round()
    assert (found["blocks.0.attention.mixed"] != expected).float().mean() < 0.03


def test_the_shape_follows_the_arguments():
    model = build(depth=3, dim=24, heads=3)
    assert len(model.blocks) == 3 and model.blocks[0].attention.log_tau.shape == (3,)
    assert model.blocks[0].mlp.expand.linear.weight.shape == (48, 24)


@torch.no_grad()
def test_dot_starts_as_torchs_attention_on_the_rounded_values():
    attention = build(attention="dot", normalize="exact").blocks[0].attention.eval()
    x = 3 * torch.rand(2, 5, 64)
    q, k = (
        split_heads(attention.timing_codes(part(attention.input_codes(x))), 2)
        for part in (attention.query, attention.key)
    )
    torch.testing.assert_close(attention.weights(x, x), (q @ k.mT / 32**0.5).softmax(-1))


def test_controls_start_from_the_same_weights():
    whole, without = build().state_dict(), build(attention="none").state_dict()
    assert not any("attention" in name for name in without)
    assert all(torch.equal(whole[name], weights) for name, weights in without.items())


def test_drop_path_leaves_whole_samples_out_and_keeps_the_mean():
    first, last = build(drop_path=0.25).blocks
    kept = last.drop_path(torch.ones(4000, 2, 3))
    assert first.drop_path is None and torch.equal(kept.amin((1, 2)), kept.amax((1, 2)))
    assert (kept == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert kept.mean() == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize("options", [{"attention": "dot"}, {"drop_path": 0.1}])
def test_they_prune_and_freeze(options):
    model, x = build(**options).eval(), torch.rand(2, 1, 8, 8)
    handle = apply_uncert(model, keep=0.5)
    assert handle.kept(x)["blocks.1"].sum((1, 2)).tolist() == [8, 8]
    integer_net = freeze(model)
    assert verify(integer_net, to_snn(integer_net), [x])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"depth": 0}, "depth"),
        ({"dim": 30, "heads": 4}, "heads must divide dim"),
        ({"drop_path": 1}, "drop_path"),
        ({"attention": "softmax"}, "lapis, dot, none"),
    ],
)
def test_a_bad_option_is_named(options, reason):
    with pytest.raises(ValueError, match=reason):
        build(**options)
