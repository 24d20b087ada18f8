import copy

import pytest
import torch
from torch import nn

from lapis_snn import apply_uncert
from lapis_snn.converters import freeze, quantize, to_snn
from lapis_snn.models import lapis_vit
from tests.core.networks import ClassTokenTransformer
from tests.hosts.hosts import for_spikingjelly, functional, snntorch_utils
from tests.quantize.support import TwoWays


@pytest.fixture(scope="module")
def transformer():
    torch.manual_seed(0)
    qnn = lapis_vit("tiny", image_size=4, channels=1, classes=10, window=3)
    for _ in range(20):
        qnn(torch.rand(8, 1, 4, 4))
    return to_snn(freeze(qnn)), torch.rand(3, 1, 4, 4)


@pytest.fixture(scope="module")
def convnet():
    """Signed input, so that padding spikes; groups, and both kinds of pooling."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 6, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 8, 2, padding=2, dilation=2, groups=2),
        nn.ReLU(),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(72, 5),
    )
    x = torch.randn(16, 2, 8, 8)
    return to_snn(freeze(quantize(model, [x], 9, input_window=9))), x[:3]


@pytest.fixture(scope="module")
def pruned(transformer):
    snn = copy.deepcopy(transformer[0])
    apply_uncert(snn, keep=0.5)
    return snn, transformer[1]


@pytest.fixture(scope="module")
def encoder():
    """Norms, a ladder and converted attention, with a window of their own for the input."""
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
    x = torch.randn(32, 4, 8)
    return to_snn(freeze(quantize(model, [x], 12, input_window=20, attention="dot"))), x[:3]


@pytest.fixture(scope="module")
def sparse():
    """Dead zones, which spare a class token, and Lapis attention with copies of q and k."""
    torch.manual_seed(0)
    x = torch.randn(32, 4, 6)
    return to_snn(
        freeze(quantize(ClassTokenTransformer(), [x], 7, input_window=7, sparsity=0.5))
    ), x[:3]


def drive(net, x):
    return torch.stack([net(x) for _ in range(net.steps)])


def reset(host, net):
    (functional.reset_net if host.name == "spikingjelly" else snntorch_utils.reset)(net)


@pytest.mark.parametrize("network", ["transformer", "convnet", "pruned", "encoder", "sparse"])
def test_the_hosts_neurons_send_the_spikes_of_our_snn(host, network, request):
    snn, x = request.getfixturevalue(network)
    net = copy.deepcopy(host.ours.ConvertedNetwork(snn))
    drive(net, x.flip(0))
    reset(host, net)
    sent = {}
    for name, child in net.layer_names.items():
        if snn[name].kind == "spikes":
            sent[name] = steps = []
            net.get_submodule(child).register_forward_hook(lambda *io, to=steps: to.append(io[2]))

    outputs, expected = drive(net, x), snn.record(x)
    assert not outputs[:-1].any()
    assert torch.equal(outputs[-1], snn(x))
    assert len(sent) >= 3
    for name, steps in sent.items():
        assert expected[name].any()
        spikes = torch.stack(steps).float()
        if snn[name].signed:
            assert torch.equal(spikes[:, 1], (expected[name] < 0).float())
            spikes = spikes[:, 0] - spikes[:, 1]
        assert torch.equal(spikes, expected[name])


def test_multi_step_mode_gives_the_same_logits_also_under_autocast(transformer):
    snn, x = transformer
    net = for_spikingjelly.ConvertedNetwork(snn)
    functional.set_step_mode(net, "m")
    with torch.autocast("cpu"):
        assert torch.equal(net(x.expand(net.steps, *x.shape)).sum(0), snn(x))
    with pytest.raises(ValueError, match=r"x.expand\(net.steps"):
        net(x.expand(4, *x.shape))


def test_several_inputs_and_results_pass_through_a_host(host):
    batch = TwoWays.batch(32)
    snn = to_snn(
        freeze(quantize(TwoWays(), [batch], 31, input_window=31, layer_windows={"extra": 50}))
    )
    net = host.ours.ConvertedNetwork(snn)
    *_, last = (net(**batch) for _ in range(net.steps))
    torch.testing.assert_close(last, snn(batch), rtol=0, atol=0)
    if host.name == "spikingjelly":
        net = host.ours.ConvertedNetwork(snn, step_mode="m")
        steps = net({key: x.expand(net.steps, *x.shape) for key, x in batch.items()})
        assert torch.equal(steps["logits"].sum(0), last["logits"])


def test_a_forgotten_reset_is_an_error(host, convnet):
    snn, x = convnet
    net = host.ours.ConvertedNetwork(snn)
    net(x)
    with pytest.raises(ValueError, match="reset it"):
        net(x + 1)
    reset(host, net)
    drive(net, x)
    with pytest.raises(ValueError, match="reset it"):
        net(x)


def test_what_could_not_be_exact_is_refused(host, convnet):
    snn, x = convnet
    with pytest.raises(ValueError, match="to_snn"):
        host.ours.ConvertedNetwork(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="NaN"):
        host.ours.ConvertedNetwork(snn)(x * torch.nan)
    with pytest.raises(ValueError, match=r"net.double\(\)"):
        drive(host.ours.ConvertedNetwork(snn).half(), x)
