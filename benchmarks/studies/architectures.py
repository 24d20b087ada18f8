"""The integer network and the SNN of widely used architectures, beside their float model.

    python -m benchmarks.studies.architectures CACHE [NAME ...] [--onnx]

The weights are random, the window is 63, and a batch holds four images of 224 pixels or four texts
of 128 tokens. Each network is converted once, and kept in the folder CACHE.
"""

import argparse
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import timm
import torch
import torchvision
from torch import Tensor, nn

import lapis_snn
from benchmarks.harness import describe_machine, print_table, race
from benchmarks.studies.networks import with_statistics
from benchmarks.studies.speed import onnx_int8
from lapis_snn.converters import freeze, quantize, to_snn
from lapis_snn.converters.passes import fit_attention
from lapis_snn.graph import IntegerNetwork

BATCH, SIDE, TOKENS = 4, 224, 128


class DistilBERT(nn.Module):
    def __init__(self) -> None:
        import transformers

        super().__init__()
        self.model = transformers.DistilBertForSequenceClassification(
            transformers.DistilBertConfig()
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens).logits


MODELS: dict[str, Callable[[], nn.Module]] = {
    "MobileNetV3-Small": torchvision.models.mobilenet_v3_small,
    "EfficientNet-B0": torchvision.models.efficientnet_b0,
    "ResNet-18": torchvision.models.resnet18,
    "ResNet-50": torchvision.models.resnet50,
    "ConvNeXt-T": partial(timm.create_model, "convnext_tiny", ls_init_value=0.5),
    "Swin-T": partial(timm.create_model, "swin_tiny_patch4_window7_224"),
    "DistilBERT": DistilBERT,
    "ViT-B": partial(timm.create_model, "vit_base_patch16_224"),
}
#: ResNet-18 is here for ONNX Runtime's sake. Two ResNets would count twice in the mean.
IN_THE_MEAN = [name for name in MODELS if name != "ResNet-18"]
WITH_ONNX = "ResNet-18", "ViT-B"


def prepared(name: str, cache: Path) -> tuple[nn.Module, IntegerNetwork, Tensor]:
    """The float model, its integer network, and a batch other than the one that calibrated it."""
    torch.manual_seed(0)
    shape = (2, BATCH, TOKENS) if name == "DistilBERT" else (2, BATCH, 3, SIDE, SIDE)
    calibration, x = torch.randint(30000, shape) if name == "DistilBERT" else torch.randn(shape)
    model, path = with_statistics(MODELS[name](), calibration), cache / f"{name}.safetensors"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        # Fitting attention closely takes minutes, and changes no layer's size or coding.
        with warnings.catch_warnings(), mock.patch.object(fit_attention, "_UPDATES", 1):
            warnings.filterwarnings("ignore", "quantize lost much")
            lapis_snn.save(freeze(quantize(model, [calibration])), path)
    return model, lapis_snn.load(path), x


def times_as_fast(name: str, cache: Path, onnx: bool) -> list[object]:
    model, integer_net, x = prepared(name, cache)
    networks = {"float": model, "integer": integer_net, "SNN": to_snn(integer_net)}
    if not torch.equal(networks["SNN"](x), integer_net(x)):
        raise SystemExit(f"the SNN of {name} differs from its integer network")
    if onnx and name in WITH_ONNX:
        networks["ONNX"] = onnx_int8(model, x)
    seconds = race({form: partial(run, x) for form, run in networks.items()}, rounds=5)
    floats = seconds.pop("float")
    ratios = [floats / seconds[x] if x in seconds else "" for x in ("integer", "SNN", "ONNX")]
    return [name, 1e3 * floats / BATCH, *ratios]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cache", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--onnx", action="store_true", help="needs onnx and onnxruntime")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(MODELS):
        parser.error(f"there is no network {min(unknown)!r}; choose from {', '.join(MODELS)}")

    torch.set_num_threads(arguments.threads)
    print(describe_machine())
    rows = {x: times_as_fast(x, arguments.cache, arguments.onnx) for x in arguments.names or MODELS}
    if rows.keys() >= set(IN_THE_MEAN):
        means = [statistics.geometric_mean(rows[x][at] for x in IN_THE_MEAN) for at in (2, 3)]
        rows[""] = ["Geometric mean, without ResNet-18", "", *means, ""]
    print_table(
        f"Times as fast as the float model, batch {BATCH}",
        ["Network", "Float, ms a sample", "Integer network", "SNN", "ONNX Runtime, int8"],
        list(rows.values()),
    )


if __name__ == "__main__":
    main()
