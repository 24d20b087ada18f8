"""A graph of Lava processes as plain arrays, and its HDF5 file."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from lapis_snn.nn.signature import Signature

FORMAT_VERSION = 3


class Outlet(NamedTuple):
    """A stage's output port or voltage. The network's inputs count as stages -1, -2 and so on."""

    stage: int
    port: str


class Output(NamedTuple):
    """One of the network's results.

    Attributes:
        outlet: Sends the first sample's integers in step ``latency``, counting from 0.
        unit: What one integer of each value is worth, in the result's shape.
    """

    name: str
    outlet: Outlet
    latency: int
    unit: np.ndarray


@dataclass
class Stage:
    """One process.

    Attributes:
        kind: The process's class. Files hold these names, and those of its ports and parameters.
        sources: For each input port, the outlets whose messages it adds up.
        parameters: Of the constructor: integers, integer arrays and sparse matrices.
    """

    name: str
    kind: str
    sources: dict[str, list[Outlet]]
    parameters: dict[str, Any]


@dataclass
class Circuit:
    """Stages in running order.

    Attributes:
        encoders: The settings of each `Encode` node, which the host runs.
        signature: How the network is called, in the names of its encoders and outputs.
        period: A new sample enters after this many steps.
        stock: Whether all stages are Lava's own. An input then fires for 0 too, after its window.
    """

    encoders: list[dict[str, Any]]
    signature: Signature
    period: int
    stock: bool = False
    stages: list[Stage] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)

    @property
    def latency(self) -> int:
        return max(output.latency for output in self.outputs)


def write_circuit(file: Any, circuit: Circuit) -> None:
    header = {
        "encoders": circuit.encoders,
        "signature": asdict(circuit.signature),
        "period": circuit.period,
        "stock": circuit.stock,
        "outputs": [output[:3] for output in circuit.outputs],
    }
    file.attrs.update(lapis_snn_format=FORMAT_VERSION, circuit=json.dumps(header))
    for index, output in enumerate(circuit.outputs):
        file[f"unit/{index}"] = output.unit
    for index, stage in enumerate(circuit.stages):
        group = file.create_group(f"process/{index}")
        group.attrs.update(name=stage.name, kind=stage.kind, sources=json.dumps(stage.sources))
        for key, value in stage.parameters.items():
            if isinstance(value, csr_matrix):
                for part in ("data", "indices", "indptr", "shape"):
                    _write_array(group, f"{key}/{part}", getattr(value, part))
            elif isinstance(value, np.ndarray):
                _write_array(group, key, value)
            else:
                group[key] = int(value)


def read_circuit(file: Any) -> Circuit:
    if file.attrs["lapis_snn_format"] > FORMAT_VERSION:
        raise ValueError("a newer lapis-snn wrote it; upgrade lapis-snn")
    header = json.loads(file.attrs["circuit"])
    stages = []
    for index in range(len(file["process"])):
        group = file[f"process/{index}"]
        sources = {
            port: [Outlet(*outlet) for outlet in outlets]
            for port, outlets in json.loads(group.attrs["sources"]).items()
        }
        parameters = {key: _read_value(item) for key, item in group.items()}
        stages.append(Stage(group.attrs["name"], group.attrs["kind"], sources, parameters))
    if file.attrs["lapis_snn_format"] == 1:
        return _from_format_1(header, stages, file["unit"][()])
    outputs = [
        Output(name, Outlet(*outlet), latency, file[f"unit/{index}"][()])
        for index, (name, outlet, latency) in enumerate(header["outputs"])
    ]
    signature = Signature(**header["signature"])
    stock = header.get("stock", False)
    return Circuit(header["encoders"], signature, header["period"], stock, stages, outputs)


def _from_format_1(header: dict[str, Any], stages: list[Stage], unit: np.ndarray) -> Circuit:
    """It had one input, output and window, and its code neurons began to fire a step later."""
    encoder = header["encoder"]
    for stage in stages:
        if "window" in stage.parameters:
            stage.parameters["period"] = encoder["window"]
        if stage.kind == "CodeNeurons":
            stage.parameters["start"] += encoder["window"] - 1
            stage.parameters["late"] = True
    output = Output("logits", Outlet(*header["output"]), header["latency"], unit)
    signature = Signature({"": encoder["name"]}, output.name)
    return Circuit([encoder], signature, encoder["window"], False, stages, [output])


def _write_array(group: Any, key: str, values: Any) -> None:
    data = np.asarray(values, np.int32)
    group.create_dataset(key, data=data, compression="gzip", shuffle=True, fletcher32=True)


def _read_value(item: Any) -> Any:
    if hasattr(item, "keys"):
        arrays = tuple(item[part][()] for part in ("data", "indices", "indptr"))
        matrix = csr_matrix(arrays, tuple(item["shape"][()]))
        matrix.check_format()
        return matrix
    return item[()] if item.shape else int(item[()])
