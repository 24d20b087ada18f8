"""Networks that Brevitas trained on digits, against the codes that Brevitas computes."""

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from lapis_snn import load, save
from lapis_snn.converters import from_brevitas, quantize, to_snn, verify
from tests.quantize.support import Apply
from tests.support import need

qnn, quant = need("brevitas.nn"), need("brevitas.quant")
IMAGES = torch.tensor(load_digits().images, dtype=torch.float32)[:, None] / 16
LABELS = torch.tensor(load_digits().target)
TENSOR = {"return_quant_tensor": True}


def trained(model, steps=24):
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for rows in torch.randint(1200, (steps, 48)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(IMAGES[rows]), LABELS[rows]).backward()
        optimizer.step()
    return model.eval()


def cnn(weight_bits, bits, powers_of_two):
    scales = "FixedPoint" if powers_of_two else "Float"
    signed, unsigned, weight = (
        getattr(quant, f"{kind}PerTensor{scales}") for kind in ("Int8Act", "Uint8Act", "Int8Weight")
    )
    weights = {
        "weight_quant": weight,
        "weight_bit_width": weight_bits,
        "bias_quant": quant.Int32Bias,
    }
    return nn.Sequential(
        qnn.QuantIdentity(signed, bit_width=bits, **TENSOR),
        qnn.QuantConv2d(1, 8, 3, padding=1, weight_narrow_range=False, **weights),
        qnn.QuantReLU(unsigned, bit_width=bits, **TENSOR),
        nn.MaxPool2d(2),
        qnn.QuantConv2d(8, 8, 3, **weights),
        qnn.QuantReLU(unsigned, bit_width=bits, **TENSOR),
        nn.Flatten(),
        qnn.QuantLinear(32, 10, **weights),
    )


@torch.no_grad()
def differing_codes(model, integer_net, x):
    """The share of the spikes that do not stand at T - z of Brevitas's code z."""
    given, hooks = {}, []
    for path, layer in model.named_modules():
        if hasattr(layer, "act_quant"):
            note = lambda _, __, codes, path=path: given.update({path: codes})  # noqa: E731
            hooks.append(layer.act_quant.register_forward_hook(note))
    model(x)
    for hook in hooks:
        hook.remove()
    wrong = total = 0
    for node, times in to_snn(integer_net).trace(x):
        if (codes := given.pop(node.name, None)) is not None:
            whole = (codes.value / codes.scale).round().view(times.shape)
            wrong += (node.window - times != whole + torch.tensor(node.grid[1])).sum().item()
            total += times.numel()
    assert not given
    return wrong / total


@pytest.mark.parametrize("powers_of_two", [True, False])
@pytest.mark.parametrize(("weight_bits", "bits"), [(8, 8), (4, 4), (2, 3)])
def test_a_trained_network_keeps_its_integers(weight_bits, bits, powers_of_two):
    model, x = trained(cnn(weight_bits, bits, powers_of_two)), IMAGES[1200:]
    integer_net = from_brevitas(model, x[:1])
    for at in (1, 4, 7):
        assert torch.equal(integer_net[str(at)].weight, model[at].quant_weight().int().char())
        assert integer_net[str(at)].weight_bits == weight_bits
    assert integer_net["2"].window == 2**bits - 1
    assert verify(integer_net, to_snn(integer_net), [x[:8]])
    assert differing_codes(model, integer_net, x) <= (0 if powers_of_two else 0.001)
    assert not powers_of_two or torch.equal(integer_net(x), model(x))


def residual():
    def forward(m, x):
        x = m.first(m.norm(m.stem(m.input(x))))
        y = m.second(m.pool(m.up(m.down(x))))
        x = m.mean(m.last(m.add(x, m.grouped(y))))
        return m.head(x.flatten(1))

    norm = nn.BatchNorm2d(4)
    norm.weight.data = torch.tensor([1.0, -1.0, 0.5, 2.0])
    return Apply(
        forward,
        input=qnn.QuantIdentity(quant.ShiftedUint8ActPerTensorFloat, bit_width=5),
        stem=qnn.QuantConv2d(1, 4, 3, padding=1, weight_scaling_per_output_channel=True),
        norm=norm,
        first=qnn.QuantHardSwish(bit_width=6),
        down=qnn.QuantConv2d(4, 4, 1, weight_bit_width=3, output_quant=quant.Int8ActPerTensorFloat),
        up=qnn.QuantConvTranspose2d(4, 4, 4, 2, 1),
        pool=nn.MaxPool2d(2),
        second=qnn.QuantTanh(bit_width=4),
        grouped=qnn.QuantConv2d(4, 4, 3, padding=1, groups=2),
        add=qnn.QuantEltwiseAdd(),
        last=qnn.QuantReLU(bit_width=4, float_to_int_impl_type="FLOOR", **TENSOR),
        mean=qnn.TruncAvgPool2d(2, bit_width=4),
        head=qnn.QuantLinear(64, 10),
    )


def binary():
    weights = {"weight_quant": quant.SignedBinaryWeightPerTensorConst}
    return nn.Sequential(
        Apply(lambda x: 2 * x.view(len(x), -1) - 1),
        qnn.QuantIdentity(quant.SignedBinaryActPerTensorConst),
        qnn.QuantLinear(64, 16, bias=False, **weights),
        nn.BatchNorm1d(16),
        qnn.QuantIdentity(quant.SignedBinaryActPerTensorConst),
        qnn.QuantLinear(16, 10, **weights),
    )


@pytest.mark.parametrize("make", [residual, binary])
def test_other_layers_and_roundings_are_kept_and_saved(make, tmp_path):
    model, x = trained(make(), 3), IMAGES[1200:1300]
    save(from_brevitas(model, x), tmp_path / "net")
    integer_net = load(tmp_path / "net")
    for path, layer in model.named_modules():
        if isinstance(layer, qnn.QuantTanh | qnn.QuantReLU):
            assert integer_net[path].fires
    same = integer_net(x).isclose(model(x), 1e-4, 1e-5).all(1)
    assert same.float().mean() >= 0.95
    assert verify(integer_net, to_snn(integer_net), [x[:2]])


def test_a_weight_may_be_minus_128():
    layer = qnn.QuantLinear(
        2,
        1,
        bias=False,
        input_quant=quant.Uint8ActPerTensorFixedPoint,
        weight_quant=quant.Int8WeightPerTensorFixedPoint,
        weight_narrow_range=False,
    )
    layer.weight.data, x = torch.tensor([[-1.0, 0.5]]), torch.rand(16, 2)
    layer(x)
    integer_net = from_brevitas(nn.Sequential(layer), x)
    assert integer_net["0"].weight.tolist() == [[-128, 64]]
    assert torch.equal(to_snn(integer_net)(x), layer.eval()(x))


def test_what_cannot_be_kept_is_listed_by_path():
    model = nn.Sequential(
        qnn.QuantIdentity(bit_width=12),
        qnn.QuantLinear(4, 4, weight_quant=None),
        qnn.QuantLinear(4, 4, weight_bit_width=10),
        qnn.QuantLinear(4, 4),
    )
    with pytest.raises(ValueError, match="cannot keep Sequential exactly") as caught:
        from_brevitas(model, torch.randn(4, 4))
    assert str(caught.value).splitlines()[1:] == [
        "  0 (QuantIdentity): it has 12 bits, and a window holds 8",
        "  1 (QuantLinear): its weights are not quantised",
        "  2 (QuantLinear): its weights must lie in -128..127",
    ]


@pytest.mark.parametrize(
    ("layers", "reason"),
    [
        (lambda: [qnn.QuantLinear(4, 4)], "begin the model with a QuantIdentity"),
        (lambda: [qnn.QuantIdentity(), nn.Linear(4, 4)], r"1 \(Linear\): it computes in floating"),
        (lambda: [qnn.QuantIdentity(), *(qnn.QuantLinear(4, 4) for _ in "ab")], "cannot freeze 2"),
        (lambda: [nn.Linear(4, 4)], "has no layer of Brevitas"),
    ],
)
def test_floating_point_is_refused(layers, reason):
    with pytest.raises(ValueError, match=reason):
        from_brevitas(nn.Sequential(*layers()), torch.randn(4, 4))


def test_quantize_points_to_from_brevitas():
    with pytest.raises(ValueError, match=r"from_brevitas\(model, example\)"):
        quantize(binary(), [IMAGES[:4]])


def signs(scale):
    sign, weight = quant.SignedBinaryActPerTensorConst, quant.SignedBinaryWeightPerTensorConst
    weights = {"bias": False, "weight_quant": weight, "weight_scaling_const": scale}
    return nn.Sequential(
        qnn.QuantIdentity(sign),
        qnn.QuantLinear(784, 64, **weights),
        qnn.QuantIdentity(sign),
        qnn.QuantLinear(64, 10, **weights),
    ).eval()


@pytest.mark.filterwarnings("error:cannot keep")
@pytest.mark.parametrize("samples", [1, 64])
def test_ties_that_floats_decide_are_named_and_exact_ones_are_kept(samples):
    x = torch.randn(samples, 784)
    # Of 784 random signs, 2.8% sum to 0.
    with pytest.raises((ValueError, UserWarning), match=r"ties.*\([123]\.\d% in 2\)"):
        from_brevitas(signs(0.1), x)
    model = signs(0.125)
    assert torch.equal(from_brevitas(model, x)(x), model(x))


@pytest.mark.parametrize("at", [0, 1, 2])
def test_a_scale_that_training_made_negative_is_kept(at):
    learned = {"scaling_impl_type": "parameter", "scaling_init": 2.0, "scaling_min_val": None}
    learned |= {"restrict_scaling_type": "signed_fp"}
    model = nn.Sequential(
        qnn.QuantIdentity(bit_width=4, **learned),
        qnn.QuantLinear(8, 8, **{f"weight_{key}": x for key, x in learned.items()}),
        qnn.QuantIdentity(bit_width=4, **learned),
    ).eval()
    (scale,) = (x for name, x in model[at].named_parameters() if "scaling" in name)
    scale.data.neg_()
    assert (model[at].weight_quant if at == 1 else model[at].act_quant).scale() < 0
    x = torch.randn(64, 8)
    torch.testing.assert_close(from_brevitas(model, x)(x), model(x))
