"""How a network is called, and how its results come back."""

from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lapis_snn.common.batches import Inputs


@dataclass(frozen=True)
class Signature:
    """The layers at a network's two ends, in terms that JSON can hold.

    Attributes:
        inputs: For each keyword, the layer that reads it, or None if nothing does. The keyword of
            a lone unnamed input is ``""``.
        returns: A layer's name, None, or one of ``{"tuple": [...]}``, ``{"list": [...]}``,
            ``{"dict": {...}}`` and ``{"fields": {...}}``, a named tuple, of more of the same.
    """

    inputs: dict[str, str | None]
    returns: Any

    @staticmethod
    def for_layers(layers: Mapping[str, Sequence[str]], given: "Signature | None") -> "Signature":
        """``given``, checked against each layer's inputs; by default, first and last layer."""
        names = list(layers)
        if not names:
            raise ValueError("a network needs at least one layer")
        signature = given or Signature({"": names[0]}, names[-1])
        readers = [name for name in signature.inputs.values() if name is not None]
        sources = [name for name in names if not layers[name]]
        if sorted(readers) != sorted(sources) or not set(signature.outputs) <= set(names):
            raise ValueError(f"{signature} does not fit the network, whose inputs are {sources}")
        return signature

    @property
    def outputs(self) -> list[str]:
        """The layers that give results, in order."""
        return list(dict.fromkeys(leaves(self.returns)))

    def renamed(self, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> "Signature":
        """With other names for some layers."""
        readers = {key: name and inputs.get(name, name) for key, name in self.inputs.items()}
        return Signature(readers, _mapped(self.returns, lambda name: outputs.get(name, name)))

    def gather(self, x: Any, others: Sequence[Tensor], named: Mapping[str, Tensor]) -> Inputs:
        """One batch, of a call's arguments: a tensor, a dict, or tensors in order or by keyword."""
        if not others and not named:
            return x
        given = [x, *others] if x is not None else []
        free = [keyword for keyword in self.inputs if keyword not in named]
        if len(given) > len(free):
            raise ValueError(f"this network takes {self._wanted()}, got {len(given) + len(named)}")
        return dict(zip(free, given, strict=False)) | dict(named)

    def by_layer(self, x: Inputs) -> dict[str, Tensor]:
        """The tensor that each input layer reads."""
        if len(self.inputs) == 1:
            [(keyword, layer)] = self.inputs.items()
            # The one keyword of a model that was converted from plain tensors is not known.
            if not isinstance(x, Mapping) or (keyword == "" and len(x) == 1):
                return {str(layer): next(iter(x.values())) if isinstance(x, Mapping) else x}
        if not isinstance(x, Mapping) or x.keys() != self.inputs.keys():
            got = ", ".join(x) if isinstance(x, Mapping) else "one tensor"
            raise ValueError(f"this network takes {self._wanted()}, got {got or 'none'}")
        return {layer: x[keyword] for keyword, layer in self.inputs.items() if layer is not None}

    def result(self, values: Mapping[str, Tensor]) -> Any:
        """The layers' values, packed as the float model packed them."""
        return _packed(self.returns, values)

    def _wanted(self) -> str:
        return "one tensor" if "" in self.inputs else f"the inputs {', '.join(self.inputs)}"


def outline(result: Any, name_of: Callable[[Any], Any]) -> Any:
    """The ``returns`` of a model's result, in which ``name_of`` names each tensor."""
    if result is None:
        return None
    if isinstance(result, Mapping):
        return {"dict": {key: outline(x, name_of) for key, x in result.items()}}
    if isinstance(result, tuple) and hasattr(result, "_fields"):
        return {"fields": {key: outline(getattr(result, key), name_of) for key in result._fields}}
    if isinstance(result, tuple | list):
        kind = "list" if isinstance(result, list) else "tuple"
        return {kind: [outline(x, name_of) for x in result]}
    return name_of(result)


def leaves(returns: Any) -> list[Any]:
    """What `outline` put in place of each tensor, in order."""
    found: list[Any] = []
    _mapped(returns, found.append)
    return found


def tensors_in(result: Any) -> list[Tensor]:
    """The tensors of a model's result, in order."""
    found: list[Tensor] = []
    outline(result, found.append)
    return [x for x in found if isinstance(x, Tensor)]


def _mapped(returns: Any, function: Callable[[Any], Any]) -> Any:
    if not isinstance(returns, dict):
        return None if returns is None else function(returns)
    [(kind, parts)] = returns.items()
    if isinstance(parts, dict):
        return {kind: {key: _mapped(part, function) for key, part in parts.items()}}
    return {kind: [_mapped(part, function) for part in parts]}


def _packed(returns: Any, values: Mapping[str, Tensor]) -> Any:
    if not isinstance(returns, dict):
        return None if returns is None else values[returns]
    [(kind, parts)] = returns.items()
    if isinstance(parts, list):
        packed = [_packed(part, values) for part in parts]
        return packed if kind == "list" else tuple(packed)
    named = {key: _packed(part, values) for key, part in parts.items()}
    return named if kind == "dict" else namedtuple("Result", named)(**named)
