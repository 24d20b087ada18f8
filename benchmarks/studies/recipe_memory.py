"""Count the memory that each recipe needs in float32, without running it at its size.

    python -m benchmarks.studies.recipe_memory

A model with one block runs forward on two and on three samples, and what autograd keeps is
counted by its storage. The rest is arithmetic. Passing values and the allocator's slack are
left out. Linear layers keep floats, as on a GPU; on x86 the wide ones keep less.
"""

import dataclasses
from unittest import mock

import torch
from torch import Tensor, nn

from benchmarks.harness import print_table
from lapis_snn.models import LapisViT, lapis_vit
from lapis_snn.nn import QuantizedLinear
from lapis_snn.training import RECIPES, Recipe
from lapis_snn.training.optimizers import Muon, make_optimizers
from lapis_snn.training.recomputing import blocks_of, recomputing

# Channels, side and classes; an event set has two channels for each frame.
DATA = {
    "digits": (1, 8, 10),
    "cifar100": (3, 32, 100),
    "cifar10-dvs": (32, 128, 10),
    "cifar10": (3, 32, 10),
    "folder": (3, 224, 10),
    "ncars": (2, (100, 120), 2),
    "recordings": (8, 128, 10),
    "nmnist": (8, 34, 10),
    "dvs-gesture": (32, 128, 11),
    "imagenet": (3, 224, 1000),
}


def kept(module: nn.Module, shape: tuple[int, ...]) -> tuple[int, int]:
    """The bytes that autograd keeps whatever the batch, and those for each sample."""
    totals = []
    for samples in (2, 3):
        storages: dict[int, Tensor] = {}

        def note(x: Tensor, storages: dict[int, Tensor] = storages) -> Tensor:
            storages[x.untyped_storage().data_ptr()] = x.detach()
            return x.detach()

        in_floats = mock.patch.object(QuantizedLinear, "_on_bytes", return_value=None)
        with in_floats, torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            module(torch.rand(samples, *shape))
        for parameter in module.parameters():
            storages.pop(parameter.untyped_storage().data_ptr(), None)
        totals.append(sum(x.untyped_storage().nbytes() for x in storages.values()))
    return 3 * totals[0] - 2 * totals[1], totals[1] - totals[0]


def count(
    recipe: Recipe, channels: int, side: int | tuple[int, int], classes: int
) -> tuple[int, int]:
    """The bytes of weights, gradients and the optimisers' state, and those of activations."""
    with torch.device("meta"):
        whole = lapis_vit(
            recipe.model, image_size=side, channels=channels, classes=classes, patch=recipe.patch
        )
    weights = sum(x.nbytes for x in whole.parameters())
    state = weights * (2 + bool(recipe.averaging))
    for optimizer in make_optimizers(whole, recipe):
        own = sum(x.nbytes for group in optimizer.param_groups for x in group["params"])
        state += own * (1 if isinstance(optimizer, Muon) else 2)

    model = LapisViT(dataclasses.replace(whole.architecture, blocks=1))
    batch, more_blocks = recipe.micro_batch_size or recipe.batch_size, len(whole.blocks) - 1
    inputs: dict[nn.Module, tuple[int, ...]] = {}
    for block in blocks_of(model):
        block.register_forward_pre_hook(lambda own, x: inputs.update({own: x[0].shape[1:]}))

    def in_bytes(module: nn.Module, shape: tuple[int, ...]) -> int:
        fixed, each = kept(module, shape)
        return fixed + each * batch

    if not recipe.activation_checkpointing:
        first = in_bytes(model, model.input.shape)
        return state, first + more_blocks * in_bytes(model.blocks[0], inputs[model.blocks[0]])
    with recomputing(model):
        first = in_bytes(model, model.input.shape)
        further = in_bytes(model.blocks[0], inputs[model.blocks[0]])
    largest = max(in_bytes(block, shape) for block, shape in list(inputs.items()))
    return state, first + more_blocks * further + largest


def main() -> None:
    plain = {"micro_batch_size": 128, "activation_checkpointing": False}
    recipes = RECIPES | {
        "imagenet-paper, 128 at once": dataclasses.replace(RECIPES["imagenet-paper"], **plain)
    }
    rows = []
    for name, recipe in recipes.items():
        if name.endswith("pretrained"):
            continue
        state, activations = count(
            recipe, *next(x for key, x in DATA.items() if name.startswith(key))
        )
        rows.append([name, *(f"{x / 1e9:.2f}" for x in (state, activations, state + activations))])
    print_table("GB in one process", ["recipe", "weights and state", "activations", "in all"], rows)


if __name__ == "__main__":
    main()
