"""Export to NIR, of exactly what its primitives can express."""

import io
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from lapis_snn.common.batches import Inputs
from lapis_snn.common.copies import copy_of
from lapis_snn.common.extras import require
from lapis_snn.common.files import PathLike, check_writable, replacing
from lapis_snn.converters.export.lava.slayer_chain import read_chain
from lapis_snn.converters.export.nir.layers import DT, LAYERS, array, by_channel, cuba, feedback
from lapis_snn.converters.export.nir.wiring import Wiring
from lapis_snn.graph.runner import FrozenNetwork
from lapis_snn.hosts.neurons import fires_once, is_neuron
from lapis_snn.loihi.cuba import CubaLayer, is_block
from lapis_snn.loihi.limits import FULL_DECAY
from lapis_snn.loihi.one_spike import is_for_loihi
from lapis_snn.nn import InputQuantizer, LaplexLinear, Quantizer

Nodes = Iterator[tuple[str, Any]]


def _in_either(*names: str) -> set[str]:
    return {f"{host}.{name}" for host in ("torch", "spikingjelly") for name in names}


_CONTAINERS = _in_either(
    "Sequential", "ModuleList", "SeqToANNContainer", "MultiStepContainer", "StepModeContainer"
) | {"lapis_snn.Unrolled"}
_IDLE = _in_either("Identity", "Dropout", "Dropout2d", "MultiStepDropout", "MultiStepDropout2d")
_NORMS = _in_either("BatchNorm1d", "BatchNorm2d")
_FOLDABLE = (nn.Linear, nn.Conv1d, nn.Conv2d)


@torch.no_grad()
def export_nir(model: Any, path: PathLike, *, input_shape: Sequence[int] | None = None) -> Any:
    """Write a network as a NIR graph, or refuse and write nothing.

    A batch norm folds into the weights before it. nir 1.0.8 misreads a kernel that is not square,
    so such a kernel is padded with zeros, or refused if it has an odd and an even side. In a
    one-spike network that kernel becomes a dense matrix, and so do the layers behind a flat one,
    since NIR cannot unflatten.

    ``RLeaky`` and ``RSynaptic`` become a subgraph with a loop, and need ``reset_delay=False``.
    snntorch 1.0's ``RSynaptic`` ignores that setting, so the file equals it only if your loop does
    ``mem = mem * (1 - spk)``; a warning says so.

    Args:
        model: An SNN or integer network that was frozen with ``target="loihi"``, whose graph takes
            the spikes of `nir_spikes`. Or slayer blocks, as `export_lava` takes them. Or a
            ``Sequential`` or list of ``LaplexLinear``; torch's or spikingjelly's ``Linear``,
            ``Conv1d``, ``Conv2d``, batch norms, ``AvgPool2d`` and ``Flatten``; snntorch's
            ``Leaky``, ``Synaptic``, ``RLeaky`` and ``RSynaptic``; and spikingjelly's LIF, IF and
            parametric LIF neurons.
        path: The file to write.
        input_shape: Of one sample at one step, for a chain whose first layer is not linear.

    Returns:
        The ``nir.NIRGraph``.
    """
    check_writable(path)
    if isinstance(model, list | tuple):
        model = nn.Sequential(*model)
    if is_for_loihi(model):
        # It imports scipy, which nobody else should wait for.
        from lapis_snn.converters.export.nir.one_spike import one_spike_graph

        graph = one_spike_graph(require("nir", "nir"), model)
    else:
        if isinstance(model, nn.Module):
            _refuse_fire_once(model)
        graph = _chain_graph(require("nir", "nir"), model, input_shape)
    content = io.BytesIO()
    require("nir", "nir").write(content, graph)
    with replacing(path) as temporary:
        temporary.write_bytes(content.getbuffer())
    return graph


@torch.no_grad()
def nir_spikes(snn: FrozenNetwork, x: Inputs) -> Any:
    """Encode a batch for the NIR graph of a network that was frozen with ``target="loihi"``.

    Run the graph from rest for all the steps. Its output is the current into the logits, so these
    are ``output.cumsum(0).sum(0)``. A model's last softmax is left to you.

    Returns:
        Spikes ``[steps, B, ...]`` in the shape of the graph's input, or a list for several inputs.

    >>> from lapis_snn.converters import freeze, quantize
    >>> x = torch.rand(4, 6)
    >>> qnn = quantize(nn.Linear(6, 2), [x], input_window=15)
    >>> spikes = nir_spikes(freeze(qnn, target="loihi"), x)
    >>> len(spikes), spikes.sum(0).unique().tolist()
    (17, [1.0])
    """
    if not is_for_loihi(snn):
        raise ValueError('nir_spikes takes the result of freeze(qnn, target="loihi"), or its SNN')
    from lapis_snn.converters.export.nir.one_spike import spike_trains

    trains = list(spike_trains(snn, x).values())
    return trains[0] if len(trains) == 1 else trains


def _chain_graph(nir: ModuleType, model: Any, input_shape: Sequence[int] | None) -> Any:
    wiring = Wiring(nir)
    if not isinstance(model, nn.Module) or any(map(is_block, model.modules())):
        layers = read_chain(model)
        last = wiring.add("input", nir.Input(np.array(layers[0].weight.shape[1:])))
        for layer in layers:
            for name, node in _cuba_nodes(nir, layer):
                last = wiring.add(name, node, last)
    else:
        modules = _with_norms_folded(_in_order(model, ""))
        shape = tuple(input_shape or _input_shape(modules))
        last = _add_modules(nir, wiring, modules, shape)
    wiring.add("output", nir.Output(*wiring.nodes[last].output_type.values()), last)
    return wiring.graph()


def _refuse_fire_once(model: nn.Module) -> None:
    for path, module in model.named_modules():
        first_spike = fires_once(module)
        coding = isinstance(module, FrozenNetwork | Quantizer)
        if first_spike or (coding and not isinstance(module, InputQuantizer)):
            way_out = (
                "train with the host's own LIF for NIR; energy.estimate counts it as it is"
                if first_spike
                else 'export freeze(qnn, target="loihi"), or convert with --target loihi'
            )
            raise ValueError(
                f"cannot export {path or type(module).__name__}: its "
                "neurons fire once, and NIR has no such neuron; as an ordinary LIF they would "
                f"fire again and give other results, so {way_out}"
            )


def _cuba_nodes(nir: ModuleType, layer: CubaLayer) -> Nodes:
    if layer.kind != "dense":
        raise ValueError(
            f"cannot export {layer.name}: slayer's {layer.kind} block has no NIR form here; "
            "export it to Lava, or pass the dense blocks alone"
        )
    settings, shape = layer.settings, layer.weight.shape[:1]
    yield layer.name, nir.Linear(array(layer.weight / settings.scale))
    if not settings.dynamics:
        return
    try:
        if settings.graded:
            raise ValueError("NIR's spikes are binary; set graded_spike=False")
        decays = (layer.current_decay / FULL_DECAY, layer.voltage_decay / FULL_DECAY)
        threshold = settings.threshold / settings.scale if settings.spiking else None
        yield f"{layer.name}.neuron", cuba(nir, *decays, threshold, shape)
    except ValueError as error:
        raise ValueError(f"cannot export {layer.name}: {error}") from error
    if layer.delays is not None and layer.delays.any():
        yield f"{layer.name}.delay", nir.Delay(array(layer.delays * DT))


def _in_order(module: nn.Module, name: str) -> Nodes:
    kind = _host_name(module)
    if kind in _CONTAINERS:
        for key, child in module._modules.items():
            yield from _in_order(child, f"{name}.{key}" if name else key)  # type: ignore[arg-type]
    elif kind not in _IDLE:
        yield name or type(module).__name__, module


def _with_norms_folded(modules: Nodes) -> list[tuple[str, Any]]:
    """NIR has no batch norm, so the weights before one take in its running statistics."""
    chain: list[tuple[str, Any]] = []
    for name, module in modules:
        if _host_name(module) not in _NORMS:
            chain.append((name, module))
            continue
        if not chain or not isinstance(chain[-1][1], _FOLDABLE) or module.running_var is None:
            raise ValueError(
                f"cannot export {name}: NIR has no batch norm; put it right behind a Linear or "
                "a convolution, and let it track running statistics"
            )
        layer = copy_of(chain[-1][1])
        gain = (module.running_var + module.eps).rsqrt() * (module.weight if module.affine else 1)
        bias = gain * ((0 if layer.bias is None else layer.bias) - module.running_mean)
        weight = (layer.weight.movedim(0, -1) * gain).movedim(-1, 0)
        layer.weight = nn.Parameter(weight.contiguous())
        layer.bias = nn.Parameter(bias + (module.bias if module.affine else 0))
        chain[-1] = chain[-1][0], layer
    return chain


def _input_shape(modules: list[tuple[str, Any]]) -> Sequence[int]:
    for name, module in modules:
        if isinstance(module, nn.Linear | LaplexLinear):
            return [module.in_features]
        if _host_name(module) not in LAYERS:
            raise _unsupported(name, module)
        if not isinstance(module, nn.Flatten):
            raise ValueError(f"the input's shape does not follow from {name}; pass input_shape")
    raise ValueError("the model has no layer to export")


def _add_modules(
    nir: ModuleType, wiring: Wiring, modules: list[tuple[str, Any]], shape: tuple[int, ...]
) -> str:
    """Add the chain behind an input, and give the key of its last node."""
    if not modules:
        raise ValueError("the model has no layer to export")
    last = wiring.add("input", nir.Input(np.array(shape)))
    for name, module in modules:
        if _host_name(module) not in LAYERS:
            raise _unsupported(name, module)
        try:
            node, shape = LAYERS[_host_name(module)](nir, module, shape)
            loop, bias = (
                feedback(nir, module, shape) if hasattr(module, "recurrent") else (None,) * 2
            )
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"cannot export {name}: {error}") from error
        if bias is not None and hasattr(before := wiring.nodes[last], "bias"):
            before.bias = before.bias + bias
        elif bias is not None:
            last = wiring.add(
                f"{name}.bias", by_channel(nir, np.ones_like(bias), bias, shape), last
            )
        if node is not None:
            last = wiring.add(name, node if loop is None else _looped(nir, node, loop, shape), last)
    return last


def _looped(nir: ModuleType, neurons: Any, loop: Any, shape: tuple[int, ...]) -> Any:
    """As a graph of their own: snntorch's importer miswires a loop that lies in the main one."""
    inner = Wiring(nir)
    spikes = inner.add("neurons", neurons, inner.add("input", nir.Input(np.array(shape))))
    inner.edges.append((inner.add("recurrent", loop, spikes), spikes))
    inner.add("output", nir.Output(np.array(shape)), spikes)
    return inner.graph()


def _host_name(module: nn.Module) -> str:
    """A subclass may behave in any way, so only these exact classes are known."""
    return f"{type(module).__module__.partition('.')[0]}.{type(module).__name__}"


def _unsupported(name: str, module: nn.Module) -> ValueError:
    if [*module.children()] and not is_neuron(module):
        return ValueError(
            f"cannot export {name}: {type(module).__name__} has no NIR form, since its forward may "
            "do anything; if it is a chain, pass a list of its layers in running order"
        )
    known = dict.fromkeys(key.partition(".")[2] for key in LAYERS if "MultiStep" not in key)
    return ValueError(
        f"cannot export {name}: {type(module).__name__} has no NIR form here; "
        f"pass a Sequential or list of {', '.join(known)}"
    )
