"""CIFAR-10 in memory, and the short training that the studies of small CNNs share."""

from pathlib import Path

import torch
from torch import Tensor, nn

from lapis_snn.datasets import load_split

BATCH = 64


def cifar(root: Path, train: bool) -> tuple[Tensor, Tensor]:
    """The images in an order drawn with a fixed seed, and their labels."""
    split = load_split("cifar10", root, train=train)
    order = torch.randperm(len(split), generator=torch.Generator().manual_seed(0))
    return torch.stack([split[index][0] for index in order.tolist()]), split.labels[order]


def train(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    epochs: int,
    *,
    batch: int = BATCH,
    decay: float = 0.05,
    shift: int = 0,
    smoothing: float = 0.0,
) -> None:
    """Each batch is mirrored by chance, and moved by up to ``shift`` pixels."""
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=decay)
    steps = epochs * (len(images) // batch + 1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 8e-3, total_steps=steps)
    for _ in range(epochs):
        for chosen in torch.randperm(len(images)).split(batch):
            x = images[chosen].flip(3) if torch.rand(()) < 0.5 else images[chosen]
            if shift:
                top, left = torch.randint(2 * shift + 1, (2,)).tolist()
                x = nn.functional.pad(x, [shift] * 4, "reflect")
                x = x[..., top : top + 32, left : left + 32]
            logits = model(x.contiguous(memory_format=torch.channels_last))
            optimiser.zero_grad()
            loss = nn.functional.cross_entropy(logits, labels[chosen], label_smoothing=smoothing)
            loss.backward()
            optimiser.step()
            schedule.step()
