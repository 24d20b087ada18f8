"""The input's range follows the training data, and every copy of the model has it."""

import pytest
import torch

from lapis_snn import load, nn, save
from lapis_snn.converters import freeze
from tests.core.networks import small_vit

# Max (1960): 15 even levels for a normal distribution have this step, and this error.
BEST_STEP, LEAST_ERROR = 0.353, 0.0129**0.5


def normal_batches(count, scale=1.0):
    return scale * torch.randn(count, 64, 50)


def error_of(layer, x):
    return ((layer.eval()(x) - x).std() / x.std()).item()


def test_the_first_training_batch_sets_the_range_and_the_state_dict_remembers():
    layer, fresh, x = nn.InputQuantizer([50]), nn.InputQuantizer([50]), 10 * torch.randn(40, 50)
    assert (layer(x) - x).std() < 1.5
    fresh.load_state_dict(layer.state_dict())
    assert torch.equal(fresh(2 * x), layer(2 * x))


@pytest.mark.parametrize("scale", [255, 1e-3])
def test_a_shape_check_is_forgotten(scale):
    layer = nn.InputQuantizer([50], window=14)
    layer(torch.rand(2, 50))
    for x in normal_batches(20, scale):
        layer(x)
    assert (layer.zero_point, layer.step.item()) == (7, pytest.approx(BEST_STEP * scale, rel=0.05))


def test_a_large_batch_is_sampled_in_every_channel():
    layer, x = nn.InputQuantizer([4]), torch.rand(2**16, 4) * torch.tensor([1, 1, 1, 100])
    assert (layer(x) - x).abs().max() < 100 / 15


def test_evaluation_calibration_and_useless_batches_leave_the_range():
    layer, (x,) = nn.InputQuantizer([50]), normal_batches(1)
    expected = layer(x)
    for useless in (x[:0], 0 * x, x / 0, x.log()):
        layer(useless)
    layer.eval()(9 * x)
    assert torch.equal(layer(x), expected)
    layer.calibrate(x, signed=True)
    expected = layer(x)
    layer.train()(9 * x)
    assert torch.equal(layer(x), expected)


def test_a_fresh_layer_compiles_as_one_graph():
    layer = nn.InputQuantizer([50], window=14)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for x in normal_batches(3):
        compiled(x)
    assert error_of(layer, x) < 1.1 * LEAST_ERROR


def test_the_range_is_saved_and_frozen(tmp_path):
    model, x = small_vit(image_size=(8, 8), channels=1), 5 * torch.randn(16, 1, 8, 8)
    for _ in range(10):
        model.train()(x)
    save(model, tmp_path / "model")
    assert error_of(load(tmp_path / "model").input, x) < 1.2 * LEAST_ERROR
    assert freeze(model).nodes[0].zero_point in (7, 8)
