"""Fixed projections of pixels, scored by logistic regression, as in the LAPLEX paper.

python examples/laplex_projection.py --root data
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial

import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from lapis_snn.datasets import load_split
from lapis_snn.functional import laplex
from lapis_snn.nn import LaplexLinear

Data = tuple[Tensor, Tensor]


def principal_components(x: Tensor, size: int, fitted: int) -> Tensor:
    return x @ torch.pca_lowrank(x[:fitted], size)[2]


def gaussian(x: Tensor, size: int) -> Tensor:
    return x @ torch.randn(x.shape[1], size) / size**0.5


def count_sketch(x: Tensor, size: int) -> Tensor:
    return LaplexLinear.count_sketch(x.shape[1], size)(x)


def laplace_kernel(x: Tensor, size: int, temperature: float) -> Tensor:
    """Normal anchors on both sides, and a random sign for each input."""
    signs = torch.randint(2, x.shape[1:]) * 2 - 1
    return laplex(x * signs, torch.randn(size), torch.randn(x.shape[1]), temperature=temperature)


def pixels(root: str, train: bool, count: int) -> Data:
    split = load_split("cifar10", root, train=train)
    images = [split[index][0].flatten() for index in range(min(count, len(split)))]
    return torch.stack(images), split.labels[:count]


def accuracy(points: Tensor, labels: Tensor, test_labels: Tensor) -> float:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        classifier = LogisticRegression(max_iter=200).fit(points[: len(labels)], labels)
    return 100 * classifier.score(points[len(labels) :], test_labels)


@torch.no_grad()
def main() -> dict[tuple[str, int], float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", default="data", help="the folder that holds CIFAR-10")
    parser.add_argument("--images", type=int, default=10_000, help="to fit on, and to test on")
    parser.add_argument("--sizes", type=int, nargs="+", default=[25, 100])
    parser.add_argument("--draws", type=int, default=5)
    options = parser.parse_args()
    torch.manual_seed(0)

    (x, y), (test_x, test_y) = (pixels(options.root, x, options.images) for x in (True, False))
    x = torch.cat([x, test_x]) - x.mean(0)
    projections: dict[str, Callable[[Tensor, int], Tensor]] = {
        "PCA": partial(principal_components, fitted=len(y)),
        "Gaussian": gaussian,
        "CountSketch": count_sketch,
        **{f"LAPLEX at {t}": partial(laplace_kernel, temperature=t) for t in (0.01, 0.1, 1.0)},
    }
    results = {}
    print(f"{'projection':16}{'size':>5}{'test accuracy, %':>20}")
    for size in options.sizes:
        for name, project in projections.items():
            draws = (project(x, size) for _ in range(options.draws))
            scores = torch.tensor([accuracy(points, y, test_y) for points in draws])
            results[name, size] = scores.mean().item()
            error = scores.std() / len(scores) ** 0.5
            print(f"{name:16}{size:5}{scores.mean():13.1f} +- {error:.1f}", flush=True)
    return results


if __name__ == "__main__":
    results = main()
