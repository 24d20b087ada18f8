"""Small networks with uneven weights and statistics, as training leaves them."""

import copy

import torch
from torch import nn

from lapis_snn.models.vit import Architecture, LapisViT
from lapis_snn.nn import LapisAttention, Quantizer


def small_vit(**changes):
    plan = {
        "image_size": (6, 5),
        "channels": 2,
        "classes": 4,
        "dim": 12,
        "blocks": 2,
        "heads": 2,
        "hidden": 20,
        "stage_depth": 1,
        "halvings": 1,
        "window": 15,
        "weight_bits": 8,
        "normalize": "pow2",
        "head": "linear",
    }
    return as_if_trained(LapisViT(Architecture(**plan | changes)))


def samples(model, count):
    return torch.randn(count, *model.input.shape)


@torch.no_grad()
def as_if_trained(model):
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.weight.mul_(torch.randn_like(module.weight) * 0.6 + 1)
            module.bias.normal_(0, 0.3)
            module.momentum = 1.0
        elif isinstance(module, Quantizer):
            module.log_step.add_(torch.randn(()) * 0.2)
        elif isinstance(module, LapisAttention):
            module.log_tau.add_(torch.randn_like(module.log_tau))
    model.train()(samples(model, 32))
    for module in model.modules():
        if hasattr(module, "momentum"):
            module.momentum = 0.1
    return model.eval()


class ClassTokenTransformer(nn.Module):
    """A float transformer for samples ``[tokens, 6]``."""

    def __init__(self):
        super().__init__()
        self.embed, self.token = nn.Linear(6, 16), nn.Parameter(torch.randn(1, 1, 16) / 4)
        block = nn.TransformerEncoderLayer(
            16, 2, 48, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.blocks, self.head = nn.Sequential(block, copy.deepcopy(block)), nn.Linear(16, 5)

    def forward(self, x):
        x = torch.cat([self.token.expand(len(x), -1, -1), self.embed(x)], 1)
        return self.head(self.blocks(x)[:, 0])
