"""From a recording to layers, or to one error that lists every fault."""

import inspect
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import fx, nn

from lapis_snn.common.batches import MASK_KEYWORD, Inputs, count_samples
from lapis_snn.converters.frontend.frames import with_fewer_swaps
from lapis_snn.converters.frontend.layout import Layout, find_layout
from lapis_snn.converters.frontend.record import DATA_DEPENDENT, Place, Recording, record
from lapis_snn.converters.frontend.translate import (
    BATCH_FIRST,
    REARRANGING,
    TRANSLATIONS,
    WHOLE_NUMBERS,
    Call,
    Traced,
    Unconvertible,
    argument,
    expect,
    is_batch_first,
    layout_of,
    operation_name,
    translate,
)
from lapis_snn.nn.network import Layer, QuantizedNetwork, unused
from lapis_snn.nn.signature import SOFTMAXES, Signature, last_step, leaves, mapped
from lapis_snn.nn.text import Tokens

Faults = list[tuple[Place, str]]

_READ_WHOLE_NUMBERS = (
    *("embedding", "scaled_dot_product_attention", "multi_head_attention_forward"),
    *("div", "truediv"),
)


def trace(model: nn.Module, example: Inputs, kept: Collection[type[nn.Module]]) -> QuantizedNetwork:
    """List what ``model`` does to inputs shaped like ``example``.

    Args:
        model: In evaluation mode.
        example: A batch of more than one sample.
        kept: Modules of exactly these types are shared with the result. All others are rebuilt.

    Returns:
        Float layers, in evaluation mode. Those that read the inputs hand them on unchanged.
    """
    recording = record(model, example, kept)
    for node in recording.nodes:
        # As opposed to token ids, and to the masks that are made of them.
        node.meta["activation"] = (
            node.meta["dtype"].is_floating_point
            if node.op == "placeholder"
            else operation_name(node) == "embedding"
            or any(x.meta["activation"] for x in node.all_input_nodes)
        )
        node.meta["layout"] = (
            Layout(count_samples(example))
            if node.op == "placeholder"
            else find_layout(node, operation_name(node) in REARRANGING)
        )
    recording.returns = mapped(recording.returns, _with_last_softmax)
    outputs = [node for node in leaves(recording.returns) if isinstance(node, fx.Node)]
    calls, faults = _translated(recording, outputs, kept)
    faults = [*recording.faults, *faults, *_in_results(model, recording)]
    if faults:
        raise ValueError(_explain(model, [*faults, *_in_untaken_branches(recording)]))

    layers: dict[str, Layer] = {}
    names: dict[fx.Node, str] = {}

    def add(call: Traced, node: fx.Node) -> str:
        if isinstance(call, fx.Node):
            return names[call]
        inputs = tuple(add(source, node) for source in call.inputs)
        name = unused(_name(node, call.role), layers)
        layers[name] = Layer(name, call.module, inputs)
        return name

    for node in recording.nodes:
        if node in calls:
            names[node] = add(calls[node], node)
    inputs = {keyword: names.get(node) for keyword, node in recording.inputs.items()}
    signature = Signature(inputs, recording.returns).renamed({}, names)  # type: ignore[arg-type]
    return with_fewer_swaps(QuantizedNetwork(layers.values(), signature=signature)).eval()


def _with_last_softmax(node: Any) -> Any:
    """A softmax that ends the model is no layer: it is applied to the logits that are read out."""
    if operation_name(node) not in SOFTMAXES or node.meta["dtype"] != torch.float32:
        return node
    axes = len(node.meta["shape"])
    axis = argument(node, 1, "dim")
    # With none given, torch chooses by the number of axes.
    axis = int(axes not in (1, 3)) if axis is None else axis % axes
    return last_step(operation_name(node), axis - axes, node.all_input_nodes[0]) if axis else node


def _translated(
    recording: Recording, outputs: list[fx.Node], kept: Collection[type[nn.Module]]
) -> tuple[dict[fx.Node, Traced], Faults]:
    """From the results backwards, so that a translation can stand for the operations before it."""
    calls: dict[fx.Node, Traced] = {}
    faults: Faults = []
    needed = set(outputs)
    for node in reversed(recording.nodes):
        if node in needed:
            try:
                calls[node] = _translate(node, kept)
                needed.update(_nodes_in(calls[node]))
            except Unconvertible as reason:
                needed.update(x for x in node.all_input_nodes if x.meta["activation"])
                # What reads a tensor whose samples were mixed is not itself at fault.
                blameless = any(x.meta["layout"] is None for x in node.all_input_nodes)
                if not blameless or operation_name(node) not in TRANSLATIONS:
                    faults.insert(0, (node.meta["place"], str(reason)))
    return calls, faults


def _nodes_in(call: Traced) -> list[fx.Node]:
    return [call] if isinstance(call, fx.Node) else [x for y in call.inputs for x in _nodes_in(y)]


def _translate(node: fx.Node, kept: Collection[type[nn.Module]]) -> Traced:
    if node.op == "placeholder":
        if node.meta["activation"]:
            return Call(nn.Identity(), [])
        pads = any(x.meta.get("keyword") == MASK_KEYWORD for x in node.graph.nodes)
        return Call(Tokens(node.meta["shape"][1:], pads and len(node.meta["shape"]) == 2), [])
    place: Place = node.meta["place"]
    if node.op == "call_module":
        if type(place.module) not in kept:
            # The recording holds the reason already.
            return Call(nn.Identity(), node.all_input_nodes)
        expect(is_batch_first(node), BATCH_FIRST)
        return Call(place.module, _inputs_of_kept(node, place.module))

    name = operation_name(node)
    expect(
        name in TRANSLATIONS,
        f"{name.replace('setitem', 'assignment by indexing')} has no spiking form",
    )
    expect(node.meta["dtype"] == torch.float32, f"{name} gives {node.meta['dtype']}, not float32")
    layout_of(node)
    expect(
        name in _READ_WHOLE_NUMBERS or all(x.meta["activation"] for x in node.all_input_nodes),
        WHOLE_NUMBERS,
    )
    return translate(node)


def _inputs_of_kept(node: fx.Node, layer: nn.Module) -> list[fx.Node]:
    call = inspect.signature(layer.forward).bind(*node.args, **node.kwargs)
    expect(call.arguments.pop("mask", None) is None, "a mask cannot be frozen")
    inputs = [argument for argument in call.args if argument is not None]
    expect(all(isinstance(x, fx.Node) for x in inputs), "one of its inputs is a constant")
    return inputs


def _name(node: fx.Node, role: str) -> str:
    if node.op == "placeholder":
        # No path begins with a dot, so this takes none away.
        return f".{node.meta['keyword']}"
    place: Place = node.meta["place"]
    if not role and node.meta.get("named_after"):
        return node.meta["named_after"]
    if not role and (node.op == "call_module" or place.is_builtin):
        return place.path or type(place.module).__name__.lower()
    operation = role or operation_name(node).strip(".")
    return f"{place.path}.{operation}" if place.path else operation


def _in_results(model: nn.Module, recording: Recording) -> Iterator[tuple[Place, str]]:
    results = leaves(recording.returns)
    if not results or not all(isinstance(x, fx.Node) for x in results):
        yield (
            Place("", model),
            ("it must return tensors computed from its input, alone or in a tuple or dict"),
        )
    elif any(x.meta["layout"] and not is_batch_first(x) for x in results):
        yield Place("", model), f"{BATCH_FIRST} of what it returns"


def _in_untaken_branches(recording: Recording) -> Iterator[tuple[Place, str]]:
    """The example takes one branch; layers that it missed are judged by their type alone."""
    known = {name.replace("_", "") for name in TRANSLATIONS} - {"softmax", "logsoftmax"}
    known |= {"batchnorm1d", "batchnorm2d", "batchnorm3d", "identity", "multiheadattention"}
    for branching, reason in recording.faults:
        if reason == DATA_DEPENDENT:
            for path, module in branching.module.named_modules(prefix=branching.path):
                place, kind = Place(path, module), type(module).__name__
                if (
                    place.is_builtin
                    and module not in recording.called
                    and kind.lower() not in known
                ):
                    yield place, f"{kind} has no spiking form"


def _explain(model: nn.Module, faults: Faults) -> str:
    order = {path: index for index, (path, _) in enumerate(model.named_modules())}
    lines: dict[str, str] = {}
    for place, reason in sorted(faults, key=lambda fault: order[fault[0].path]):
        line = f"  {place}: {reason}"
        # One line says enough about a layer that the user did not write.
        lines.setdefault(str(place) if place.is_builtin else line, line)
    return "\n".join(
        [
            f"cannot convert {type(model).__name__}:",
            *lines.values(),
            "Replace these in the model, or pass quantize rules={Type: make_replacement}.",
        ]
    )
