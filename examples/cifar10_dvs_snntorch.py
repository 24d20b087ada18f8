"""Train an snntorch network of fire-once neurons and Lapis attention on CIFAR10-DVS.

python examples/cifar10_dvs_snntorch.py ROOT [--download]
"""

import argparse

import tonic
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lapis_snn.datasets import CIFAR10DVS, DiskCache, RandomFlip, RandomShift, ToFrames
from lapis_snn.neurons.snntorch import LapisAttention, Sustain, TTFSLeaky, firing_report, reset

NEURONS = {"beta": 1.0, "threshold": 1.4}


class CifarNet(nn.Module):
    """Frames ``[T, B, 2, H, W]`` to logits. Each frame is one time step.

    A neuron that has fired misses the rest of its window, so the windows are short.
    """

    def __init__(self, window: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            stage(2, 16, window), stage(16, 32, window), stage(32, 64, window)
        )
        # The first stage reads frames, whose counts need no timing.
        self.stem[0][1] = nn.Identity()
        # In so short a window, attention learns faster from a softer start than the default.
        self.attention = LapisAttention(
            64, 2, TTFSLeaky, layout="TBCHW", tau=6.0, window=window, **NEURONS
        )
        self.sustain = Sustain(window)
        self.pool = nn.AdaptiveAvgPool2d(2)
        self.head = nn.Linear(64 * 2 * 2, len(CIFAR10DVS.classes))
        self.to(memory_format=torch.channels_last)

    def forward(self, frames: Tensor) -> Tensor:
        reset(self)
        spikes = self.stem(frames.float())
        codes = self.sustain(spikes + self.attention(spikes)).mean(0)
        return self.head(self.pool(codes).flatten(1))


class AllSteps(nn.Sequential):
    """Layers without state. A batch norm that saw one step at a time would level them all."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(0, 1)).unflatten(0, x.shape[:2])


def stage(inputs: int, outputs: int, window: int) -> nn.Sequential:
    return nn.Sequential(
        AllSteps(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)),
        Sustain(window),
        AllSteps(nn.MaxPool2d(2), nn.BatchNorm2d(outputs)),
        TTFSLeaky(**NEURONS, init_hidden=True, multi_step=True, window=window),
    )


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="the set's folder or its parent, in any layout")
    parser.add_argument("--download", action="store_true")
    parser.add_argument("--cache", default="frames-cache", help="where frames are kept")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--frames", type=int, default=16)
    parser.add_argument("--window", type=int, default=2, help="frames in which a neuron fires once")
    parser.add_argument("--size", type=int, default=64, help="side of a frame, up to 128")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args(words)


def load(args: argparse.Namespace) -> tuple[DataLoader, DataLoader]:
    to_frames = tonic.transforms.Compose(
        [
            tonic.transforms.Downsample(spatial_factor=args.size / 128),
            ToFrames((args.size, args.size, 2), args.frames, split_by="count"),
        ]
    )
    augment = tonic.transforms.Compose([RandomFlip(), RandomShift(args.size // 16)])
    training = DiskCache(
        CIFAR10DVS(args.root, True, to_frames, args.download), args.cache, transform=augment
    )
    test = DiskCache(CIFAR10DVS(args.root, False, to_frames), args.cache)
    time_first = tonic.collation.PadTensors(batch_first=False)
    batching = {"batch_size": 16, "collate_fn": time_first, "num_workers": args.workers}
    return DataLoader(training, shuffle=True, **batching), DataLoader(test, **batching)


def train(net: nn.Module, batches: DataLoader, args: argparse.Namespace) -> None:
    optimizer = torch.optim.AdamW(net.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(batches))
    for epoch in range(1, args.epochs + 1):
        total = 0.0
        for frames, labels in batches:
            logits = net(frames.to(args.device))
            loss = nn.functional.cross_entropy(logits, labels.to(args.device), label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(batches):.3f}")


@torch.no_grad()
def score(net: nn.Module, batches: DataLoader, args: argparse.Namespace) -> float:
    net.eval()
    right = torch.cat([net(x.to(args.device)).argmax(1).cpu() == labels for x, labels in batches])
    print(f"test accuracy {right.float().mean():.1%} on {len(right)} recordings")
    return right.float().mean().item()


if __name__ == "__main__":
    args = parse_arguments()
    training, test = load(args)
    net = CifarNet(args.window).to(args.device)
    train(net, training, args)
    accuracy = score(net, test, args)
    print(firing_report(net, test))
