import copy
import functools
import itertools
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lapis_snn import load, save
from lapis_snn.converters import freeze, quantize, to_snn
from lapis_snn.datasets import load_split
from lapis_snn.nn import LaplexLinear, QuantizedLinear
from tests.quantize.support import assert_converts, relative_error
from tests.support import need, run_example


class DigitNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 12, 3, padding=1), nn.BatchNorm2d(12), nn.ReLU())
        self.branch = nn.Sequential(nn.Conv2d(12, 12, 3, padding=1), nn.BatchNorm2d(12))
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(12 * 16, 10))

    def forward(self, x):
        x = F.max_pool2d(self.stem(x), 2)
        return self.head(F.relu(x + self.branch(x)).flatten(1))


@functools.cache
def digits(train):
    images, labels = next(iter(DataLoader(load_split("digits", train=train), 2000)))
    return (images - 0.3) / 0.4, labels


def fit(model, optimiser, epochs):
    images, labels = digits(train=True)
    model.train()
    # At a steady rate the last steps' noise would decide the score.
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)
    for _ in range(epochs):
        for chosen in torch.randperm(len(images)).split(64):
            optimiser.zero_grad()
            F.cross_entropy(model(images[chosen]), labels[chosen]).backward()
            optimiser.step()
        schedule.step()
    return model.eval()


def accuracy(model):
    images, labels = digits(train=False)
    return (model(images).argmax(1) == labels).float().mean().item()


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    model = DigitNet()
    return fit(model, torch.optim.Adam(model.parameters(), 5e-3), epochs=4)


@pytest.fixture(scope="module")
def images():
    return digits(train=True)[0][:256]


def test_a_trained_network_keeps_its_accuracy_on_normalised_digits(trained, images):
    assert accuracy(trained) > 0.95
    assert accuracy(to_snn(freeze(quantize(trained, [images])))) > accuracy(trained) - 0.01


def narrow_network():
    """It has no weight to spare, so ternary weights cost it tens of points, and not a few."""
    widths = itertools.pairwise((64, 24, 16, 16))
    hidden = (layer for sizes in widths for layer in (nn.Linear(*sizes), nn.ReLU()))
    model = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(16, 10))
    return fit(model, torch.optim.Adam(model.parameters(), 2e-2), epochs=8)


@pytest.mark.parametrize(("kind", "rate"), [(torch.optim.Adam, 1e-2), (torch.optim.SGD, 0.1)])
def test_fine_tuning_wins_back_most_of_what_few_bits_lose(images, kind, rate):
    trained = narrow_network()
    with torch.inference_mode():
        qnn = quantize(copy.deepcopy(trained).requires_grad_(False), [images])
    # Rounded afterwards, since quantize would itself make up for much of the loss.
    for layer in qnn.modules():
        if isinstance(layer, QuantizedLinear):
            layer.weight_bits = 2
    before = accuracy(freeze(qnn))
    after = accuracy(freeze(fit(qnn, kind(qnn.parameters(), rate), epochs=8)))
    lost = accuracy(trained) - before
    assert after - before > lost / 2 > 0.02


def test_the_model_is_left_untouched_even_by_fine_tuning(images):
    model = DigitNet().double()
    before = copy.deepcopy(model.state_dict())
    random_state = torch.get_rng_state()
    qnn = quantize(model, [images.double()])
    assert torch.equal(torch.get_rng_state(), random_state)
    fit(qnn, torch.optim.SGD(qnn.parameters(), 0.1), epochs=1)
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_every_form_of_batches_calibrates_alike(trained, images):
    expected = quantize(trained, [images]).state_dict()
    loader = DataLoader(TensorDataset(images, torch.zeros(len(images))), 50)
    for batches in (images, loader, iter(images.split(1))):
        torch.testing.assert_close(quantize(trained, batches).state_dict(), expected)
    with torch.autocast("cpu"):
        wrapped = nn.DataParallel(trained)
        torch.testing.assert_close(quantize(wrapped, [images]).state_dict(), expected)


def test_an_outlier_does_not_set_the_step():
    batch = torch.rand(100_000, 1)
    batch[0] = 10
    assert quantize(nn.Identity(), [batch])["input"].step.item() < 1.5 / 15


def test_event_counts_are_coded_without_loss():
    counts = torch.randint(0, 12, (64, 10)).float()
    assert torch.equal(freeze(quantize(nn.Flatten(), [counts]))(counts), counts)


def test_the_bias_makes_up_for_the_mean_error_of_rounded_weights():
    model, batch = nn.Linear(64, 4, bias=False), torch.rand(512, 64) + 3
    qnn = quantize(model, [batch], window=255, weight_bits=2)
    assert relative_error(qnn(batch).mean(0), model(batch).mean(0)) < 0.01


def test_a_laplex_layer_keeps_its_weight_bits_in_a_file(tmp_path):
    save(quantize(LaplexLinear(8, 4), [torch.rand(8, 8)], weight_bits=3), tmp_path / "qnn")
    assert freeze(load(tmp_path / "qnn"))["laplexlinear"].weight.abs().max() == 3


def test_saved_networks_open_in_a_process_without_the_class(trained, images, tmp_path):
    qnn = quantize(trained, [images])
    networks = {"qnn": qnn, "snn": to_snn(freeze(qnn))}
    for name, network in networks.items():
        save(network, tmp_path / name)
    torch.save(images[:8], tmp_path / "x")
    script = (
        "import sys, torch, lapis_snn; at = sys.argv[1] + '/'; x = torch.load(at + 'x');"
        "torch.save({n: lapis_snn.load(at + n)(x) for n in ('qnn', 'snn')}, at + 'y');"
        "assert not any(name.startswith('tests') for name in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    expected = {name: network(images[:8]) for name, network in networks.items()}
    torch.testing.assert_close(torch.load(tmp_path / "y"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["mobilenetv2_035", "regnetx_002"])
def test_a_timm_architecture_converts(name):
    model = need("timm").create_model(name, num_classes=10)
    batch = torch.randn(4, 3, 32, 32)
    assert_converts(model.eval(), batch, tolerance=0.1)


@pytest.mark.slow
def test_the_timm_example_converts_a_pretrained_resnet(data_root, tmp_path, capsys):
    need("timm")
    out = tmp_path / "snn.safetensors"
    run_example(
        "convert_timm.py", data_root / "imagenet", "--calibrate=4", "--check=1", "--out", out
    )
    printed = capsys.readouterr().out
    assert "the same for 100.0% of 1 samples" in printed
    assert ": 0 mismatches" in printed
    assert load(out).input_shape == (3, 224, 224)
