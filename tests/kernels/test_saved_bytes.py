"""Linear layers and attention on a quantiser's codes, against the same on plain floats."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lapis_snn.functional import lapis_attention
from lapis_snn.nn import QuantizedLinear, Quantizer
from tests.kernels.test_integer import on_x86

FEATURES = 131


def coded_layer(window=63, by_channel=True, bias=True):
    quantizer = Quantizer(
        window, zero_point=window // 3, channels=(FEATURES,) if by_channel else None
    )
    layer = QuantizedLinear(FEATURES, 150, bias=bias, weight_bits=6, scaled_input=by_channel)
    if by_channel:
        scales = (torch.rand(FEATURES) + 1) * 2 / window
        quantizer.set_grid(scales, torch.randint(-2, window, (FEATURES,)))
        layer.input_gains.copy_(quantizer.gains)
    return quantizer, layer, torch.randn(9, 200, FEATURES, requires_grad=True)


def in_floats(layer, x):
    return nn.functional.linear(x, layer.rounded_weight(), layer.bias)


def with_gradients(y, inputs, order=1):
    loss = y.sin().mean()
    if order == 2:
        loss = sum(g.square().sum() for g in torch.autograd.grad(loss, inputs, create_graph=True))
    return [y, *torch.autograd.grad(loss, inputs)]


def assert_alike(found, expected):
    for x, y in zip(found, expected, strict=True):
        torch.testing.assert_close(x, y, rtol=0, atol=2e-4 * y.abs().max().item())


def saved_bytes(run):
    sizes = {}

    def count(x):
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
        run()
    return sum(sizes.values())


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("settings", [(63, True, True), (15, False, False), (255, True, True)])
def test_a_linear_layer_has_the_values_and_gradients_of_floats(settings, order):
    quantizer, layer, x = coded_layer(*settings)
    inputs = [x, quantizer.log_step, *layer.parameters()]
    found = with_gradients(layer(quantizer(x)).relu_(), inputs, order)
    expected = in_floats(layer, quantizer(x))
    # Rounding may put a value on the other side of zero.
    assert_alike(found, with_gradients(expected * (found[0] > 0), inputs, order))


@on_x86
def test_a_linear_layer_saves_a_byte_for_each_input_and_weight():
    quantizer, layer, x = coded_layer()
    codes = quantizer(x)
    assert saved_bytes(lambda: layer(codes)) < 1.02 * (x.numel() + layer.weight.numel())


@pytest.mark.parametrize("stray", [0.01, 1e9, torch.nan])
def test_a_value_that_has_left_the_grid_counts_as_it_is(stray):
    quantizer, layer, x = coded_layer()
    codes = quantizer(x)
    codes.data[4, 7, 99] += stray
    torch.testing.assert_close(layer(codes), in_floats(layer, codes), equal_nan=True)


def test_gains_that_are_not_the_quantisers_count_as_they_are():
    quantizer, layer, x = coded_layer()
    layer.input_gains[5] *= 1.01
    assert_alike([layer(quantizer(x))], [in_floats(layer, quantizer(x))])


def test_a_weight_that_is_not_a_number_reaches_the_result():
    quantizer, layer, x = coded_layer()
    layer.weight.data[3, 5] = torch.nan
    assert layer(quantizer(x))[..., 3].isnan().all()


@on_x86
def test_autocast_shortens_only_the_products_of_the_gradients():
    quantizer, layer, x = coded_layer()
    inputs = [x, *layer.parameters()]
    expected = with_gradients(in_floats(layer, quantizer(x)), inputs)
    with torch.autocast("cpu"):
        y = layer(quantizer(x))
    found = with_gradients(y, inputs)
    assert_alike(found[:1], expected[:1])
    for short, whole in zip(found[1:3], expected[1:3], strict=True):
        # bfloat16 keeps 8 bits, and float32 24.
        assert 2**-14 < (short - whole).norm() / whole.norm() < 2**-7


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_begin_at_the_codes(reentrant):
    quantizer, layer, x = coded_layer()
    expected = with_gradients(in_floats(layer, quantizer(x)), [x, layer.weight])
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
        y = checkpoint(layer, quantizer(x), use_reentrant=reentrant)
    y.sin().mean().backward()
    assert_alike([y, x.grad, layer.weight.grad], expected)


def attend(quantizer, x, v, touch=lambda codes: codes):
    q, k = touch(quantizer.codes(x)).unflatten(2, (2, 3, 24)).permute(2, 0, 3, 1, 4)
    return lapis_attention(q, k, v, 90.0)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("touch", [lambda x: x, lambda x: x.mul_(0.3)], ids=["codes", "changed"])
def test_attention_has_the_gradients_of_floats(order, touch):
    quantizer = Quantizer(255, zero_point=100)
    x, v = torch.randn(4, 40, 144).requires_grad_(), torch.randn(4, 3, 40, 8).requires_grad_()
    results = (attend(quantizer, x, v, each) for each in (touch, lambda x: touch(x.clone())))
    assert_alike(*(with_gradients(y, [x, v, quantizer.log_step], order) for y in results))


def test_attention_and_its_quantiser_save_two_bytes_a_code():
    x, v = torch.randn(4, 40, 144, requires_grad=True), torch.randn(4, 3, 40, 8)
    assert saved_bytes(lambda: attend(Quantizer(), x, v)) < 2 * x.numel() + 2.5 * v.nbytes
