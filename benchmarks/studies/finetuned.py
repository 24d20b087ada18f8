"""Score the SNN of a fine-tuned model, and count its spikes and operations.

    python -m benchmarks.studies.finetuned score qnn.safetensors --data cifar10 --root data
    python -m benchmarks.studies.finetuned linear hf:facebook/dinov2-small pictures

``score`` prints one line of JSON. The integer network takes the whole test set, and `verify` holds
the SNN to it on the first images. ``linear`` scores a linear head on the float backbone.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from lapis_snn import energy, load
from lapis_snn.converters import freeze, load_pretrained, to_snn, verify
from lapis_snn.datasets import load_split
from lapis_snn.storage import container
from lapis_snn.training import evaluate
from lapis_snn.training.evaluation import batches, take
from lapis_snn.training.heads import Classifier, features_of, fit_head

SETTINGS = ("window", "normalize", "weight_bits", "sparsity", "float_epochs", "epochs")


def score(
    path: Path, data: str, root: str, device: str, verified: int = 500, counted: int = 32
) -> dict[str, Any]:
    qnn, run = load(path), container.read(path)[0]["run"]
    test = load_split(data, root, train=False, preprocessing=qnn.preprocessing)
    integer_net = freeze(qnn)
    snn = to_snn(integer_net).to(device)
    found = evaluate(integer_net.to(device), test)
    check = verify(integer_net, snn, batches(take(test, verified), room=8))
    total = energy.estimate(integer_net.cpu(), batches(take(test, counted))).total
    return {"data": data, **{name: run.get(name) for name in SETTINGS}} | {
        "accuracy": found.accuracy,
        "samples": found.samples,
        "verified": check.samples,
        "mismatches": check.mismatches,
        "neurons": total.neurons,
        "spikes": round(total.spikes),
        "synaptic_additions": round(total.operations["synaptic"]),
        "microjoules": round(total.picojoules / 1e6, 1),
        "dense_int8_microjoules": round(total.dense_picojoules["int8"] / 1e6, 1),
    }


def linear_head(name: str, root: str) -> float:
    model = Classifier(load_pretrained(name))
    split, test = (
        load_split("folder", root, train=part, preprocessing=model.preprocessing)
        for part in (True, False)
    )
    model.add_head(split.classes)
    fit_head(model.head, *features_of(model.backbone, split, progress=True))
    return evaluate(model, test).accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    scoring = commands.add_parser("score")
    scoring.add_argument("path", type=Path)
    scoring.add_argument("--data", required=True)
    scoring.add_argument("--root", required=True)
    scoring.add_argument("--device", default="cpu")
    linear = commands.add_parser("linear")
    linear.add_argument("model")
    linear.add_argument("root")
    args = parser.parse_args()
    if args.command == "score":
        print(json.dumps(score(args.path, args.data, args.root, args.device)))
    else:
        print(f"{linear_head(args.model, args.root):.2%}")


if __name__ == "__main__":
    main()
