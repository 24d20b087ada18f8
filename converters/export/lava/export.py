"""The fit report, the export, and the way back from its file."""

import functools
import io
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from lapis_snn.common.batches import (
    Batches,
    concatenated,
    count_samples,
    tensors_of,
    to_device,
)
from lapis_snn.common.extras import require
from lapis_snn.common.files import PathLike, as_path, check_writable, replacing
from lapis_snn.converters.export.lava.slayer_chain import read_chain, run_chain
from lapis_snn.graph.runner import FrozenNetwork
from lapis_snn.hosts.running import filled_batches
from lapis_snn.loihi import netx
from lapis_snn.loihi.cuba_fit import fit_of_chain
from lapis_snn.loihi.cuba_peaks import peaks_of_chain
from lapis_snn.loihi.fit import FitReport, Peaks, refuse
from lapis_snn.loihi.lava_import import require_lava
from lapis_snn.loihi.one_spike import is_for_loihi
from lapis_snn.nn.signature import tensors_in

if TYPE_CHECKING:
    from lapis_snn.converters.export.lava.runtime import LavaNetwork


def loihi_fit(
    model: Any, batches: Batches | None = None, *, input_shape: Sequence[int] | None = None
) -> FitReport:
    """Report how a network lies within Loihi's ranges, and write nothing. Lava is not needed.

    Loihi 2 has 128 cores of 192 KB and up to 8,192 neurons each (Intel's technology brief, 2021).
    The widths come from Lava's bit-accurate LIF, and the weights and delays from netx. The estimate
    of cores is ours. A core holds one layer's neurons, at 3 bytes a register, and the weights that
    reach them, at 1 byte each, or 3 where a list is smaller. Routing tables and microcode are left
    out, so a real placement takes more.

    The latency equals the energy report's, unless layers that fire side by side have different
    windows. A pruned SNN is sized too, though Lava has no process for its token nodes.

    Args:
        model: Whatever `export_lava` takes.
        batches: An iterable of inputs, or of ``(inputs, labels)``, on which to observe how wide
            each layer's synaptic input and state become.
        input_shape: As in `export_lava`.

    >>> from lapis_snn.converters import freeze, to_snn
    >>> from lapis_snn.models import lapis_vit
    >>> qnn = lapis_vit("tiny", image_size=8, channels=1, classes=10)
    >>> first = loihi_fit(to_snn(freeze(qnn))).layers[0]
    >>> first.name, first.stock, first.fan_in
    ('stem.stage0.conv', True, 9)
    """
    first, samples = _samples(batches)
    return _observed(_plan(model, input_shape, first), samples)


def export_lava(
    model: Any,
    path: PathLike,
    *,
    verify_on: Batches | None = None,
    input_shape: Sequence[int] | None = None,
) -> FitReport:
    """Write an HDF5 file that Lava's fixed-point simulator runs exactly, or refuse and write none.

    Args:
        model: An SNN or its integer network, which becomes a graph of processes: Lava's own
            alone if it was frozen with ``target="loihi"``. Or a chain of slayer blocks, a list of
            them, or the ``state_dict`` of a chain of LAPLEX blocks, which become a netx file.
        path: The file to write.
        verify_on: An iterable of inputs, or of ``(inputs, labels)``. The file is kept only if
            the simulator gives the model's output for all of them, and on stock one-spike neurons
            every spike too. This alone needs Lava. It warns if they pass the chip's widths, which
            those of custom processes exceed.
        input_shape: ``(C, H, W)``, for slayer's convolutions. By default it is that of the data,
            or else follows from the shapes that the blocks have seen.

    Returns:
        The report of `loihi_fit`.
    """
    check_writable(path)
    h5py = require("h5py", "lava")
    if verify_on is not None:
        require_lava("lava.magma")
    first, batches = _samples(verify_on)
    plan = _plan(model, input_shape, first)
    refuse(plan.report.problems)
    samples = _joined(batches)
    report = _observed(plan, samples)
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        plan.write(file)
    with replacing(path) as temporary:
        temporary.write_bytes(content.getbuffer())
        if samples:
            _verify(plan, load_lava(temporary), samples, report)
            report = replace(report, verified_samples=report.seen_samples)
    if report.overflows:
        warnings.warn("a chip would overflow in " + "; in ".join(report.overflows), stacklevel=2)
    return report


def load_lava(path: PathLike) -> "LavaNetwork":
    """Open a file of `export_lava`, or of CUBA blocks' ``export_hdf5``. This needs Lava.

    In netx every layer answers one step late, an affine block's output is ``neuron.v / 4096``, and
    an ``Input`` block is left unconnected; the result undoes all three. It runs a ``Recurrent``
    block one sample at a time. slayer's own files do not hold ``delay_shift`` and ``scale``, so
    their defaults are assumed.

    Send a connected one-spike network each sample's flattened spikes every ``period`` steps, a
    signed input's ON lines before its OFF lines. The first sample's integer logits come in step
    ``latency``. On stock neurons, a line that stayed silent must fire in the step after its window,
    and the output is a voltage of 64 times the logits.

    Returns:
        A network to call on a batch, as the model was: it builds the processes, runs them under
        ``Loihi2SimCfg(select_tag="fixed_pt")`` and stops them. Its ``connect(port)`` builds them
        behind an ``OutPort`` of your own graph instead, and returns theirs.
    """
    path = as_path(path).resolve()
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}; write one with export_lava")
    require_lava("lava.magma")
    from lapis_snn.converters.export.lava.circuit import read_circuit
    from lapis_snn.converters.export.lava.run_circuit import CircuitNetwork
    from lapis_snn.converters.export.lava.run_netx import NetxNetwork

    try:
        with require("h5py", "lava").File(path, "r") as file:
            if "process" in file:
                return CircuitNetwork(read_circuit(file))
            return NetxNetwork(file)
    except PermissionError:
        raise
    except (OSError, KeyError, IndexError, RecursionError) as error:
        raise ValueError(
            f"{path} is cut, or is not a file of export_lava ({error}); export the model again"
        ) from error
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error


class _Plan(NamedTuple):
    """What differs between slayer blocks and one-spike networks."""

    report: FitReport
    write: Callable[[Any], None]
    run: Callable[[Any], Any]
    peaks: Callable[[Any], list[Peaks]]
    spikes: Callable[[Any], dict[int, np.ndarray]] | None = None


def _plan(model: Any, input_shape: Sequence[int] | None, first: Any) -> _Plan:
    if isinstance(model, FrozenNetwork):
        # These import scipy, which nobody else should wait for.
        from lapis_snn.converters.export.lava.circuit import write_circuit
        from lapis_snn.converters.export.lava.circuit_peaks import peaks_of_circuit
        from lapis_snn.converters.export.lava.map_nodes import to_circuit
        from lapis_snn.converters.export.lava.stock_stages import StockStages

        if is_for_loihi(model):
            stages = StockStages(model)
            return _Plan(
                stages.report,
                functools.partial(write_circuit, circuit=stages.circuit),
                lambda x: model(to_device(x, model.device)),
                stages.peaks,
                stages.spikes,
            )
        builder = to_circuit(model)
        circuit = builder.circuit
        return _Plan(
            FitReport(
                builder.report(), latency_steps=circuit.latency, steps_per_sample=circuit.period
            ),
            functools.partial(write_circuit, circuit=circuit),
            lambda x: model(to_device(x, model.device)),
            functools.partial(peaks_of_circuit, model, builder),
        )
    if input_shape is None and isinstance(first, torch.Tensor) and first.dim() == 5:
        input_shape = first.shape[1:4]
    layers = read_chain(model, input_shape)
    return _Plan(
        fit_of_chain(layers),
        functools.partial(netx.write_chain, layers=layers),
        functools.partial(run_chain, model, layers),
        functools.partial(peaks_of_chain, layers),
    )


def _samples(batches: Batches | None) -> tuple[Any, Iterator[Any]]:
    """The first batch that holds a sample, and all such batches."""
    if batches is None:
        return None, iter(())
    first = next(each := filled_batches(batches))
    return first, itertools.chain([first], each)


def _joined(batches: Iterable[Any]) -> list[Any]:
    """Starting Lava's processes costs more than a sample does, so like batches run together."""
    groups: dict[str, list[Any]] = {}
    for x in batches:
        shapes = str([tensor.shape[1:] for tensor in tensors_of(x)])
        groups.setdefault(shapes, []).append(to_device(x, torch.device("cpu")))
    return list(map(concatenated, groups.values()))


def _observed(plan: _Plan, batches: Iterable[Any]) -> FitReport:
    seen = [(plan.peaks(x), count_samples(x)) for x in batches]
    if not seen:
        return plan.report
    peaks, counts = zip(*seen, strict=True)
    return plan.report.with_peaks(list(map(Peaks.largest, zip(*peaks, strict=True))), sum(counts))


def _verify(plan: _Plan, simulator: Any, samples: list[Any], report: FitReport) -> None:
    causes = "".join(f"; {overflow}" for overflow in report.overflows)
    for x in samples:
        due = plan.spikes(x) if plan.spikes else {}
        result, sent = simulator.watch(x, list(due)) if due else (simulator(x), due)
        for stage, rows in due.items():
            if not np.array_equal(sent[stage], rows):
                raise ValueError(
                    f"in Lava's simulator the spikes of {report.layers[stage].name} differ from "
                    f"the model's, so nothing was written{causes}. Calibrate on inputs like these, "
                    "or use a shorter window"
                )
        found, expected = (
            torch.cat([part.cpu().flatten() for part in tensors_in(each)])
            for each in (result, plan.run(x))
        )
        if differing := int((found != expected).sum()):
            raise ValueError(
                f"Lava's simulator differs from the model in {differing:,} of {found.numel():,} "
                f"outputs, so nothing was written{causes}. Where a state grows large, raise that "
                "layer's decays or lower its weights"
            )
