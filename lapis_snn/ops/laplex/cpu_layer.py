"""All scans of a `LaplexLinear` as one torch operator, so that a small layer pays for one call.

Each takes ``x [rows, k]``, the anchors ``a [kernels, n]`` and ``b [kernels, k]``, the scales of
the outputs and of the inputs, which are shaped like those, and ``temperatures [kernels]``.
"""

import importlib
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lapis_snn.ops import threads  # noqa: F401 (it must be loaded before a fork to notice one)
from lapis_snn.ops.backends import is_plain_call
from lapis_snn.ops.laplex import scan
from lapis_snn.ops.laplex.checks import check_values


def product(x: Tensor, *terms: Tensor) -> Tensor:
    """The sum of the scaled kernels' products. All tensors have one type, float32 or float64."""
    if torch.compiler.is_compiling():
        # It refuses a Function that gets the same tensor twice, as that of a tied layer would.
        terms = tuple(term.view_as(term) for term in terms)
    return _Product.apply(x, *terms)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, a: Tensor, b: Tensor, on_a: Tensor, on_b: Tensor, temperatures: Tensor
    ) -> Tensor:
        # Only a compiler needs the operator, whose dispatch costs a small layer much of its time.
        multiply = _multiply if is_plain_call(x) else torch.ops.lapis_snn.laplex_layer
        y, order, links = multiply(x, a, b, on_a, on_b, temperatures)
        ctx.save_for_backward(x, a, b, on_a, on_b, temperatures, order, links)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            # The gradient is to be differentiated in turn, which the plain scan allows.
            return torch.func.vjp(_by_plain_scans, *saved[:-2])[1](grad)
        return tuple(torch.ops.lapis_snn.laplex_layer_gradients(grad, *saved))


def _by_plain_scans(x: Tensor, *terms: Tensor) -> Tensor:
    products = [
        on_a * scan.product(x * on_b, a, b, temperature.double())
        for a, b, on_a, on_b, temperature in zip(*terms, strict=True)
    ]
    return torch.stack(products).sum(0)


def _array(x: Tensor) -> np.ndarray:
    return np.ascontiguousarray(x.numpy(force=True))


def _multiply(x: Tensor, *terms: Tensor) -> tuple[Tensor, ...]:
    line = _kernels().lay_out(*map(_array, terms))
    if line is None:
        for a, b, _, _, temperature in zip(*terms, strict=True):
            check_values(a, b, temperature)
    order, links = line
    y = _kernels().product(_array(x), order, links)
    return tuple(map(torch.from_numpy, (y, order.view(np.int32), links)))


def _gradients(grad: Tensor, x: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
    temperatures, order, links = map(_array, saved[-3:])
    line = order.view(np.uint32), links
    found = _kernels().gradients(_array(grad), _array(x), temperatures, *line)
    return tuple(map(torch.from_numpy, found))


@cache
def _kernels() -> ModuleType:
    return importlib.import_module(f"{__package__}.cpu_layer_kernels")


def _product_shapes(x: Tensor, a: Tensor, b: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
    kernels, anchors = a.shape[0], a.shape[1] + b.shape[1]
    order = x.new_empty(kernels, anchors, dtype=torch.int32)
    links = x.new_empty(kernels, anchors + 1, 3, dtype=torch.float64)
    return x.new_empty(x.shape[0], a.shape[1]), order, links


def _gradient_shapes(grad: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in saved[:-2])


_OPERANDS = "Tensor x, Tensor a, Tensor b, Tensor on_a, Tensor on_b, Tensor t"
_library = torch.library.Library("lapis_snn", "FRAGMENT")
_library.define(f"laplex_layer({_OPERANDS}) -> (Tensor, Tensor, Tensor)")
_library.impl("laplex_layer", _multiply, "CPU")
_library.impl("laplex_layer", _product_shapes, "Meta")
_library.define(
    f"laplex_layer_gradients(Tensor grad, {_OPERANDS}, Tensor order, Tensor links)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
_library.impl("laplex_layer_gradients", _gradients, "CPU")
_library.impl("laplex_layer_gradients", _gradient_shapes, "Meta")
