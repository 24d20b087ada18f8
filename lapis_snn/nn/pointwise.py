"""Activations other than the ReLU, by name, so that a saved QNN can hold them."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lapis_snn.nn.tokenwise import ByValue

# Each rises, or falls and then rises, which is what a ladder of thresholds can follow.
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "abs": torch.abs,
    "celu": F.celu,
    "elu": F.elu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "hardtanh": F.hardtanh,
    "leaky_relu": F.leaky_relu,
    "mish": F.mish,
    "selu": F.selu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "softplus": F.softplus,
    "softsign": F.softsign,
    "square": torch.square,
    "swish": lambda x, slope: x * torch.sigmoid(slope * x),
    "tanh": torch.tanh,
}


class Pointwise(ByValue, nn.Module):
    """One of `FUNCTIONS`, with its further arguments. A `Quantizer` must follow it."""

    def __init__(self, function: str, arguments: Sequence[float] = ()) -> None:
        super().__init__()
        if function not in FUNCTIONS:
            raise ValueError(f"function must be one of {', '.join(FUNCTIONS)}; got {function!r}")
        self.function, self.arguments = function, tuple(arguments)

    def forward(self, x: Tensor) -> Tensor:
        return FUNCTIONS[self.function](x, *self.arguments)

    def turn(self) -> float | None:
        """Where it is least, if it falls at first. That may be at any scale, as a swish's is."""
        sizes = torch.logspace(-8, 8, 2**15, dtype=torch.float64, device="cpu")
        places = torch.cat([-sizes.flip(0), sizes.new_zeros(1), sizes])
        values = self(places)
        return places[values.argmin()].item() if values[0] > values.min() + 1e-9 else None

    def limits(self) -> tuple[float, float]:
        """The least and the largest value that it can give."""
        far = torch.tensor([-1e30, 1e30], dtype=torch.float64, device="cpu")
        low, high = self(torch.cat([far, far.new_tensor([self.turn() or 0.0])])).aminmax()
        return low.item() if low > -1e20 else -math.inf, high.item() if high < 1e20 else math.inf

    def extra_repr(self) -> str:
        return ", ".join(map(str, (self.function, *self.arguments)))
