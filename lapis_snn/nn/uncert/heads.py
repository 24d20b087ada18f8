"""Asking a model's classifier about single tokens, without disturbing it."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.hosts.neurons import declares_windows, has_state, takes_windows
from lapis_snn.hosts.running import isolated_eval, recording

Head = Callable[[Tensor], Any]


class TokenHead(nn.Linear):
    """A head that `fit_heads` made for one block's input. In a one-spike network it reads codes."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__(weight.shape[1], len(weight), device="meta")
        self.weight, self.bias = (
            nn.Parameter(x.float().contiguous(), requires_grad=False)
            for x in (weight, bias.view(len(weight)))
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return nn.functional.linear(tokens, self.weight.to(tokens), self.bias.to(tokens))


def check_head(head: object) -> Head:
    if not callable(head):
        raise ValueError(
            f"head must be the model's classifier, such as model.head; got {type(head).__name__}"
        )
    return head


def head_width(head: Head | None) -> int | None:
    """How many channels ``head`` takes, if that can be told without running it."""
    if not isinstance(head, nn.Sequential):
        return getattr(head, "in_features", None) or None
    for layer in head:
        if (width := head_width(layer)) or any(x.dim() > 1 for x in layer.parameters()):
            return width
    return None


def wrong_width(width: int, channels: int, owner: str = "the tokens") -> ValueError:
    return ValueError(
        f"the head takes {width} channels, but there are {channels} in {owner}; "
        f"pass a head of that width, such as a trained nn.Linear({channels}, classes)"
    )


def read_head(head: Head, tokens: Tensor) -> Tensor:
    """``[T, B, N, C] -> [T, B, N, outputs]``: each token goes through as if it were a sample.

    A module runs in evaluation mode and from rest. Its state and its monitors see nothing.
    """
    if (width := head_width(head)) not in (None, tokens.shape[3]):
        raise wrong_width(width, tokens.shape[3])
    try:
        if not isinstance(head, nn.Module) or (
            isinstance(head, nn.Linear) and not head._forward_hooks
        ):
            return _checked(head(tokens), tokens)
        with isolated_eval(head):
            return _run(head, tokens.flatten(1, 2)).unflatten(1, tokens.shape[1:3])
    except RuntimeError as error:
        if "shape" not in str(error) and "size" not in str(error):
            raise
        raise ValueError(
            f"the head cannot take tokens of {tokens.shape[3]} channels ({error}); "
            "pass a head of that width, and the layout that the tokens have"
        ) from error


def _run(head: nn.Module, window: Tensor) -> Tensor:
    if isinstance(head, nn.Sequential) and type(head).forward is nn.Sequential.forward:
        for layer in head:
            window = _run(layer, window)
        return window
    if _takes_windows(head, window[:, :2]):
        return _checked(head(window), window)
    return torch.stack([_checked(head(step), step) for step in window.unbind()])


def _checked(output: Any, tokens: Tensor) -> Tensor:
    # An snntorch neuron gives its spikes, and then its state.
    output = output[0] if isinstance(output, tuple) else output
    if not isinstance(output, Tensor) or output.shape[:-1] != tokens.shape[:-1]:
        got = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(
            f"the head turned {list(tokens.shape)} into {got}, but must give logits for each step "
            "and token; pass the classifier alone, without the pooling before it"
        )
    return output


def _takes_windows(head: nn.Module, sample: Tensor) -> bool:
    """Whether ``head`` is written for ``[T, B, C]``, and not for one step at a time."""
    stepping = [
        module
        for module in head.modules()
        if not declares_windows(module)
        if has_state(module) or isinstance(module, nn.BatchNorm1d | nn.Flatten)
    ]
    if not stepping:
        return True
    if stepping[0] is head:
        return has_state(head) and takes_windows(head, sample)
    # Only a trial tells whether the head's own code loops over the steps.
    stateful = {str(at): module for at, module in enumerate(stepping) if has_state(module)}
    with isolated_eval(head), recording(stateful) as calls:
        try:
            _checked(head(sample), sample)
        except (RuntimeError, TypeError, ValueError):
            return False
        counts = Counter(call.name for call in calls)
        return all(
            counts[call.name] >= len(sample) or takes_windows(call.module, call.input)
            for call in calls
        )
