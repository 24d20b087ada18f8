import copy
import pickle
from functools import partial
from unittest import mock

import pytest
import scipy.linalg
import torch
from torch import nn
from torch.autograd import forward_ad

from lapis_snn.datasets import load_split
from lapis_snn.nn import LaplexLinear
from lapis_snn.ops.laplex import cpu_layer_kernels
from tests.laplex.formula import dense_kernel, relative_error
from tests.support import need


@pytest.fixture(params=["matrix", "fused", "separate"])
def any_form(request, monkeypatch):
    monkeypatch.setattr(LaplexLinear, "_quickest_form", lambda *_: request.param)


def written_out(layer):
    return sum(
        layer.out_scales[h].diag()
        @ dense_kernel(layer.out_anchors[h], layer.in_anchors[h], layer.log_temperatures[h].exp())
        @ layer.in_scales[h].diag()
        for h in range(layer.kernels)
    )


def by_formula(layer, x):
    return nn.functional.linear(x, written_out(layer), layer.bias)


def outcome(function, layer, x):
    """The result, and all gradients."""
    y = function(layer, x.requires_grad_())
    direction = torch.arange(y.numel()).view(y.shape).sin().bfloat16().to(y.dtype)
    return y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], direction)


def assert_follows_formula(layer, x, tolerance=1e-11):
    found = outcome(LaplexLinear.__call__, layer, x)
    exact = outcome(by_formula, copy.deepcopy(layer).double(), x.detach().double())
    assert {part.dtype for part in found} == {x.dtype}
    for ours, theirs in zip(found, exact, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() <= tolerance * (1 + theirs.norm())


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(13,), (2, 3, 13), (0, 13), (75, 13)])
def test_the_layer_is_the_sum_of_its_scaled_kernels(any_form, bias, shape):
    layer = LaplexLinear(13, 10, bias, kernels=3, dtype=torch.float64)
    torch.testing.assert_close(layer.to_dense(), written_out(layer))
    assert_follows_formula(layer, torch.randn(shape, dtype=torch.float64))


@pytest.mark.parametrize("sizes", [(1, 1), (1, 9), (40, 33)])
@pytest.mark.parametrize("spacing", [1, 100])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 1e-5)])
def test_equal_anchors_do_not_pull_on_each_other(any_form, sizes, spacing, dtype, tolerance):
    layer = LaplexLinear(*sizes, dtype=dtype)
    for anchors in (layer.in_anchors, layer.out_anchors):
        anchors.data.div_(spacing).round_()  # This gives both 0 and -0.
    assert_follows_formula(layer, torch.randn(5, sizes[0], dtype=dtype), tolerance)


def test_clusters_far_apart_keep_every_digit(any_form):
    layer = LaplexLinear(20, 30, dtype=torch.float64)
    for anchors in (layer.in_anchors, layer.out_anchors):
        anchors.data += 1e12 * torch.randint(-1, 2, anchors.shape).double()
    assert_follows_formula(layer, torch.randn(3, 20).double())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("temperature", [1e-30, 1.0])
def test_the_largest_anchors_overflow_nothing(any_form, dtype, temperature):
    layer, top = (
        LaplexLinear.toeplitz(2, 3, temperature=temperature).to(dtype),
        torch.finfo(dtype).max,
    )
    layer.out_anchors.data[0] = torch.tensor([top, top, -top], dtype=dtype)
    layer.in_anchors.data[0] = torch.tensor([-top, top], dtype=dtype)
    y, *gradients = outcome(LaplexLinear.__call__, layer, torch.tensor([2, 3], dtype=dtype))
    assert y.tolist() == [3, 3, 2]
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_loses_little_more_than_its_last_rounding(any_form, dtype):
    layer, x = LaplexLinear(30, 20, dtype=dtype), torch.randn(9, 30, dtype=dtype)
    assert_follows_formula(layer, x, 2 * torch.finfo(dtype).eps)


def test_autocast_changes_nothing(any_form):
    layer, x = LaplexLinear(30, 20), torch.randn(9, 30).bfloat16()
    with torch.autocast("cpu"):
        y = layer(x)
    torch.testing.assert_close(y, layer(x.float()), rtol=0, atol=0)


def test_second_derivatives_match_the_formula(any_form):
    def penalty(function, layer, x):
        loss = function(layer, x).sin().sum()
        gradients = torch.autograd.grad(loss, [x, *layer.parameters()], create_graph=True)
        return sum(gradient.square().sum() for gradient in gradients)

    layer, x = LaplexLinear(7, 5, kernels=2).double(), torch.randn(3, 7).double()
    layer.in_anchors.data[:, 0] = layer.out_anchors.data[:, 0]
    found, exact = (
        outcome(partial(penalty, f), layer, x) for f in (LaplexLinear.__call__, by_formula)
    )
    torch.testing.assert_close(found, exact)


@pytest.mark.parametrize("features", [9, 300])
def test_torch_func_sees_through_the_layer(features):
    layer, x = LaplexLinear(features, features, kernels=1), torch.randn(4, features)
    per_sample = torch.vmap(torch.func.grad(lambda x: layer(x).sum()))(x)
    torch.testing.assert_close(per_sample, layer.to_dense().sum(0).expand_as(x))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_vectorised_jacobian_is_the_matrix(any_form):
    layer = LaplexLinear(9, 5)
    found = torch.autograd.functional.jacobian(layer, torch.randn(9), vectorize=True)
    torch.testing.assert_close(found, written_out(layer))


@pytest.mark.filterwarnings("ignore")  # Those of torch.jit.
def test_a_small_layer_has_forward_derivatives_and_can_be_traced():
    layer, (x, tangent) = LaplexLinear(9, 5), torch.randn(2, 4, 9)
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent))).tangent
    torch.testing.assert_close(found, tangent @ written_out(layer).T)
    torch.testing.assert_close(torch.jit.trace(layer, x)(tangent), by_formula(layer, tangent))


def test_threads_share_the_batch_and_a_nan_stays_in_its_sample(three_threads, monkeypatch):
    monkeypatch.setattr(cpu_layer_kernels, "WORTH_A_THREAD", 1)
    layer, x = LaplexLinear(50, 40).double(), torch.randn(50, 131).double().T
    assert layer._quickest_form(x) == "fused"
    assert_follows_formula(layer, x)
    x.data[70, 3] = torch.nan
    assert layer(x).isnan().any(1).nonzero().tolist() == [[70]]


def test_a_long_wide_filter_keeps_float32s_precision():
    layer, x = LaplexLinear.toeplitz(50_000, 8, temperature=1e4), torch.ones(8, 50_000)
    assert layer._quickest_form(x) == "fused"
    assert relative_error(layer(x), x.double() @ layer.double().to_dense().T) < 1e-6


@pytest.mark.parametrize(
    ("sizes", "rows", "training", "form"),
    [
        ((256, 256), 128, True, "fused"),
        ((256, 256), 1, False, "matrix"),
        ((16, 16), 100_000, True, "matrix"),
        ((2**15, 2**15), 1, True, "separate"),
        ((2**15, 2**15), 32, True, "fused"),
        ((2**20, 10), 32, True, "separate"),
    ],
)
def test_the_form_follows_the_size_and_the_batch(sizes, rows, training, form):
    layer = LaplexLinear(*sizes, kernels=1).train(training).requires_grad_(training)
    assert layer._quickest_form(torch.zeros(()).expand(rows, sizes[0])) == form


@pytest.mark.parametrize("sizes", [(1, 1), (256, 256), (1024, 10), (10, 1024)])
def test_a_new_layer_has_full_rank(sizes):
    assert torch.linalg.matrix_rank(LaplexLinear(*sizes).to_dense().double()) == min(sizes)


@pytest.mark.parametrize("sizes", [(300, 300), (1024, 10), (40, 1024), (500, 1)])
@pytest.mark.parametrize("kernels", [1, 16])
def test_a_new_layer_is_as_loud_as_nn_linear(sizes, kernels):
    ratio = (
        LaplexLinear(*sizes, kernels=kernels).to_dense().norm() / nn.Linear(*sizes).weight.norm()
    )
    assert 0.8 < ratio < 1.25


def digits(train):
    split = load_split("digits", train=train)
    return torch.stack([split[i][0] for i in range(len(split))]).flatten(1), split.labels


def accuracy_after_training(network, optimiser, steps):
    images, labels = digits(train=True)
    for batch in torch.randint(len(labels), (steps, 64)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
        optimiser.step()
    images, labels = digits(train=False)
    return (network(images).argmax(1) == labels).float().mean()


@pytest.mark.parametrize(
    "optimiser",
    [partial(torch.optim.AdamW, lr=0.01), partial(torch.optim.SGD, lr=0.05, momentum=0.9)],
)
def test_ordinary_optimisers_train_it_from_its_default_start(optimiser):
    network = nn.Sequential(LaplexLinear(64, 48), nn.ReLU(), LaplexLinear(48, 10))
    assert accuracy_after_training(network, optimiser(network.parameters()), 200) > 0.9


def spikingjelly_network():
    host = need("spikingjelly.activation_based")
    neuron = need("spikingjelly.activation_based.neuron")
    need("spikingjelly.activation_based.functional")
    first, second = (neuron.IFNode(step_mode="m") for _ in range(2))
    layers = nn.Sequential(first, LaplexLinear(64, 40), second)

    def run(images):
        host.functional.reset_net(layers)
        return layers(images.expand(6, -1, -1)).sum(0)

    return layers, run


def snntorch_network():
    host, utils = need("snntorch"), need("snntorch.utils")
    first, second = (host.Leaky(beta=0.9, init_hidden=True) for _ in range(2))
    layers = nn.Sequential(first, LaplexLinear(64, 40), second)

    def run(images):
        utils.reset(layers)
        return sum(layers(images) for _ in range(6))

    return layers, run


@pytest.mark.parametrize("build", [spikingjelly_network, snntorch_network])
def test_it_learns_between_a_hosts_neurons(build):
    layers, run = build()

    def votes(images):  # Four neurons a class: a single one can fall silent for good.
        return run(images).unflatten(1, (10, 4)).mean(2)

    assert accuracy_after_training(votes, torch.optim.Adam(layers.parameters(), 0.03), 140) > 0.8


@pytest.mark.parametrize("build", [spikingjelly_network, snntorch_network])
def test_a_hosts_neurons_fire_as_they_do_behind_its_dense_twin(any_form, build):
    layers, run = build()
    images, twin = 2 * digits(train=False)[0][:40].double(), nn.Linear(64, 40)
    layers.double()[1].out_scales.data.mul_(3)
    twin.double().load_state_dict({"weight": written_out(layers[1]), "bias": layers[1].bias})
    twin.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
    counts = run(images)
    layers[1] = twin
    assert counts.sum() > 100
    assert torch.equal(counts, run(images))


def test_copies_and_saved_states_give_the_same_output(any_form):
    layer, fresh, x = LaplexLinear(9, 5), LaplexLinear(9, 5), torch.randn(9)
    assert not torch.equal(fresh(x), layer(x))
    fresh.load_state_dict(layer.state_dict())
    for other in (fresh, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(x), layer(x))


def test_boolean_spikes_are_taken_as_zeros_and_ones(any_form):
    layer, spikes = LaplexLinear(9, 5), torch.rand(4, 9) < 0.5
    assert torch.equal(layer(spikes), layer(spikes.float()))


@pytest.mark.parametrize("size", [1, 50, 100_000])
def test_a_permutation_is_exact(size):
    indices, x = torch.randperm(size), torch.randn(2, size)
    assert torch.equal(LaplexLinear.permutation(indices)(x), x[:, indices])


def test_a_soft_permutation_learns_another_order():
    layer, x = LaplexLinear.permutation([0, 1, 2, 3], temperature=0.5), torch.eye(4)
    optimiser = torch.optim.Adam([layer.out_anchors], 0.05)
    for _ in range(60):
        optimiser.zero_grad()
        (layer(x) - x[:, [1, 0, 3, 2]]).square().sum().backward()
        optimiser.step()
    assert layer.to_dense().argmax(1).tolist() == [1, 0, 3, 2]


def test_a_count_sketch_sends_each_input_to_one_bucket_with_a_sign():
    def sketch():
        return LaplexLinear.count_sketch(4000, 20, generator=torch.Generator().manual_seed(3))

    weight, x = sketch().to_dense(), torch.randint(10, (4000,)).float()
    assert weight.unique().tolist() == [-1, 0, 1]
    assert (weight.abs().sum(0) == 1).all()
    assert (weight.abs().sum(1) - 200).abs().max() < 60
    assert weight.sum().abs() < 250
    assert torch.equal(sketch()(x), weight @ x)


def test_a_toeplitz_layer_matches_scipy():
    column, x = torch.exp(-torch.arange(400) / 7), torch.randn(300)
    expected = scipy.linalg.matmul_toeplitz((column.numpy(), column[:300].numpy()), x.numpy())
    found = LaplexLinear.toeplitz(300, 400, temperature=7)(x)
    torch.testing.assert_close(found, torch.from_numpy(expected).float())


def test_broken_anchors_are_named(any_form):
    layer = LaplexLinear(9, 5)
    layer.in_anchors.data[2, 4] = torch.nan
    with pytest.raises(ValueError, match="anchors must be finite"):
        layer(torch.ones(9))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LaplexLinear(0, 3), "in_features must be a whole number"),
        (lambda: LaplexLinear(3, 2.5), "out_features must be a whole number"),
        (lambda: LaplexLinear(3, 2, kernels=0), "kernels must be a whole number"),
        (lambda: LaplexLinear(3, 2)(torch.ones(5, 1)), r"\[\.\.\., 3\], got \[5, 1\]"),
        (lambda: LaplexLinear(2**14, 2**14).to_dense(), "above the limit of 67,108,864"),
        (lambda: LaplexLinear.permutation([0, 0, 1]), r"each of 0\.\.2 once"),
        (lambda: LaplexLinear.permutation([[0, 1]]), "indices must be a vector"),
        (lambda: LaplexLinear.toeplitz(3, 3, temperature=0), "temperature must be positive"),
        (lambda: LaplexLinear.toeplitz(2**24 + 2, 1), "cannot tell anchors"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_in_evaluation_a_small_matrix_is_built_once_and_anew_after_any_change():
    layer, x = LaplexLinear(12, 5, bias=False).eval(), torch.randn(3, 12)
    builds = mock.patch.object(layer, "to_dense", wraps=layer.to_dense)
    with torch.inference_mode(), builds as built:
        assert torch.equal(layer(x), layer(x))
    assert built.call_count == 1
    for parameter in layer.parameters():
        parameter.data.view(-1)[-1] += 0.5
        with torch.no_grad():
            assert torch.equal(layer(x), x @ layer.to_dense().T)
    with torch.no_grad():
        assert layer.double()(x).dtype == torch.float64


def test_a_kept_matrix_stands_in_the_way_of_no_gradient():
    layer, x = LaplexLinear(12, 5).eval(), torch.randn(3, 12, requires_grad=True)
    with torch.inference_mode():
        layer(x)
    layer(x).sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())
    (gradient,) = torch.autograd.grad(layer.requires_grad_(False)(x).sum(), x)
    torch.testing.assert_close(gradient[0], layer.to_dense().sum(0))
