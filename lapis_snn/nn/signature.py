"""How a network is called, and how its results come back."""

from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from lapis_snn.common.batches import Inputs

SOFTMAXES = ("softmax", "log_softmax")


@dataclass(frozen=True)
class Signature:
    """The layers at a network's two ends, in terms that JSON can hold.

    Attributes:
        inputs: For each keyword, the layer that reads it, or None if nothing does. The keyword of
            a lone unnamed input is ``""``.
        returns: A layer's name, None, or one of ``{"tuple": [...]}``, ``{"list": [...]}``,
            ``{"dict": {...}}`` and ``{"fields": {...}}``, a named tuple, of more of the same. Or
            it is a `last_step` after one of these, such as ``{"softmax -1": [...]}``.
        padded: The keywords of the sentences that are padded to ``length``, if they are shorter.
        fixed_axes: The axes of a sample at whose other sizes the model does something else.
    """

    inputs: dict[str, str | None]
    returns: Any
    padded: Sequence[str] = ()
    length: int = 0
    fixed_axes: Sequence[int] = ()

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
        returns = mapped(self.returns, lambda name: outputs.get(name, name))
        return replace(self, inputs=readers, returns=returns)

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
        self._missing_tokens(x)
        return {layer: x[keyword] for keyword, layer in self.inputs.items() if layer is not None}

    def result(self, values: Mapping[str, Tensor], x: Inputs | None = None) -> Any:
        """The layers' values, finished and packed as the float model's are for the input ``x``."""
        return _packed(self.returns, values, 0 if x is None else self._missing_tokens(x))

    @property
    def softmax(self) -> str:
        """Which of `SOFTMAXES` the result named ``"logits"`` ends in, or else the first."""
        returns = self.returns
        while isinstance(returns, dict):
            [(kind, parts)] = returns.items()
            if (step := kind.split()[0]) in SOFTMAXES:
                return step
            first = next(filter(None, parts.values() if isinstance(parts, dict) else parts))
            returns = parts.get("logits", first) if kind == "dict" else first
        return ""

    def _missing_tokens(self, x: Inputs) -> int:
        if not self.padded or not isinstance(x, Mapping):
            return 0
        lengths = {keyword: x[keyword].shape[-1] for keyword in self.padded}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"the inputs must hold as many tokens, got {lengths}; pad them alike")
        return self.length - lengths[self.padded[0]]

    def _wanted(self) -> str:
        return "one tensor" if "" in self.inputs else f"the inputs {', '.join(self.inputs)}"


def last_step(step: str, axis: int, returns: Any) -> Any:
    """``returns`` after one of `SOFTMAXES`, or after ``"unpad"``, along a negative ``axis``."""
    return {f"{step} {axis}": [returns]}


def outline(result: Any, name_of: Callable[[Any], Any]) -> Any:
    """The ``returns`` of a model's result, in which ``name_of`` names each tensor."""
    # Hugging Face's cache serves the next call, and a converted network keeps nothing for it.
    if result is None or any(kind.__name__.endswith("Cache") for kind in type(result).__mro__):
        return None
    if isinstance(result, Mapping):
        kept = {key: x for key, x in result.items() if key != "past_key_values"}
        return {"dict": {key: outline(x, name_of) for key, x in kept.items()}}
    if isinstance(result, tuple) and hasattr(result, "_fields"):
        return {"fields": {key: outline(getattr(result, key), name_of) for key in result._fields}}
    if isinstance(result, tuple | list):
        kind = "list" if isinstance(result, list) else "tuple"
        return {kind: [outline(x, name_of) for x in result]}
    return name_of(result)


def leaves(returns: Any) -> list[Any]:
    """What `outline` put in place of each tensor, in order."""
    found: list[Any] = []
    mapped(returns, found.append)
    return found


def tensors_in(result: Any) -> list[Tensor]:
    """The tensors of a model's result, in order."""
    found: list[Tensor] = []
    outline(result, found.append)
    return [x for x in found if isinstance(x, Tensor)]


def mapped(returns: Any, function: Callable[[Any], Any]) -> Any:
    """``returns``, with ``function`` of each of its `leaves` in that one's place."""
    if not isinstance(returns, dict):
        return None if returns is None else function(returns)
    [(kind, parts)] = returns.items()
    if isinstance(parts, dict):
        return {kind: {key: mapped(part, function) for key, part in parts.items()}}
    return {kind: [mapped(part, function) for part in parts]}


def _packed(returns: Any, values: Mapping[str, Tensor], missing: int) -> Any:
    if not isinstance(returns, dict):
        return None if returns is None else values[returns]
    [(kind, parts)] = returns.items()
    if isinstance(parts, dict):
        named = {key: _packed(part, values, missing) for key, part in parts.items()}
        return named if kind == "dict" else namedtuple("Result", named)(**named)
    packed = [_packed(part, values, missing) for part in parts]
    if kind in ("list", "tuple"):
        return packed if kind == "list" else tuple(packed)
    (step, axis), [x] = kind.split(), packed
    # Lava's ports and latencies are packed in the same way.
    if not isinstance(x, Tensor):
        return x
    if step == "unpad":
        return x.narrow(int(axis), 0, max(0, x.shape[int(axis)] - missing))
    return {"softmax": x.softmax, "log_softmax": x.log_softmax}[step](int(axis))
