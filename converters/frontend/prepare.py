"""A private copy of the user's model, with the user's rules applied."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.common.copies import copy_of

Rules = Mapping[type[nn.Module], Callable[[Any], nn.Module]]

_QUANTIZED = "as in a model that another tool has quantised; pass the float model from before that"
EXPORTED = "torch.export has inlined this model's layers; pass the model from before torch.export"


def private_copy(model: nn.Module) -> nn.Module:
    """The model in float32 and in evaluation mode, sharing nothing with the original."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise ValueError("TorchScript cannot be traced; pass the model from before torch.jit")
    if any(hasattr(module, "range_constraints") for module in model.modules()):
        raise ValueError(EXPORTED)
    for name, module in model.named_modules():
        if hasattr(module, "_packed_params"):
            raise ValueError(f"{name or 'the model'} holds packed weights, {_QUANTIZED}")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if type(tensor.data) is not Tensor or tensor.is_quantized:
            kind = f"{type(tensor.data).__name__} of {tensor.dtype}"
            raise ValueError(f"{name} is a {kind}, {_QUANTIZED}")
    return copy_of(model).float().eval()


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside ``DataParallel``, ``DistributedDataParallel`` or ``torch.compile``."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model.get_submodule("_orig_mod")) if "_orig_mod" in model._modules else model


def uses_brevitas(model: nn.Module) -> bool:
    return any(type(module).__module__.startswith("brevitas.") for module in model.modules())


def check_rules(rules: Rules) -> None:
    for kind, rule in rules.items():
        is_class = isinstance(kind, type) and issubclass(kind, nn.Module)
        if not is_class or not callable(rule) or isinstance(rule, nn.Module):
            raise ValueError(
                "rules must map a module's class to a function that returns its replacement, "
                f"as in {{nn.PReLU: lambda prelu: nn.ReLU()}}; got {kind!r}: {rule!r}"
            )


def apply_rules(module: nn.Module, rules: Rules) -> nn.Module:
    """Replace modules from the inside out, each by the rule for its nearest class."""
    # Not named_children, which would give a module that is used twice only once.
    for name, child in module._modules.items():
        if child is not None:
            module._modules[name] = apply_rules(unwrapped(child), rules)
    kind = next((kind for kind in type(module).__mro__ if kind in rules), None)
    if kind is None:
        return module
    replacement = rules[kind](module)
    if not isinstance(replacement, nn.Module):
        raise ValueError(
            f"the rule for {kind.__name__} must return a module, got {type(replacement).__name__}"
        )
    return private_copy(replacement)
