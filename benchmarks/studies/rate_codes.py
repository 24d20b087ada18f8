"""spikingjelly's ann2snn as a peer of the study `speed`, run until it is as accurate as we are.

Each function gives the steps, seconds and logits at which the `error` is within ``goal``, or at
``most_steps``. It calibrates on the very images that it runs.
"""

import copy
import time
from typing import Any

import torch
from torch import Tensor, nn


def error(logits: Tensor, expected: Tensor) -> float:
    """Relative to the spread of the float model's logits."""
    logits, expected = (x - x.mean(1, keepdim=True) for x in (logits, expected))
    return ((logits - expected).norm() / expected.norm()).item()


def rate_coded(
    model: nn.Module, images: Tensor, most_steps: int, goal: float
) -> tuple[int, float, Tensor]:
    """A CNN, by the most accurate recipe in the study `ann2snn`."""
    from spikingjelly.activation_based import ann2snn

    recipe = ann2snn.RateCodingRecipe(
        [images], mode="99.9%", channel_wise=True, half_threshold=True
    )
    snn, expected = ann2snn.Converter(recipe).convert(copy.deepcopy(model)), model(images)
    total, steps, start = torch.zeros_like(expected), 0, time.perf_counter()
    while steps < most_steps and error(total / max(steps, 1), expected) > goal:
        total, steps = total + snn(images), steps + 1
    return steps, time.perf_counter() - start, total / steps


def rate_coded_vit(
    model: nn.Module, images: Tensor, most_steps: int, goal: float
) -> tuple[int, float, Tensor]:
    """Hugging Face's ViT-B/16, with the settings of spikingjelly's own example for that model."""
    from spikingjelly.activation_based import ann2snn, functional

    twin, expected = _in_torchvision(model), model(images)
    if error(twin(images), expected) > 1e-3:
        raise SystemExit("torchvision's ViT-B/16 does not compute this model")
    # The thresholds depend on the steps, so each count needs a conversion of its own.
    for steps in range(min(2, most_steps), most_steps + 1):
        recipe = ann2snn.STATransformerRecipe(
            [images], steps, mode="spiking_encoder", threshold_scale=0.5
        )
        snn = ann2snn.Converter(recipe).convert(copy.deepcopy(twin)).eval()
        functional.set_step_mode(snn, "m")
        sequence = torch.cat([images[None], images.new_zeros(steps - 1, *images.shape)])
        start = time.perf_counter()
        logits = snn(sequence).sum(0)
        seconds = time.perf_counter() - start
        if error(logits, expected) <= goal:
            break
    return steps, seconds, logits


def _in_torchvision(model: Any) -> nn.Module:
    """The recipe converts no attention but torch's own module."""
    from torchvision.models import vit_b_16

    twin, vit = vit_b_16().eval(), model.vit
    twin.class_token = vit.embeddings.cls_token
    twin.conv_proj = vit.embeddings.patch_embeddings.projection
    twin.encoder.pos_embedding = vit.embeddings.position_embeddings
    twin.encoder.ln, twin.heads.head = vit.layernorm, model.classifier
    for block, layer in zip(twin.encoder.layers, vit.layers, strict=True):
        block.ln_1, block.ln_2 = layer.layernorm_before, layer.layernorm_after
        block.mlp[0], block.mlp[3] = layer.mlp.fc1, layer.mlp.fc2
        attention, found = block.self_attention, layer.attention
        projections = found.q_proj, found.k_proj, found.v_proj
        attention.in_proj_weight.data = torch.cat([x.weight for x in projections])
        attention.in_proj_bias.data = torch.cat([x.bias for x in projections])
        attention.out_proj = found.o_proj
    return twin
