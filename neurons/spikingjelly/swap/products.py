"""Running an attention layer's own ``forward``, with something else for its product of q, k and v.

Such a layer multiplies twice. The first product is not computed: a placeholder stands for it.
When the second brings the third factor, all three go to the replacement.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from lapis_snn.hosts.neurons import is_neuron

_MULTIPLYING = {"mul", "rmul", "imul", "multiply"}
_SCALING = _MULTIPLYING | {"div", "truediv", "itruediv", "true_divide"}
_UNCHANGING = {"contiguous", "clone", "detach", "to", "type", "type_as", "float", "dropout"}
_MOVING = {"reshape", "view", "flatten", "unflatten", "transpose", "permute", "movedim", "get"}
# The Spike-driven Transformer sums k * v over the tokens, and on events it pools them first.
_GATHERING = {"sum", "max_pool3d"}


class UnmatchedError(ValueError):
    """The layer does something that Lapis has no place for."""


class Products(TorchFunctionMode):
    """While this is active, ``replacement(a, b, c)`` stands for a layer's product.

    That is ``a @ b @ c`` in either order, or if ``spike_driven``, ``a * neuron(sum(b * c))``.
    Constant factors on the product are left out, since Lapis has its own gain.

    Attributes:
        pending: The placeholder, once the first product has been asked for.
        results: The replacement's result and its rearrangements, once the second has.
        gates: Whether the layer multiplied two tensors element by element.
    """

    def __init__(self, replacement: Callable[..., Tensor], spike_driven: bool) -> None:
        super().__init__()
        self.replacement, self.spike_driven = replacement, spike_driven
        self.pending: Tensor | None = None
        self.results: list[Tensor] = []
        self.gates = False
        self._factors: tuple[Tensor, ...] = ()
        self._depth = 0

    @contextmanager
    def watching(self, layer: nn.Module) -> Iterator[None]:
        """What happens inside the layer's neurons and weights is their own business."""
        with ExitStack() as stack:
            for part in list(layer.modules())[1:]:
                if is_neuron(part) or part._parameters:
                    stack.enter_context(part.register_forward_pre_hook(self._enter_part))
                    stack.enter_context(part.register_forward_hook(self._leave_part))
            stack.enter_context(self)
            yield

    def _enter_part(self, part: nn.Module, args: tuple[Any, ...]) -> None:
        if any(x is self.pending for x in args if x is not None):
            raise UnmatchedError(f"a {type(part).__name__} lies between its two products")
        self._depth += 1

    def _leave_part(self, *_: Any) -> None:
        self._depth -= 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._depth:
            return func(*args, **kwargs)
        name = func.__name__.strip("_")
        values = tree_leaves((args, kwargs))
        tensors = [x for x in values if isinstance(x, Tensor)]
        if factors := self._factors_of(name, values, tensors):
            return self._multiply(*factors)
        scaled = _scaled(name, values)
        if any(x is self.pending for x in tensors):
            gathers = self.spike_driven and name in _GATHERING
            unchanged = name in _UNCHANGING and tensors[0] is self.pending
            if scaled is self.pending or gathers or unchanged:
                return self.pending
            if name not in ("get", "size", "dim", "is_floating_point") or isinstance(
                func(*args, **kwargs), Tensor
            ):
                raise UnmatchedError(f"{name} lies between its two products")
        if self.is_result(scaled):
            return scaled
        output = func(*args, **kwargs)
        if name in _MOVING | _UNCHANGING and tensors and self.is_result(tensors[0]):
            self.results += [output] if isinstance(output, Tensor) else []
        return output

    def is_result(self, x: object) -> bool:
        return any(x is result for result in self.results)

    def _factors_of(self, name: str, values: list[Any], tensors: list[Tensor]) -> list[Tensor]:
        """The two factors, if this call is one of the layer's products."""
        if len(tensors) != 2 or any(x.dim() < 3 or isinstance(x, nn.Parameter) for x in tensors):
            return []
        if name in _MULTIPLYING:
            self.gates = True
            is_first = self.pending is None and tensors[0].shape == tensors[1].shape
            is_second = any(x is self.pending for x in tensors)
            return tensors if self.spike_driven and (is_first or is_second) else []
        if name == "einsum" and not self.spike_driven:
            return _as_matrices(values[0], *tensors)
        return tensors if name in ("matmul", "bmm") and not self.spike_driven else []

    def _multiply(self, left: Tensor, right: Tensor) -> Tensor:
        if self.pending is None:
            self._factors = left, right
            shape = left.shape if self.spike_driven else (*left.shape[:-1], right.shape[-1])
            # NaN, so that whoever keeps it as a map of attention is not misled.
            self.pending = left.new_full((), torch.nan).expand(shape)
            return self.pending
        if self.results or (left is self.pending) == (right is self.pending):
            raise UnmatchedError("its products are not one chain of q, k and v")
        if left is self.pending and not self.spike_driven:
            self.results = [self.replacement(*self._factors, right)]
        else:
            other = right if left is self.pending else left
            self.results = [self.replacement(other, *self._factors)]
        return self.results[0]


def _scaled(name: str, values: list[Any]) -> Tensor | None:
    """The tensor, if this call only multiplies or divides one by a single number."""
    if name not in _SCALING or len(values) != 2:
        return None
    for x, factor in (values, values[::-1]) if name in _MULTIPLYING else (values,):
        if isinstance(factor, Real) or (isinstance(factor, Tensor) and factor.numel() == 1):
            return x
    return None


def _as_matrices(equation: str, left: Tensor, right: Tensor) -> list[Tensor]:
    """The factors of an ``einsum``, arranged for ``@``."""
    inputs, _, out = equation.replace(" ", "").partition("->")
    first, second = inputs.split(",")
    if len(out) < 2 or not first[:-2] == second[:-2] == out[:-2]:
        raise UnmatchedError(f"its einsum {equation!r} is no product of the last two axes")
    if out[-2] not in first:
        first, second, left, right = second, first, right, left
    return [left if first[-2] == out[-2] else left.mT, right if second[-1] == out[-1] else right.mT]
