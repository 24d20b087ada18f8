"""Named settings for training. A data set's name is also the name of its default recipe."""

from dataclasses import dataclass, replace

from lapis_snn.common.counts import check_count
from lapis_snn.converters.passes.dead_zones import check_sparsity
from lapis_snn.datasets.events.clock import check_lengths

# Adam's first step is ten times the rate, and must still be finite in float32.
_INFINITE = 1e37
OPTIMIZERS = ("muon", "adamw", "scaled-adamw")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What to train, and how.

    Attributes:
        model: A size of `lapis_vit`; the next four settings go to it too.
        image_size: The side that samples are brought to; None leaves it to the data set.
        frames: How many frames an event recording is cut into.
        encoding: Of a recording: ``"frames"``, or ``"first-spike"`` codes.
        frame_ms: For a `Stream`: the time between decisions. The input then shows the last
            ``input_ms`` in ``frames`` slices, and an epoch takes one moment of each recording.
        input_ms: None leaves it to the length of the recordings, as in `load_split`.
        memory_ms: Likewise, for how long a frame's logits count.
        batch_size: Over all processes together.
        micro_batch_size: Gradient accumulation: a process takes at most this many samples at
            once, and batch norm sees only those.
        activation_checkpointing: Keep only each block's input, and run it again for its gradient.
        optimizer: ``"adamw"``; ``"muon"``, which orthogonalises each weight matrix's update; or
            ``"scaled-adamw"``, whose rate is a share of each tensor's root mean square.
        learning_rate: The peak, reached after the share ``warmup`` of all steps; a cosine follows.
        mixup: Both parameters of the beta distribution that blends two samples; 0 turns it off.
        flip: Whether to mirror half of the samples. A mirrored gesture gets its mirrored label.
        shift: The largest shift, as a share of the side.
        zoom: The largest magnification.
        erase: The side of a blanked square, as a share of the sample's.
        averaging: The decay of a moving average of the weights, which becomes the result.
        drop: The share of spikes that is lost in training, as under `faults.inject`.
        jitter: The share that is moved by one step.
        layer_decay: AdamW's rate in the first layer, as a share of that in the last.
        float_epochs: Of a pretrained model, before its conversion: AdamW at the next rate.
        float_samples: The most that those epochs take.
        quantized_samples: The most that the epochs after its conversion take. If there is data
            enough, the float stage has seen none of them.
        distillation: The weight of the distance from a teacher, beside the labels' loss.
        sparsity: The share of multiply-accumulates whose input is silent, as in `distill`.
        spike_penalty: The weight of the share of neurons that fire, as in `distill`.
    """

    model: str = "tiny"
    window: int = 15
    weight_bits: int = 8
    patch: int | None = None
    normalize: str = "pow2"
    image_size: int | None = None
    frames: int = 16
    encoding: str = "frames"
    frame_ms: float | None = None
    input_ms: float | None = None
    memory_ms: float | None = None
    epochs: int = 4
    batch_size: int = 128
    micro_batch_size: int | None = None
    activation_checkpointing: bool = False
    optimizer: str = "muon"
    learning_rate: float = 0.01
    weight_decay: float = 0.05
    warmup: float = 0.05
    label_smoothing: float = 0.1
    mixup: float = 0.0
    flip: bool = False
    shift: float = 0.0
    zoom: float = 1.0
    erase: float = 0.0
    averaging: float = 0.0
    drop: float = 0.0
    jitter: float = 0.0
    layer_decay: float = 1.0
    float_epochs: int = 0
    float_learning_rate: float = 5e-5
    float_samples: int | None = None
    quantized_samples: int | None = None
    distillation: float = 0.0
    sparsity: float | None = None
    spike_penalty: float = 0.0

    def __post_init__(self) -> None:
        if self.optimizer not in OPTIMIZERS:
            raise ValueError(f"optimizer must be one of {OPTIMIZERS}, got {self.optimizer!r}")
        if not 0 < self.layer_decay <= 1:
            raise ValueError(f"layer_decay must be above 0 and at most 1, got {self.layer_decay}")
        check_sparsity(self.sparsity)
        check_lengths(frame_ms=self.frame_ms, input_ms=self.input_ms, memory_ms=self.memory_ms)
        for name in ("micro_batch_size", "float_samples", "quantized_samples"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        for names, low, high in (
            ("epochs batch_size zoom", 1, _INFINITE),
            ("learning_rate weight_decay mixup", 0, _INFINITE),
            ("warmup label_smoothing shift erase averaging drop jitter", 0, 1),
            ("float_epochs float_learning_rate distillation spike_penalty", 0, _INFINITE),
        ):
            for name in names.split():
                if not low <= getattr(self, name) < high:
                    limits = f"at least {low} and {'finite' if high > 1 else 'below 1'}"
                    raise ValueError(f"{name} must be {limits}, got {getattr(self, name)}")


_PHOTOGRAPHS = Recipe(flip=True, shift=1 / 16)
_PAPER_CIFAR = Recipe(
    model="base",
    weight_bits=6,
    epochs=300,
    optimizer="adamw",
    learning_rate=1e-3,
    mixup=0.5,
    flip=True,
    shift=1 / 8,
    zoom=1.25,
    erase=0.4,
    averaging=0.999,
)
_PUBLISHED_EVENTS = Recipe(
    model="small",
    epochs=200,
    batch_size=16,
    optimizer="adamw",
    learning_rate=1e-3,
    mixup=0.5,
    flip=True,
    shift=1 / 16,
)
_PRETRAINED = replace(
    _PHOTOGRAPHS,
    window=63,
    normalize="exact",
    epochs=1,
    batch_size=16,
    micro_batch_size=8,
    optimizer="scaled-adamw",
    learning_rate=0.001,
    layer_decay=0.3,
    float_epochs=1,
    float_learning_rate=1e-5,
    distillation=4.0,
)
_PRETRAINED_CIFAR = replace(
    _PRETRAINED,
    weight_bits=6,
    image_size=112,
    batch_size=32,
    micro_batch_size=None,
    float_learning_rate=4e-5,
    float_samples=16_000,
    quantized_samples=3_200,
)

RECIPES = {
    "digits": Recipe(epochs=20, batch_size=64, shift=1 / 8),
    "cifar10": _PHOTOGRAPHS,
    "cifar100": _PHOTOGRAPHS,
    "folder": replace(_PHOTOGRAPHS, epochs=20, batch_size=32),
    "nmnist": Recipe(epochs=15, batch_size=32, frames=4, shift=1 / 16),
    "recordings": Recipe(epochs=20, batch_size=32, frames=4, shift=1 / 16),
    "stream": Recipe(epochs=80, batch_size=32, frames=4, frame_ms=50, shift=1 / 16),
    "ncars": replace(_PHOTOGRAPHS, patch=8, frames=1, epochs=8, batch_size=64),
    "dvs-gesture": _PUBLISHED_EVENTS,
    "cifar10-dvs": replace(_PUBLISHED_EVENTS, epochs=100),
    "cifar10-small": Recipe(
        model="small",
        window=20,
        weight_bits=6,
        patch=8,
        epochs=30,
        batch_size=256,
        weight_decay=0.1,
        label_smoothing=0.2,
        flip=True,
        shift=1 / 8,
        erase=0.25,
    ),
    "cifar10-paper": _PAPER_CIFAR,
    "cifar100-paper": _PAPER_CIFAR,
    "imagenet-paper": replace(
        _PAPER_CIFAR,
        model="large",
        window=20,
        image_size=224,
        batch_size=1024,
        micro_batch_size=64,
        activation_checkpointing=True,
        zoom=2.5,
    ),
    "pretrained": _PRETRAINED,
    "cifar10-pretrained": _PRETRAINED_CIFAR,
    "cifar100-pretrained": _PRETRAINED_CIFAR,
}
