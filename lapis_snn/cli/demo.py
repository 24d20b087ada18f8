"""Train a transformer on handwritten digits, convert it, and prove that nothing changed."""

import argparse
import dataclasses

import torch

from lapis_snn import plot, save
from lapis_snn.cli.options import Result, check_output, on_device, positive
from lapis_snn.cli.starting_models import new_model
from lapis_snn.converters import freeze, to_snn, verify
from lapis_snn.datasets import load_split
from lapis_snn.training import RECIPES, evaluate, train
from lapis_snn.training.evaluation import batches


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plot", metavar="FILE", help="draw one digit's spikes and attention")
    parser.add_argument("--out", metavar="FILE", help="save the SNN")
    parser.add_argument("--epochs", type=positive, default=RECIPES["digits"].epochs, metavar="N")


def run(args: argparse.Namespace) -> Result:
    picture = plot.check_picture_path(args.plot) if args.plot else None
    out = check_output(args.out) if args.out else None
    if picture and out and picture.resolve() == out.resolve():
        raise ValueError(f"--plot and --out both name {out}; choose two files")
    recipe = dataclasses.replace(RECIPES["digits"], epochs=args.epochs)
    qnn, digits = new_model("digits", None, recipe)
    # Layers this small gain little from threads, and on a busy machine would wait on them.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        train(qnn.to(args.device), digits, recipe, seed=args.seed, progress=True)
    finally:
        torch.set_num_threads(threads)

    integer_net = freeze(qnn)
    snn = to_snn(integer_net)
    networks: dict[str, torch.nn.Module] = {"qnn": qnn, "integer": integer_net, "snn": snn}
    held_out = load_split("digits", train=False)
    figures = {
        f"{name}_accuracy": evaluate(on_device(network, args.device), held_out).accuracy
        for name, network in networks.items()
    }
    found = verify(integer_net, snn, batches(held_out, title="verify"))
    lines = [
        f"Accuracy on {found.samples} held-out digits",
        f"  quantised network  {figures['qnn_accuracy']:.2%}",
        f"  integer network    {figures['integer_accuracy']:.2%}",
        f"  one-spike network  {figures['snn_accuracy']:.2%}",
        f"Spikes against integers: {found}",
    ]
    if out:
        save(snn, out)
        lines.append(f"Saved {out}")
    if picture:
        plot.write(plot.spikes_and_attention(snn, held_out[0][0]), picture)
        lines.append(f"Drew {picture}")
    figures |= {"mismatches": found.mismatches, "samples": found.samples}
    return Result(figures, "\n".join(lines), failed=not found)
