"""Small members of the families in benchmarks/studies/networks.py."""

import pytest
import torch

from tests.quantize.support import assert_converts
from tests.support import need

SMALL = {
    "test_efficientnet_gn": {"depth_multiplier": 0.1},
    "test_convnext": {"depths": (1, 1, 1, 1), "ls_init_value": 0.5},
    "swin_tiny_patch4_window7_224": {
        "img_size": 32,
        "window_size": 4,
        "embed_dim": 8,
        "depths": (2, 1),
        "num_heads": (2, 2),
    },
    "vit_tiny_patch16_224": {"img_size": 32, "patch_size": 8, "embed_dim": 12, "depth": 2},
}


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in SMALL), ("swin_tiny_patch4_window7_224", {"attention": "dot"})],
)
def test_a_model_of_timm_converts(name, options):
    model = need("timm").create_model(name, num_classes=10, **SMALL[name])
    assert_converts(model, torch.randn(16, 3, 32, 32), 0.1, **options)


def test_torchvisions_stochastic_depth_and_excitation_convert():
    efficientnet = need("torchvision.models.efficientnet")
    block = efficientnet.MBConv(
        efficientnet.MBConvConfig(2, 3, 1, 8, 8, 1), 0.2, torch.nn.BatchNorm2d
    )
    assert_converts(block, torch.randn(16, 8, 4, 4))
