"""A moving average of a model, as torch and timm keep one, has the model's input range."""

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from lapis_snn import nn
from tests.core.test_input_range import LEAST_ERROR, error_of, normal_batches
from tests.support import need


@pytest.mark.parametrize("kind", ["copied", "averaged", "ModelEmaV2", "ModelEmaV3"])
def test_a_moving_average_has_the_range_of_its_model(kind):
    model = torch.nn.Sequential(nn.InputQuantizer([50], window=14), nn.QuantizedLinear(50, 2))
    if kind.startswith("Model"):
        average = getattr(need("timm.utils"), kind)(model, decay=0.8)
        update = average.update
    else:
        rule = get_ema_multi_avg_fn(0.8)
        average = AveragedModel(model, multi_avg_fn=rule, use_buffers=kind == "averaged")
        update = average.update_parameters
    for x in normal_batches(40):
        model(x)
        update(model)
    assert error_of(average.module[0], x) < 1.1 * LEAST_ERROR
