"""Converted networks beside their float model, ONNX Runtime's int8 and spikingjelly's ann2snn.

    python -m benchmarks.studies.speed MODEL PHOTOS FILE... [--onnx] [--ann2snn STEPS]

MODEL is what `lapis-snn convert` was given, each FILE a network that it saved, and PHOTOS a folder
with photographs. With --train, the files are QNNs, and a training step is timed instead.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor, nn

import lapis_snn
from benchmarks.harness import describe_machine, peak_megabytes, print_table, race
from benchmarks.studies.rate_codes import error, rate_coded, rate_coded_vit
from lapis_snn.converters import freeze, to_snn
from lapis_snn.converters.frontend.pretrained import load_pretrained
from lapis_snn.graph import IntegerNetwork
from lapis_snn.graph.runner import FrozenNetwork

Network = Callable[[Tensor], Tensor]


def onnx_int8(model: nn.Module, images: Tensor) -> Network:
    """As its manual advises: static quantisation for a CNN, and dynamic for a transformer."""
    import onnxruntime
    from onnxruntime import quantization

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would spin through the next contender's turn.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with tempfile.TemporaryDirectory() as folder:
        floats, integers = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        torch.onnx.export(model, (images,), floats, input_names=["x"], dynamo=False)
        # Seven-bit weights keep its sums from saturating without VNNI.
        settings = {"per_channel": True, "reduce_range": True}
        if any(isinstance(module, nn.LayerNorm) for module in model.modules()):
            quantization.quantize_dynamic(floats, integers, ["MatMul"], **settings)
        else:
            reader = SimpleNamespace(get_next=partial(next, iter([{"x": images.numpy()}]), None))
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                floats, integers, reader, activation_type=unsigned, **settings
            )
        session = onnxruntime.InferenceSession(integers, options)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


@torch.no_grad()
def simulate(model: nn.Module, images: Tensor, arguments: argparse.Namespace) -> None:
    networks: dict[str, Network] = {"float": model}
    if arguments.onnx:
        networks["ONNX Runtime, int8"] = onnx_int8(model, images)
    for path in arguments.files:
        saved = lapis_snn.load(path)
        frozen = IntegerNetwork(saved) if isinstance(saved, FrozenNetwork) else freeze(saved)
        networks[f"integer network, window {frozen.window}"] = frozen
        networks[f"SNN, window {frozen.window}"] = snn = to_snn(frozen)
        if not torch.equal(snn(images), frozen(images)):
            raise SystemExit(f"the SNN of {path} differs from its integer network")
    seconds = race({name: partial(run, images) for name, run in networks.items()})
    expected = model(images)
    errors = {name: error(run(images), expected) for name, run in networks.items()}
    if arguments.ann2snn:
        goal = next(found for name, found in errors.items() if name.startswith("SNN"))
        peer = rate_coded_vit if hasattr(model, "vit") else rate_coded
        steps, taken, logits = peer(model, images, arguments.ann2snn, goal)
        name = f"ann2snn, {steps} steps"
        seconds[name], errors[name] = taken, error(logits, expected)
    print_table(
        f"{arguments.model}, batch {len(images)}",
        ["Network", "ms an image", "Times the float model's", "Error of the logits"],
        [
            [x, 1e3 * seconds[x] / len(images), seconds[x] / seconds["float"], errors[x]]
            for x in seconds
        ],
    )


def training_step(model: nn.Module, images: Tensor) -> Callable[[], None]:
    optimiser = torch.optim.AdamW(model.train().requires_grad_().parameters(), lr=1e-6)

    def step() -> None:
        model(images).square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def train(model: nn.Module, images: Tensor, arguments: argparse.Namespace) -> None:
    models = {"float": model} | {path.name: lapis_snn.load(path) for path in arguments.files}
    steps = {name: training_step(each, images) for name, each in models.items()}
    seconds = race(steps)
    memory = {name: peak_megabytes(step) for name, step in steps.items()}
    print_table(
        f"A training step of {arguments.model} on {list(images.shape)}",
        ["Network", "Seconds", "Times the float model's", "Peak MB", "Times the float model's"],
        [
            [x, seconds[x], seconds[x] / seconds["float"], memory[x], memory[x] / memory["float"]]
            for x in steps
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("photos", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--onnx", action="store_true", help="needs onnx and onnxruntime")
    parser.add_argument("--ann2snn", type=int, metavar="STEPS", help="the most that it may take")
    parser.add_argument("--train", action="store_true")
    arguments = parser.parse_args()

    torch.set_num_threads(arguments.threads)
    print(describe_machine())
    model = load_pretrained(arguments.model)
    paths = sorted(arguments.photos.rglob("*.[jJ][pP]*[gG]"))[: arguments.batch]
    if not paths:
        parser.error(f"there is no JPEG file under {arguments.photos}")
    images = torch.stack([model.preprocessing(path) for path in paths])
    size = lapis_snn.load(arguments.files[0]).preprocessing.shape[1:]
    images = nn.functional.interpolate(images, size, mode="bilinear", antialias=True)
    (train if arguments.train else simulate)(model, images, arguments)


if __name__ == "__main__":
    main()
