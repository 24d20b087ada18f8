"""Optimisers, and the course of their learning rate."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from lapis_snn.training.recipes import Recipe

# A bias that starts near zero must still be able to move.
_SMALLEST_VECTOR = 0.02


class Muon(Optimizer):
    """Nesterov momentum, orthogonalised (Jordan et al., 2024), in steps as large as AdamW's.

    torch's own Muon needs torch 2.9, takes no convolutions, and iterates in bfloat16, which most
    processors emulate slowly.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.9})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if not self.state[weight]:
                    self.state[weight]["velocity"] = weight.new_zeros(weight.shape)
                velocity = self.state[weight]["velocity"].mul_(group["momentum"]).add_(weight.grad)
                ahead = weight.grad.add(velocity, alpha=group["momentum"]).flatten(1)
                size = 0.2 * math.sqrt(max(ahead.shape))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(orthogonalize(ahead).reshape(weight.shape), alpha=group["lr"] * size)


def orthogonalize(matrix: Tensor) -> Tensor:
    """Bring all singular values near 1 by five Newton-Schulz steps."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    x = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def make_optimizers(model: nn.Module, recipe: Recipe) -> list[Optimizer]:
    """Only weight matrices decay: a step, a tau or a norm's gain has no reason to near zero."""
    synapses = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    layers = [layer for layer in model.modules() if isinstance(layer, synapses)]
    # Under a pruning mask or a parametrisation, ``weight`` is computed from the parameter.
    learned = (x for y in layers for x in y.parameters() if x.shape == y.weight.shape)
    matrices = list(dict.fromkeys(learned))
    others = [x for x in model.parameters() if not any(x is matrix for matrix in matrices)]
    # The last matrix gives the logits, whose size an orthogonal update would dictate.
    hidden = matrices[:-1] if recipe.optimizer == "muon" else []
    groups: list[dict[str, Any]] = [
        {"params": matrices[len(hidden) :], "weight_decay": recipe.weight_decay},
        {"params": others, "weight_decay": 0.0},
    ]
    if recipe.optimizer == "scaled-adamw" or recipe.layer_decay != 1:
        groups = _by_rate(groups, _rate_factors(model, recipe))
    adamw = AdamW(groups, recipe.learning_rate, betas=(0.9, 0.99))
    return [adamw, Muon(hidden, recipe.learning_rate, recipe.weight_decay)] if hidden else [adamw]


def _rate_factors(model: nn.Module, recipe: Recipe) -> dict[Tensor, float]:
    """What each parameter's learning rate is multiplied by."""
    named = list(model.named_parameters())
    factors: dict[Tensor, float] = {}
    for place, (name, x) in enumerate(named, 1):
        factors[x] = recipe.layer_decay ** (1 - place / len(named))
        # A step in a logarithm is relative already.
        if recipe.optimizer == "scaled-adamw" and not name.rpartition(".")[2].startswith("log_"):
            size = x.detach().square().mean().sqrt().item()
            factors[x] *= max(size, _SMALLEST_VECTOR) if x.dim() < 2 or not size else size
    return factors


def _by_rate(groups: list[dict[str, Any]], factors: dict[Tensor, float]) -> list[dict[str, Any]]:
    """Factors are rounded to half octaves, since a GPU updates a whole group at once."""
    parts = defaultdict(list)
    for group in groups:
        for x in group["params"]:
            parts[group["weight_decay"], 2 ** (round(2 * math.log2(factors[x])) / 2)].append(x)
    return [
        {"params": members, "weight_decay": decay, "factor": factor}
        for (decay, factor), members in parts.items()
    ]


def update(optimizers: list[Optimizer], rate: float) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = rate * group.get("factor", 1)
        optimizer.step()


def learning_rate(recipe: Recipe, step: int, steps: int) -> float:
    """A linear rise to the recipe's rate, then half a cosine down to zero."""
    warmup = math.ceil(recipe.warmup * steps)
    if step < warmup:
        return recipe.learning_rate * (step + 1) / warmup
    return recipe.learning_rate * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
