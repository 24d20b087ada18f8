"""Heads on DINOv2's features: the LAPLEX paper's, `LaplexLinear`, low-rank and dense ones.

python examples/laplex_head.py --root data    # needs transformers
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from lapis_snn.datasets import Split, load_split
from lapis_snn.functional import laplex
from lapis_snn.nn import LaplexLinear

Data = tuple[Tensor, Tensor]


class PaperHead(nn.Module):
    """``sum_r c_r K_r``: one weight a kernel and one temperature, with the authors' start."""

    def __init__(self, inputs: int, outputs: int, kernels: int) -> None:
        super().__init__()
        spread = 0.5 / (inputs * outputs) ** 0.25
        self.a = nn.Parameter(spread * torch.randn(kernels, outputs))
        self.b = nn.Parameter(spread * torch.randn(kernels, inputs))
        self.c = nn.Parameter(0.5 * torch.randn(kernels))
        self.log_temperature = nn.Parameter(torch.zeros(()))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        product = partial(laplex, x, temperature=self.log_temperature.exp())
        terms = zip(self.a, self.b, self.c, strict=True)
        return sum((c * product(a, b) for a, b, c in terms), self.bias)


def low_rank(inputs: int, outputs: int, rank: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs))


def heads(ranks: Sequence[int]) -> dict[str, Callable[[int, int], nn.Module]]:
    """Three heads of about one size for each rank; `LaplexLinear`'s kernels cost double."""
    makers: dict[str, Callable[[int, int], nn.Module]] = {"dense": nn.Linear}
    for rank in ranks:
        makers[f"the paper's, {rank} kernels"] = partial(PaperHead, kernels=rank)
        makers[f"LaplexLinear, {rank // 2} kernels"] = partial(LaplexLinear, kernels=rank // 2)
        makers[f"low rank, {rank}"] = partial(low_rank, rank=rank)
    return makers


@torch.no_grad()
def features(split: Split, count: int, side: int) -> Data:
    """The class tokens of the first ``count`` images, enlarged to ``side`` pixels."""
    from transformers import AutoModel

    backbone = AutoModel.from_pretrained("facebook/dinov2-small")
    mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    tokens = []
    for batch in torch.arange(min(count, len(split))).split(50):
        images = torch.stack([split[index][0] for index in batch.tolist()])
        images = nn.functional.interpolate(images, side, mode="bicubic")
        tokens.append(backbone((images - mean) / spread).pooler_output.clone())
    return torch.cat(tokens), split.labels[:count]


def fit(head: nn.Module, data: Data, rate: float, steps: int) -> nn.Module:
    inputs, labels = data
    optimiser = torch.optim.Adam(head.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for batch in torch.randint(len(labels), (steps, 128)):
        optimiser.zero_grad()
        logits = head(inputs[batch])
        nn.functional.cross_entropy(logits, labels[batch], label_smoothing=0.1).backward()
        optimiser.step()
        schedule.step()
    return head


@torch.no_grad()
def accuracy(head: nn.Module, data: Data) -> float:
    inputs, labels = data
    return 100 * (head(inputs).argmax(1) == labels).float().mean().item()


def compare(
    data: Data, test: Data, ranks: Sequence[int], rates: Sequence[float], steps: int
) -> dict[str, float]:
    """Each head's test accuracy, at the rate that does best on a tenth of the training data."""
    (x, y), held = data, len(data[0]) // 10
    mean, spread = x.mean(0), x.std()
    x, test = (x - mean) / spread, ((test[0] - mean) / spread, test[1])
    train, validation = (x[held:], y[held:]), (x[:held], y[:held])
    results = {}
    print(f"{'head':26}{'parameters':>11}{'rate':>8}{'test accuracy, %':>18}")
    for name, make in heads(ranks).items():
        fitted = {r: fit(make(x.shape[1], int(y.max()) + 1), train, r, steps) for r in rates}
        rate, head = max(fitted.items(), key=lambda entry: accuracy(entry[1], validation))
        results[name] = accuracy(head, test)
        size = sum(parameter.numel() for parameter in head.parameters())
        print(f"{name:26}{size:11,}{rate:8}{results[name]:18.1f}", flush=True)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", default="data", help="the folder that holds the data set")
    parser.add_argument("--dataset", default="cifar100", choices=["cifar10", "cifar100"])
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--test-images", type=int, default=2000)
    parser.add_argument("--pixels", type=int, default=84, help="a multiple of 14")
    parser.add_argument("--ranks", type=int, nargs="+", default=[4, 8, 16])
    parser.add_argument("--rates", type=float, nargs="+", default=[0.001, 0.003, 0.01, 0.03])
    parser.add_argument("--steps", type=int, default=700)
    options = parser.parse_args()

    data, test = (
        features(load_split(options.dataset, options.root, train=part), count, options.pixels)
        for part, count in ((True, options.images), (False, options.test_images))
    )
    torch.manual_seed(0)
    compare(data, test, options.ranks, options.rates, options.steps)
