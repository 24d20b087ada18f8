"""From a network and its inputs to a report."""

from collections import Counter

from torch import nn

from lapis_snn.common.batches import Batches, cpu_by_default
from lapis_snn.energy.activity import assume, measure
from lapis_snn.energy.host_networks import count_host
from lapis_snn.energy.papers import Papers, count_sops
from lapis_snn.energy.prices import Prices, find_prices
from lapis_snn.energy.report import Report
from lapis_snn.energy.tally import Tally
from lapis_snn.energy.traffic import dense_traffic, snn_traffic
from lapis_snn.graph.cost import Cost
from lapis_snn.graph.node import Node
from lapis_snn.graph.nodes.attention import Affinities, Mixing
from lapis_snn.graph.nodes.linear import Affine
from lapis_snn.graph.nodes.text import Embed
from lapis_snn.graph.runner import FrozenNetwork
from lapis_snn.hosts.neurons import neurons_of
from lapis_snn.hosts.running import Predict
from lapis_snn.nn.quantizers import Quantizer


def estimate(
    snn: nn.Module,
    batches: Batches | None = None,
    *,
    prices: str | Prices = "45nm",
    firing_rate: float | None = None,
    predict: Predict | None = None,
) -> Report:
    """Count what a network does for one sample, on average, and price it.

    The report's ``papers`` is the figure that papers print. Its fuller model prices each
    operation by its width, and adds memory traffic and routing.

    Args:
        snn: From `to_snn`. A QNN or an integer network stands for the SNN that it would give.
            Any other module runs in evaluation mode, and is counted as it runs: one with a host's
            neurons or your own, one whose activations give whole numbers, or a float network.
        batches: An iterable of real inputs, or of ``(inputs, labels)``.
        prices: A name in `PRICES`, or your own `Prices`.
        firing_rate: In place of ``batches``, assume this many spikes a neuron in every layer.
        predict: ``predict(snn, inputs)`` runs a host's network through a window, if
            ``snn(inputs)`` does not.

    >>> import torch
    >>> from lapis_snn.converters import freeze, to_snn
    >>> from lapis_snn.models import lapis_vit
    >>> snn = to_snn(freeze(lapis_vit("tiny", image_size=8, channels=1, classes=10)))
    >>> estimate(snn, [torch.rand(4, 1, 8, 8)]).latency_steps
    225
    """
    prices = find_prices(prices)
    if not isinstance(snn, nn.Module):
        raise ValueError(
            f"estimate takes a torch.nn.Module, got {type(snn).__name__}; load opens a saved one"
        )
    if _is_qnn(snn):
        # Conversion builds on this package, so it cannot be imported any sooner.
        from lapis_snn.converters.freeze import freeze

        snn = freeze(snn)
    if not isinstance(snn, FrozenNetwork):
        if batches is None or firing_rate is not None:
            raise ValueError(
                f"a {type(snn).__name__} is counted as it runs; give batches, and no rate"
            )
        return _estimate_host(snn, batches, prices, predict)
    if (batches is None) == (firing_rate is None):
        raise ValueError("give either batches to count on, or a firing_rate to assume")

    layers: dict[str, Tally] = {}
    with cpu_by_default():
        if batches is None:
            activity, samples = assume(snn, firing_rate or 0), 0
        else:
            activity, samples = measure(snn, batches)
        for node in snn:
            cost = node.cost(*(activity[name] for name in node.inputs))
            if cost.work:
                spikes = activity[node.name].spikes
                firing = (spikes.numel(), spikes.sum().item()) if node.fires else (0, 0.0)
                layers[node.name] = _priced(cost, *firing, prices)

    of_attention = _attention_nodes(snn)
    attention = [tally for name, tally in layers.items() if name in of_attention]
    total = Tally.sum(layers.values())
    return Report(
        papers=Papers(sum(map(_parameters, snn)), snn.window, count_sops(total.operations), 0),
        total=total,
        attention=Tally.sum(attention) if attention else None,
        layers=layers,
        window=snn.window,
        latency_steps=sum(snn.stage_steps()),
        samples=samples,
        prices=prices,
    )


def _is_qnn(model: nn.Module) -> bool:
    return not neurons_of(model) and any(isinstance(x, Quantizer) for x in model.modules())


def _parameters(node: Node) -> int:
    if isinstance(node, Affine):
        return node.weight.numel() + len(node.weight)
    return node.table.numel() if isinstance(node, Embed) else 0


def _attention_nodes(snn: FrozenNetwork) -> set[str]:
    """Those named after an attention layer, and the synapses before its v and after it."""
    paths = tuple(f"{x.name.rpartition('.')[0]}." for x in snn if isinstance(x, Affinities))
    nodes = {node.name: node for node in snn}
    found = {name for name in nodes if name.startswith(paths)}
    for node in snn:
        if isinstance(node, Affine) and isinstance(nodes[node.inputs[0]], Mixing):
            found.add(node.name)
        elif isinstance(node, Mixing):
            source = nodes[node.inputs[1]]
            found.add(source.name)
            while not isinstance(source, Affine) and len(source.inputs) == 1:
                source = nodes[source.inputs[0]]
                found.add(source.name)
    return found


def _estimate_host(
    model: nn.Module, batches: Batches, prices: Prices, predict: Predict | None
) -> Report:
    count = count_host(model, batches, predict)
    samples, paths = count.samples, tuple(f"{name}.".lstrip(".") for name in count.attention)
    layers = {
        name: _priced(
            x.cost(samples),
            round(x.neurons / samples),
            x.spikes / samples,
            prices,
            x.dense_runs / samples,
        )
        for name, x in count.layers.items()
    }
    attention = [tally for name, tally in layers.items() if f"{name}.".startswith(paths)]
    total = Tally.sum(layers.values())
    return Report(
        papers=Papers(
            parameters=sum(x.numel() for x in model.parameters()),
            steps=count.window * count.most_spikes,
            sops=count_sops(total.operations),
            macs=count.real_macs / samples,
        ),
        total=total,
        attention=Tally.sum(attention) if attention else None,
        layers={name or type(model).__name__: tally for name, tally in layers.items()},
        window=count.window,
        latency_steps=count.window,
        samples=samples,
        prices=prices,
    )


def _priced(
    cost: Cost, neurons: int, spikes: float, prices: Prices, dense_runs: float = 1
) -> Tally:
    """``cost`` has the multiply-accumulates of one of the ``dense_runs``."""
    operations: Counter[str] = Counter()
    energy: Counter[str] = Counter()
    for kind, count, bits, circuit, _ in cost.work:
        operations += Counter({kind: count})
        energy += Counter({kind: count * prices.of(circuit, bits)})
    int8_mac = prices.of("multiply", 8) + prices.of("add", cost.mac_bits)
    macs, nonzero_macs = cost.macs * dense_runs, cost.nonzero_macs * dense_runs
    dense = {
        "float32": macs * prices.float_mac,
        "float32_skipping_zeros": nonzero_macs * prices.float_mac,
        "int8": macs * int8_mac,
        "int8_skipping_zeros": nonzero_macs * int8_mac,
    }
    traffic, sorted_traffic = (snn_traffic(cost, neurons, spikes, prices, x) for x in (False, True))
    a_run, a_sorted_run = (
        dense_traffic(cost, neurons, spikes / dense_runs, prices, x) for x in (False, True)
    )
    return Tally(
        neurons=neurons,
        spikes=spikes,
        operations=dict(operations),
        picojoules_by_kind=dict(energy),
        dense_macs=cost.macs,
        dense_picojoules=dense,
        traffic_picojoules=traffic,
        dense_traffic_picojoules={rival: dense_runs * x for rival, x in a_run.items()},
        sorted_picojoules=sum([*energy.values(), *sorted_traffic.values()]),
        dense_sorted_picojoules={x: dense[x] + dense_runs * a_sorted_run[x] for x in dense},
    )
