"""Saving and loading QNNs, integer networks and SNNs."""

import dataclasses
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.common.files import PathLike, as_path
from lapis_snn.datasets.model_data import AnyPreprocessing, names_in_order
from lapis_snn.graph import NODE_TYPES, IntegerNetwork, SpikingNetwork
from lapis_snn.hosts.neurons import check_not_spiking
from lapis_snn.hosts.running import evaluating
from lapis_snn.models.vit import Architecture, LapisViT
from lapis_snn.nn import Quantizer
from lapis_snn.nn.network import QuantizedNetwork
from lapis_snn.nn.signature import Signature
from lapis_snn.storage import container
from lapis_snn.storage.layers import build_layers, describe_layers, with_tuples
from lapis_snn.storage.limits import Refused, WithinTheFile
from lapis_snn.storage.model_data import describe_data, take_data
from lapis_snn.uncert.convert_and_save import describe_pruning, take_pruning

_FROZEN = {"integer": IntegerNetwork, "spiking": SpikingNetwork}
_SHIPPED = Path(__file__).parent.parent / "models"


def save(
    model: nn.Module, path: PathLike, *, preprocessing: AnyPreprocessing | None = None
) -> None:
    """Write a QNN, integer network or SNN to one safetensors file.

    The file holds no code and no import path. If `apply_uncert` is on the model, it is on the
    loaded one too. If writing fails, an older file stays as it was.

    ``preprocessing`` tells the commands how a file becomes an input, in place of the model's own.
    """
    save_with_notes(model, path, {}, preprocessing)


def save_with_notes(
    model: Any,
    path: PathLike,
    notes: dict[str, Any],
    preprocessing: AnyPreprocessing | None = None,
) -> None:
    """`save`, with further keys in the description, which `load` passes over."""
    if (describe := _DESCRIBERS.get(type(model))) is None:
        check_not_spiking(model, "save")
        raise ValueError(
            f"save takes a lapis_vit or a result of quantize, freeze or to_snn, got "
            f"{type(model).__name__}; convert it first, or unwrap it if it is compiled or in DDP"
        )
    pruning, heads = describe_pruning(model)
    names = None if model.class_names is None else names_in_order(model.class_names)
    description = notes | describe(model) | {"class_names": names}
    if names is not None and len(names) != (logits := _count_logits(model)):
        raise ValueError(
            f"class_names holds {len(names)} names for {logits} logits; give one each, or None"
        )
    data, digests = describe_data(model, preprocessing)
    container.write(path, description | pruning | data, model.state_dict() | heads | digests)


def load(path_or_name: PathLike) -> Any:
    """Open a file that `save` wrote, or a shipped model by its name, on the CPU.

    Returns:
        The QNN, integer network or SNN, in evaluation mode.
    """
    path = _find(path_or_name)
    description, tensors = container.read(path)
    if description.get("kind") == "checkpoint":
        raise ValueError(f"{path} is a training checkpoint; finish the run with train --resume")
    try:
        prune, data = take_pruning(description, tensors), take_data(description, tensors)
        with WithinTheFile(tensors):
            model = _build(description, tensors)
        # This also raises whatever the network would raise in use.
        logits, names = _count_logits(model.eval()), description.get("class_names")
        if names is not None and names != [str(name) for name in names]:
            raise Refused("has class names that are no list of texts")
        if names is not None and len(names) != logits:
            raise Refused(f"holds {len(names)} class names for {logits} logits")
        prune(model)
        vars(model).update(data, class_names=names)
    except Refused as error:
        raise ValueError(f"{path} {error}; save it again") from None
    except MemoryError:
        raise
    except Exception as error:
        # Layers raise errors of every kind at settings that they were never meant to get.
        raise ValueError(
            f"{path} describes a network that this version cannot build ({error!r}); "
            "upgrade lapis-snn, or save it again"
        ) from error
    return model


def _find(path_or_name: PathLike) -> Path:
    path = as_path(path_or_name)
    shipped = {file.stem: file for file in _SHIPPED.glob("*.safetensors")}
    if path_or_name in shipped and not path.is_file():
        return shipped[str(path_or_name)]
    if not path.exists():
        names = f"; the shipped models are: {', '.join(shipped)}" if shipped else ""
        raise FileNotFoundError(f"there is no model file {path}{names}")
    return path


def _describe_frozen(kind: str, model: Any) -> dict[str, Any]:
    if foreign := [node.name for node in model.own_layers if type(node) not in NODE_TYPES]:
        raise ValueError(f"no saved network can hold the nodes {', '.join(foreign)}")
    nodes = [{"type": type(x).__name__, "settings": x.settings()} for x in model.own_layers]
    return {"kind": kind, "nodes": nodes, "signature": dataclasses.asdict(model.signature)}


def _describe_qnn(model: QuantizedNetwork) -> dict[str, Any]:
    layers, signature = describe_layers(model.own_layers), dataclasses.asdict(model.signature)
    description = {"kind": "quantized", "layers": layers, "signature": signature}
    _check_tensors(model, _untrained(description))
    return description


def _describe_vit(model: LapisViT) -> dict[str, Any]:
    """A file holds only the architecture, so a swapped layer would be lost."""

    def outline(module: nn.Module) -> set[tuple[str, type, str]]:
        # A zero point is calibrated, and comes back with the weights.
        return {
            (name, type(part), part.extra_repr().partition("zero_point")[0])
            for name, part in module.named_modules()
        }

    description = {"kind": "lapis_vit", "architecture": dataclasses.asdict(model.architecture)}
    if changed := outline(model) ^ outline(rebuilt := _untrained(description)):
        raise ValueError(
            f"{min(name for name, _, _ in changed)} is not the layer that lapis_vit built; use "
            "replace_head for a new head, or else save freeze(model) or the state_dict"
        )
    for name, layer in model.named_modules():
        if isinstance(layer, Quantizer) and layer.spared_tokens is not None:
            # A dead zone, too, comes back with the weights.
            rebuilt.get_submodule(name).load_state_dict(layer.state_dict(), strict=False)
    _check_tensors(model, rebuilt)
    return description


_DESCRIBERS: dict[type, Any] = {LapisViT: _describe_vit, QuantizedNetwork: _describe_qnn}
_DESCRIBERS |= {form: partial(_describe_frozen, kind) for kind, form in _FROZEN.items()}


def _check_tensors(*models: nn.Module) -> None:
    own, rebuilt = ({(name, x.shape) for name, x in y.state_dict().items()} for y in models)
    if unlike := own ^ rebuilt:
        raise ValueError(
            f"{min(name for name, _ in unlike)} is not the tensor that its layer was built with; "
            "call prune.remove if it is pruned, or else save freeze(model) or the state_dict"
        )


def _count_logits(model: Any) -> int:
    with evaluating(model):
        return model.count_logits()


def _build(description: dict[str, Any], tensors: dict[str, Tensor]) -> nn.Module:
    if description["kind"] in _FROZEN:
        types = {node_type.__name__: node_type for node_type in NODE_TYPES}
        nodes = []
        owned: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            owner, _, field = key.rpartition(".")
            owned[owner][field] = tensor
        for index, entry in enumerate(description["nodes"]):
            nodes.append(types[entry["type"]](**(entry["settings"] | owned[f"nodes.{index}"])))
        return _FROZEN[description["kind"]](nodes, signature=_signature(description))

    model = _untrained(description)
    if any(tensor.dtype == torch.float64 for tensor in tensors.values()):
        model.double()
    model.load_state_dict(tensors)
    return model


def _untrained(description: dict[str, Any]) -> nn.Module:
    # Initial weights are thrown away, and should not move the caller's random numbers.
    with torch.random.fork_rng(devices=[]):
        if description["kind"] == "quantized":
            return QuantizedNetwork(
                build_layers(description["layers"]), signature=_signature(description)
            )
        return LapisViT(Architecture(**with_tuples(description["architecture"])))


def _signature(description: dict[str, Any]) -> Signature | None:
    """Format 1 has none: its networks take one tensor, and give one."""
    return Signature(**description["signature"]) if "signature" in description else None
