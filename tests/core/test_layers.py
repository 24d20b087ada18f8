import math

import pytest
import torch

from lapis_snn import nn
from lapis_snn.models import lapis_vit
from lapis_snn.nn.synapses import round_weights
from tests.core.networks import samples, small_vit


def quantizer(step, **options):
    layer = nn.Quantizer(**options)
    layer.log_step.data.fill_(math.log(step))
    return layer


def test_halves_round_upwards_and_not_to_even():
    x = torch.tensor([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 99])
    layer = quantizer(1, window=6, zero_point=2)
    assert layer(x).tolist() == [-2, -1, 0, 1, 2, 3, 4]
    assert layer.codes(x).tolist() == [0, 1, 2, 3, 4, 5, 6]


def test_gradients_are_those_of_learned_step_quantisation():
    layer, x = quantizer(0.5, window=3), torch.tensor([-1, 0.2, 0.8, 9], requires_grad=True)
    layer(x).backward(torch.tensor([1.0, 2, 3, 4]))
    assert x.grad.tolist() == [0, 2, 3, 0]
    by_step = 2 * (0 - 0.4) + 3 * (2 - 1.6) + 4 * 3
    assert layer.log_step.grad.item() == pytest.approx(by_step * 0.5)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_half_precision_reaches_every_code_of_the_longest_window(dtype):
    codes = torch.arange(256.0)
    assert torch.equal(quantizer(1, window=255).codes(codes.to(dtype)).float(), codes)


def test_calibration_finds_the_known_best_step_for_a_normal_distribution():
    layer = nn.Quantizer(window=14)
    layer.calibrate(torch.randn(200_000), signed=True)
    # Max (1960), for 15 even levels.
    assert (layer.zero_point, layer.step.item()) == (7, pytest.approx(0.353, rel=0.05))


def test_event_counts_are_coded_exactly():
    counts = torch.poisson(torch.ones(30, 20))
    assert torch.equal(nn.InputQuantizer([20])(counts), counts)


@pytest.mark.parametrize("bits", range(2, 9))
def test_weights_take_as_many_levels_as_their_bits_allow(bits):
    weight = torch.rand(3, 9000) * torch.tensor([[2.0], [200], [0]]) - torch.tensor(
        [[1], [100], [0]]
    )
    rounded = round_weights(weight.requires_grad_(), bits)
    assert [len(row.unique()) for row in rounded.detach()] == [2**bits - 1, 2**bits - 1, 1]
    assert torch.equal(torch.autograd.grad(rounded.sum(), weight)[0], torch.ones_like(weight))


def test_attention_follows_its_formula():
    layer = nn.LapisAttention(8, 2, normalize="exact").double().eval()
    layer.log_tau.data = torch.tensor([2.0, 7.0]).double().log()
    x, context = torch.randn(1, 3, 8).double(), torch.randn(1, 5, 8).double()
    q = layer.timing_codes.codes(layer.query(layer.input_codes(x)))[0]
    k = layer.timing_codes.codes(layer.key(layer.input_codes(context)))[0]
    v = layer.value_codes(layer.value(layer.input_codes(context)))[0]
    heads = [
        (-torch.cdist(q[:, part], k[:, part], p=1) / tau).softmax(1) @ v[:, part]
        for part, tau in ((slice(0, 4), 2), (slice(4, 8), 7))
    ]
    expected = layer.output(layer.value_codes(torch.cat(heads, 1)[None]))
    torch.testing.assert_close(layer(x, context), expected)


def test_masked_keys_have_no_effect():
    layer, x = nn.LapisAttention(8, 2).eval(), 3 * torch.randn(2, 6, 8)
    mask = torch.arange(6) < 4
    torch.testing.assert_close(layer(x, mask=mask), layer(x, x[:, :4]))


def test_every_parameter_of_a_model_gets_a_gradient():
    model = small_vit().train()
    model(samples(model, 8)).square().sum().backward()
    assert [name for name, x in model.named_parameters() if not x.grad.any()] == []


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(0, 5, 8), (1, 1, 8)])
def test_attention_takes_an_empty_batch_and_a_single_token(shape, training):
    layer, x = nn.LapisAttention(8, 2).train(training), torch.randn(shape, requires_grad=True)
    layer(x).sum().backward()
    assert x.grad.shape == shape
    assert all(x.isfinite().all() for x in layer.state_dict().values())


def test_a_model_trains_under_autocast_and_runs_in_half_precision():
    model = small_vit(window=255, normalize="exact")
    x = samples(model, 16)
    expected = model(x)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(x)
    mixed.float().sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    for found in (mixed, model.half()(x.half())):
        assert (found - expected).std() < 0.1 * expected.std()


def test_a_nan_pixel_spoils_its_own_sample_only():
    model = small_vit()
    x = samples(model, 3)
    x[1, 0, 0, 0] = torch.nan
    assert model(x).isnan().all(1).tolist() == [False, True, False]


@pytest.mark.parametrize("size", ["tiny", "small", "base"])
@pytest.mark.parametrize("image_size", [1, 34, (17, 40)])
def test_a_model_fits_any_image(size, image_size):
    model = lapis_vit(size, image_size=image_size, channels=5, classes=3).eval()
    assert model(samples(model, 1)).shape == (1, 3)


def test_large_has_the_shape_of_vit_l_16():
    with torch.device("meta"):
        model = lapis_vit("large", image_size=224, channels=3, classes=1000)
    assert model.architecture.grid == (14, 14)
    # ViT-L/16 has 304.3 million; ours adds batch norms and lacks biases.
    assert sum(x.numel() for x in model.parameters()) == pytest.approx(304.3e6, rel=0.002)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": "huge"}, "tiny, small"),
        ({"image_size": 0}, "image_size"),
        ({"classes": 2.5}, "classes"),
        ({"window": 256}, "1..255"),
        ({"weight_bits": 1}, "2..8"),
        ({"normalize": "softmax"}, "pow2"),
    ],
)
def test_bad_settings_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        lapis_vit(**{"size": "tiny", "image_size": 8, "channels": 1, "classes": 2} | change)


def test_bad_inputs_are_refused():
    model = small_vit()
    with pytest.raises(ValueError, match=r"\[batch, 2, 6, 5\], got \[2, 6, 5\]"):
        model(torch.zeros(2, 6, 5))
    with pytest.raises(ValueError, match="divide image bytes by 255"):
        model(torch.zeros(1, 2, 6, 5, dtype=torch.uint8))
    with pytest.raises(ValueError, match="heads must divide dim"):
        nn.LapisAttention(10, 3)
    with pytest.raises(ValueError, match=r"context must be shaped \[batch, tokens, 8\]"):
        nn.LapisAttention(8, 2)(torch.zeros(1, 2, 8), torch.zeros(1, 2, 4))
