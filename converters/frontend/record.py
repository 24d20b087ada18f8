"""A torch.fx tracer that runs an example beside its proxies.

Plain symbolic tracing stops at the first ``if x.dim() == 4`` or unknown operation. With an
example, shapes are ordinary numbers, and tracing goes on past a fault to find the others.
"""

import contextlib
import operator
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.utils._pytree import tree_flatten, tree_unflatten

from lapis_snn.common.batches import Inputs
from lapis_snn.converters.frontend.staircases import as_staircase
from lapis_snn.hosts.neurons import has_state, is_neuron, reset_neurons
from lapis_snn.nn import LapisAttention
from lapis_snn.nn.signature import outline

DATA_DEPENDENT = "its control flow, or a number in it, depends on the data"

# torch.fx patches nn.Module for the whole process, and two tracers would restore each other's.
_TRACING = threading.RLock()
_RUNS_IN_TIME = (
    "a neuron converts only if it runs for one step, from rest; one that runs several steps is "
    "directly trained, and energy.estimate counts it as it is"
)

# What may be asked of a tensor without looking at its values.
_QUERIES = {"size", "dim", "ndimension", "numel", "is_floating_point", "is_contiguous"}
# For each of these operations, the argument that only lends its shape, type or device.
_LENDERS = {
    **dict.fromkeys(("expand_as", "view_as", "reshape_as", "type_as", "to"), 1),
    **dict.fromkeys(("new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"), 0),
    **dict.fromkeys(("zeros_like", "ones_like", "full_like", "empty_like"), 0),
}


@dataclass(frozen=True)
class Place:
    """A module of the model, and its path there."""

    path: str
    module: nn.Module

    @property
    def is_builtin(self) -> bool:
        """Whether it is one of torch's own layers, as opposed to a container or a user's class."""
        package = type_before_parametrizations(self.module).__module__
        return package.startswith("torch.nn.modules.") and not package.endswith("container")

    def __str__(self) -> str:
        return f"{self.path or 'the model'} ({type_before_parametrizations(self.module).__name__})"


@dataclass
class Recording:
    """What a model did to an example.

    Attributes:
        nodes: In running order, one for each tensor: the parts of a tuple have one each. A node's
            ``meta`` holds its ``"place"``, its ``"shape"`` with the batch, its ``"dtype"``, and
            which ``"part"`` it is of what the function ``"run"`` gave. With ``"knows_sizes"``, a
            module around it has asked for a shape, on which its arguments may thus depend.
        inputs: The node of each keyword.
        returns: The result, outlined with nodes for tensors.
        faults: What no graph can hold, and where.
        called: The modules that ran.
    """

    nodes: list[fx.Node]
    inputs: dict[str, fx.Node]
    returns: Any
    faults: list[tuple[Place, str]]
    called: set[nn.Module]


def record(model: nn.Module, example: Inputs, leaves: Collection[type[nn.Module]]) -> Recording:
    """Trace down to functions, and to modules of exactly the types ``leaves``."""
    recorder = _Recorder(model, leaves)
    named = {"": example} if isinstance(example, Tensor) else example
    inputs: dict[str, fx.Node] = {}
    returns: list[Any] = []

    def run() -> None:
        traced: Any = {keyword: recorder.placeholder(keyword, x) for keyword, x in named.items()}
        inputs.update({keyword: x.node for keyword, x in traced.items()})
        result = model(traced[""]) if "" in traced else model(**traced)
        returns.append(outline(result, lambda x: x.node if isinstance(x, _Traced) else False))

    # Tensors made for inference do not count their changes, by which in-place work is seen.
    with _TRACING, torch.inference_mode(False), torch.no_grad(), _nothing_wrapped():
        *nodes, _ = recorder.trace(run).nodes
    return Recording(nodes, inputs, returns[0], recorder.faults, recorder.called)


class _Traced(fx.Proxy):
    """A proxy that knows its value for the example."""

    example: Tensor
    tracer: "_Recorder"

    def __getattr__(self, name: str) -> Any:
        if name == "value":
            # Code that was written for Brevitas takes the tensor out of a QuantTensor.
            return self
        found = getattr(self.example, name)
        if name in ("shape", "size"):
            self.tracer.asked_for_sizes.add(self.tracer.places[-1].module)
        if isinstance(found, Tensor):
            return self.tracer.create_proxy("call_function", getattr, (self, name), {})
        return super().__getattr__(name) if callable(found) and name not in _QUERIES else found

    def __len__(self) -> int:
        return len(self.example)

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))  # type: ignore[index]


def _add_special_method(name: str, function: Callable[..., Any]) -> None:
    def method(self: _Traced, *others: Any) -> Any:
        return self.tracer.create_proxy("call_function", function, (self, *others), {})

    setattr(_Traced, f"__{name}__", method)


for _name in ("iadd", "isub", "imul", "itruediv", "setitem", "index"):
    _add_special_method(_name, getattr(operator, _name))
for _type in (bool, int, float):
    _add_special_method(_type.__name__, _type)


class _Recorder(fx.Tracer):
    def __init__(self, model: nn.Module, leaves: Collection[type[nn.Module]]) -> None:
        # Left to itself, fx patches math, and numba, if first imported meanwhile, keeps the patch.
        super().__init__(autowrap_modules=())  # type: ignore[arg-type]
        self.leaves = leaves
        self.paths = {module: path for path, module in model.named_modules()}
        self.places = [Place("", model)]
        self.faults: list[tuple[Place, str]] = []
        self.called: set[nn.Module] = set()
        self.asked_for_sizes: set[nn.Module] = set()

    def placeholder(self, keyword: str, example: Tensor) -> _Traced:
        node = self.create_node("placeholder", "input", (), {})
        node.meta["keyword"] = keyword
        return self._wrap(node, example.clone())

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Any]) -> Any:
        # Weights stay tensors, so whatever is computed from them alone arrives as a constant.
        return attr_val

    def create_arg(self, a: Any) -> Any:
        return map_aggregate(a, lambda x: x.node if isinstance(x, _Traced) else x)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        is_new = m not in self.called
        self.called.add(m)
        if not _traced_in((args, kwargs)):
            return forward(*args, **kwargs)
        place = Place(self.paths.get(m, self.places[-1].path), m)
        self.places.append(place)
        try:
            if type(m) in self.leaves:
                # Only attention's shape matters here, which is not worth compiling its kernel.
                run = _like_input if isinstance(m, LapisAttention) else forward
                return self._record("call_module", place.path, run, args, kwargs)
            remembers = has_state(m) and is_neuron(m)
            is_alone = len(args) == 1 and not kwargs and isinstance(args[0], _Traced)
            may_round = is_alone and (is_new or not remembers)
            if may_round and (staircase := as_staircase(m, forward, args[0].example)):
                return self._record("call_function", staircase, staircase, args, kwargs)
            if remembers:
                self.faults.append((place, _RUNS_IN_TIME))
                reset_neurons(m)
                return self._record("call_module", place.path, forward, args, kwargs)
            try:
                return forward(*args, **kwargs)
            except Exception as error:
                # If it fails on plain tensors too, the fault is not tracing's, and is raised.
                result = self._record("call_module", place.path, forward, args, kwargs)
                self.faults.append((place, f"torch.fx cannot trace it ({error})"))
                return result
        finally:
            self.places.pop()

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any
    ) -> Any:
        if target is torch.stack:
            return _stacked(*args, **kwargs)
        run = getattr(Tensor, target) if kind == "call_method" else target
        if (lender := _LENDERS.get(getattr(target, "__name__", target))) is not None:
            args = (*args[:lender], *_values(args[lender : lender + 1]), *args[lender + 1 :])
        if not _traced_in((args, kwargs)):
            return run(*args, **kwargs)
        return self._record(kind, target, run, args, kwargs)

    def _record(
        self, kind: str, target: Any, run: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        inputs = _traced_in((args, kwargs))
        versions = [x.example._version for x in inputs]
        values, named = _values(args), _values(kwargs)
        if args and isinstance(args[0], Tensor) and str(target).endswith("_"):
            # It writes into a constant, which the node must keep as it was.
            args = (args[0].clone(), *args[1:])
        result = run(*values, **named)
        changed = [x for x, old in zip(inputs, versions, strict=True) if x.example._version != old]
        parts, packing = tree_flatten(result)
        if not any(isinstance(part, Tensor) for part in parts) and not changed:
            if getattr(target, "__name__", target) not in _QUERIES:
                self.faults.append((self.places[-1], DATA_DEPENDENT))
            return result

        def new_node(part: int) -> fx.Node:
            node = self.create_node(
                kind, target, self.create_arg(args), self.create_arg({**kwargs})
            )
            node.meta.update(run=run, part=part)
            return node

        if changed:
            # Whoever reads this tensor from now on reads the result.
            changed[0].node = new_node(0)
            self._label(changed[0].node, changed[0].example)
            return changed[0]
        traced = [
            self._wrap(new_node(at), part) if isinstance(part, Tensor) else part
            for at, part in enumerate(parts)
        ]
        return tree_unflatten(traced, packing)

    def _wrap(self, node: fx.Node, value: Tensor) -> _Traced:
        self._label(node, value)
        traced = _Traced(node, self)
        traced.example = value
        return traced

    def _label(self, node: fx.Node, value: Tensor) -> None:
        node.meta.update(
            place=self.places[-1], shape=tuple(value.shape), dtype=value.dtype, device=value.device
        )
        node.meta["knows_sizes"] = any(x.module in self.asked_for_sizes for x in self.places)


@contextlib.contextmanager
def _nothing_wrapped() -> Iterator[None]:
    """Trace into what ``torch.fx.wrap`` hides from a tracer that knows no shapes."""
    wrapped = fx._symbolic_trace._wrapped_fns_to_patch
    hidden = wrapped.copy()
    wrapped.clear()
    try:
        yield
    finally:
        wrapped.update(hidden)


def _stacked(tensors: Any, dim: int = 0, *, axis: int | None = None) -> Tensor:
    """``torch.stack``, by operations whose layout of samples can be followed."""
    dim = dim if axis is None else axis
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


def _like_input(x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.clone()


def _traced_in(arguments: Any) -> list[_Traced]:
    found: list[Any] = []
    map_aggregate(arguments, found.append)
    return [x for x in found if isinstance(x, _Traced)]


def _values(arguments: Any) -> Any:
    return map_aggregate(arguments, lambda x: x.example if isinstance(x, _Traced) else x)
