"""spikingjelly's Spikformer on CIFAR-10, with its own attention and with Lapis.

    python -m benchmarks.studies.spikformer --root data --attention own
    python -m benchmarks.studies.spikformer --root data --attention lapis

Both runs share their initial weights, batches and schedule. The last 5,000 training images are
held out for choosing settings; the test set is read once, after the last epoch.
"""

import argparse
from pathlib import Path

import torch
from spikingjelly.activation_based import functional, monitor, neuron
from spikingjelly.activation_based.model.spikformer import Spikformer, SpikformerConv2dBNLIF
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Subset

from lapis_snn.common.files import replacing
from lapis_snn.datasets import load_split

STEPS = 4
CHANNELS = 32
HELD_OUT = 5_000


class StillImageStem(nn.Module):
    """Turn ``[T, B, 3, 32, 32]`` copies of an image into 8 x 8 spiking tokens.

    Spikformer's own stem spikes at full resolution, which costs more than all the blocks. This
    one encodes the image once, in floats, and keeps the spiking positional encoding.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, 32, 4, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3, padding=1, bias=False),
            nn.MaxPool2d(2),
            nn.BatchNorm2d(64),
            nn.ReLU(),
            nn.Conv2d(64, channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
        )
        self.neuron = neuron.LIFNode(v_threshold=0.5, detach_reset=True, step_mode="m")
        self.positional_encoding = SpikformerConv2dBNLIF(channels, channels, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        image = (images[0] * 4 - 2).contiguous(memory_format=torch.channels_last)
        current = self.encoder(image).contiguous()
        spikes = self.neuron(current.expand(len(images), *current.shape))
        return spikes + self.positional_encoding(spikes)


def build(attention: str) -> Spikformer:
    """A Spikformer from ``[B, 3, 32, 32]`` in 0..1 to logits ``[T, B, 10]``.

    Args:
        attention: ``"own"`` or ``"lapis"``.
    """
    model = Spikformer(
        T=STEPS, num_classes=10, embed_dims=CHANNELS, num_heads=1, mlp_ratio=2, depths=2
    )
    model.patch_embed = StillImageStem(CHANNELS)
    if attention == "lapis":
        from lapis_snn.neurons.spikingjelly import replace_attention

        replace_attention(model)
    return model


def predict(model: Spikformer, images: Tensor) -> Tensor:
    functional.reset_net(model)
    return model(images).mean(0)


@torch.no_grad()
def evaluate(model: Spikformer, images: Dataset) -> tuple[float, dict[str, float]]:
    """Accuracy, and each layer's spikes per neuron and step, both in percent."""
    model.eval()
    rates = monitor.OutputMonitor(model, neuron.BaseNode, lambda spikes: spikes.mean().item())
    batches = DataLoader(images, batch_size=50)
    hits = torch.cat([predict(model, x).argmax(1) == labels for x, labels in batches])
    rates.remove_hooks()
    by_layer = {name: 100 * sum(rates[name]) / len(batches) for name in rates.monitored_layers}
    return 100 * hits.float().mean().item(), by_layer


def train(model: Spikformer, images: Dataset, held_out: Dataset, args: argparse.Namespace) -> None:
    order = torch.Generator()
    batches = DataLoader(images, batch_size=32, shuffle=True, drop_last=True, generator=order)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 6e-3, total_steps=args.epochs * len(batches), pct_start=0.1
    )
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    if args.checkpoint and args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)
    for epoch in range(schedule.last_epoch // len(batches), args.epochs):
        model.train()
        order.manual_seed(1000 * args.seed + epoch)
        for x, labels in batches:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(predict(model, x), labels)
            loss.backward()
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch + 1}: {evaluate(model, held_out)[0]:.2f}% held out", flush=True)
        if args.checkpoint:
            with replacing(args.checkpoint) as temporary, temporary.open("wb") as file:
                torch.save({name: part.state_dict() for name, part in parts.items()}, file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=Path("data"))
    parser.add_argument("--attention", choices=["own", "lapis"], default="lapis")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint", type=Path, help="saved each epoch, and resumed from")
    parser.add_argument("--weights", type=Path, help="where to save the final state_dict")
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    model = build(args.attention)
    images = load_split("cifar10", args.root, train=True)
    split = len(images) - HELD_OUT
    train(model, Subset(images, range(split)), Subset(images, range(split, len(images))), args)
    if args.weights:
        with replacing(args.weights) as temporary, temporary.open("wb") as file:
            torch.save(model.state_dict(), file)

    accuracy, rates = evaluate(model, load_split("cifar10", args.root, train=False))
    print(f"{args.attention} attention: {accuracy:.2f}% on the test set")
    for name, rate in rates.items():
        print(f"  {name} fires on {rate:.1f}% of steps")


if __name__ == "__main__":
    main()
