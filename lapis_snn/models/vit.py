"""The Lapis vision transformer: no layer norm, GELU or softmax, so all of it can spike."""

import inspect
import math
from collections import OrderedDict
from dataclasses import dataclass, replace
from numbers import Real

import torch
from torch import Tensor, nn

from lapis_snn.common.counts import check_count
from lapis_snn.nn import (
    InputQuantizer,
    LapisAttention,
    LaplexLinear,
    QuantizedConv2d,
    QuantizedLinear,
    Quantizer,
)
from lapis_snn.nn.attention import DotProductAttention
from lapis_snn.nn.drop_path import DropPath
from lapis_snn.nn.network import Layer, Network
from lapis_snn.nn.signature import Signature
from lapis_snn.nn.tokens import Projection
from lapis_snn.nn.wiring import Add, Mean, Offset, Permute, Reshape

# dim, blocks, heads, hidden width, and convolutions a stem stage (0: one patch embedding)
SIZES = {
    "tiny": (64, 2, 2, 128, 1),
    "small": (160, 2, 5, 320, 2),
    "base": (384, 4, 12, 1536, 2),
    "large": (1024, 24, 16, 4096, 0),
}
_LARGEST_GRID = 14
_NARROWEST_STAGE = 16
_BRANCH_GAIN = 0.3
_ADD = Add()
_ATTENTION = {"lapis": LapisAttention, "dot": DotProductAttention, "none": LapisAttention}


@dataclass(frozen=True)
class Architecture:
    """All that is needed to rebuild a model. Saved files hold this, not a size's name."""

    image_size: tuple[int, int]
    channels: int
    classes: int
    dim: int
    blocks: int
    heads: int
    hidden: int
    stage_depth: int
    halvings: int
    window: int
    weight_bits: int
    normalize: str
    head: str
    drop_path: float = 0.0
    attention: str = "lapis"

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of tokens."""
        rows, columns = (math.ceil(side / 2**self.halvings) for side in self.image_size)
        return rows, columns


class Block(nn.Module):
    """Attention and an MLP, each added to the residual stream ``[B, N, dim]``."""

    def __init__(self, plan: Architecture, drop_path: float = 0.0) -> None:
        super().__init__()
        self.attention = _ATTENTION[plan.attention](
            plan.dim,
            plan.heads,
            window=plan.window,
            normalize=plan.normalize,
            weight_bits=plan.weight_bits,
            signed=False,
        )
        contract = Projection(plan.hidden, plan.dim, plan.weight_bits)
        self.mlp = _named(
            input_codes=Quantizer(plan.window),
            expand=Projection(plan.dim, plan.hidden, plan.weight_bits),
            hidden_codes=Quantizer(plan.window),
            contract=contract,
        )
        # Nothing normalises the stream, so its growth with depth must start small.
        for last in (self.attention.output, contract):
            nn.init.constant_(last.norm.weight, _BRANCH_GAIN * math.sqrt(2 / plan.blocks))
        if plan.attention == "none":
            # It was built all the same, so that one seed gives every control the same weights.
            del self.attention
        self.drop_path = DropPath(drop_path) if drop_path else None

    @property
    def branches(self) -> list[str]:
        return [name for name in ("attention", "mlp") if hasattr(self, name)]

    def forward(self, stream: Tensor) -> Tensor:
        for name in self.branches:
            branch = getattr(self, name)(stream)
            stream = stream + (self.drop_path(branch) if self.drop_path else branch)
        return stream


class LapisViT(Network[Layer]):
    """Images ``[B, C, H, W]`` to logits ``[B, classes]``. Build one with `lapis_vit`."""

    signature = Signature({"": "input"}, "head")

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        plan = self._architecture = architecture
        tokens = math.prod(plan.grid)
        self.input = InputQuantizer((plan.channels, *plan.image_size), plan.window)
        self.stem = _convolutional_stem(plan) if plan.stage_depth else _patch_stem(plan)
        # Pooling and batch norm are several times as fast with channels last.
        self.stem.to(memory_format=torch.channels_last)
        self.tokens = _named(
            channels_last=Permute((0, 2, 3, 1)),
            flatten=Reshape((tokens, plan.dim)),
            position=Offset((tokens, plan.dim)),
        )
        last = plan.blocks - 1
        rates = (plan.drop_path * (at / last if last else 1) for at in range(plan.blocks))
        self.blocks = nn.Sequential(*(Block(plan, rate) for rate in rates))
        self.output_codes = Quantizer(plan.window)
        self.pool = Mean([1])
        self.head = _head(plan)

    @property
    def architecture(self) -> Architecture:
        """With the window that it has now, which `distill` may have shortened."""
        window = getattr(self.output_codes, "window", self._architecture.window)
        return replace(self._architecture, window=window)

    @property
    def own_layers(self) -> list[Layer]:
        if "forward" not in inspect.unwrap(type(self).forward).__code__.co_names:
            raise ValueError(
                f"the layers of {type(self).__name__} are unknown, as it has a forward of its own; "
                "let that call super().forward, or wrap a lapis_vit in your module"
            )
        layers = [Layer("input", self.input, ())]
        for name in ("stem", "tokens", "blocks", "output_codes", "pool", "head"):
            _append(layers, name, getattr(self, name))
        return layers

    @property
    def runs_its_layers(self) -> bool:
        """Only where it must: hooks on whole blocks want those to be called."""
        return bool(self._pass or self._layer_hooks)

    def forward(self, images: Tensor) -> Tensor:  # type: ignore[override]
        if self.runs_its_layers:
            return super().forward(images)
        stream = self.blocks(self.tokens(self.stem(self.input(images))))
        return self.head(self.pool(self.output_codes(stream)))

    def count_logits(self) -> int:
        return self.architecture.classes

    def replace_head(self, classes: int) -> None:
        """Put an untrained head for ``classes`` in place, to fine-tune on another task."""
        self._architecture = replace(self.architecture, classes=check_count("classes", classes))
        self.head = _head(self.architecture).to(self.output_codes.log_step)
        self.class_names = None


def lapis_vit(
    size: str,
    *,
    image_size: int | tuple[int, int],
    channels: int,
    classes: int,
    window: int = 15,
    weight_bits: int = 8,
    patch: int | None = None,
    normalize: str = "pow2",
    head: str = "linear",
    depth: int | None = None,
    dim: int | None = None,
    heads: int | None = None,
    drop_path: float = 0.0,
    attention: str = "lapis",
) -> LapisViT:
    """Build a quantised Lapis vision transformer, ready to train and then to convert.

    Args:
        size: ``"tiny"``, ``"small"``, ``"base"``, or ``"large"``, which has ViT-L/16's shape.
        image_size: A side, or ``(height, width)``.
        channels: Of the input. Event frames enter as ``2 * frames`` channels.
        classes: Number of logits.
        window: The largest code, and the number of time steps after conversion.
        weight_bits: 2 to 8.
        patch: The side of a token in pixels, a power of two. By default the smallest from 2 up
            that gives at most 14 x 14 tokens.
        normalize: Of attention, ``"pow2"`` or ``"exact"``.
        head: ``"linear"``, or ``"laplex"`` for a `LaplexLinear`.
        depth: The number of blocks, if it is not the size's.
        dim: Likewise, the channels of a token. The MLP's width keeps its ratio to them.
        heads: Likewise, the heads of attention, which must divide ``dim``.
        drop_path: The share of samples for which training leaves out a branch of the last block.
            It falls evenly to 0 in the first.
        attention: ``"lapis"``, or a control: ``"dot"`` (softmax attention) or ``"none"``.

    >>> model = lapis_vit("tiny", image_size=32, channels=3, classes=10)
    >>> model(torch.rand(2, 3, 32, 32)).shape
    torch.Size([2, 10])
    """
    if size not in SIZES:
        raise ValueError(f"size must be one of {', '.join(SIZES)}; got {size!r}")
    if head not in ("linear", "laplex"):
        raise ValueError(f"head must be 'linear' or 'laplex', got {head!r}")
    if attention not in tuple(_ATTENTION):
        raise ValueError(f"attention must be one of {', '.join(_ATTENTION)}; got {attention!r}")
    if not (isinstance(drop_path, Real) and 0 <= drop_path < 1):
        raise ValueError(f"drop_path must be a share of at least 0 and below 1, got {drop_path!r}")
    own_dim, own_depth, own_heads, own_hidden, stage_depth = SIZES[size]
    dim = own_dim if dim is None else check_count("dim", dim)
    sides = tuple(image_size) if isinstance(image_size, tuple | list) else (image_size, image_size)
    if len(sides) != 2:
        raise ValueError(f"image_size must be a side or (height, width), got {image_size!r}")
    height, width = (check_count("image_size", side) for side in sides)
    if patch is None:
        halvings = max(1, math.ceil(math.log2(max(height, width) / _LARGEST_GRID)))
    elif patch in (2, 4, 8, 16, 32, 64):
        halvings = int(math.log2(patch))
    else:
        raise ValueError(f"patch must be a power of two in 2..64, got {patch!r}")
    plan = Architecture(
        (height, width),
        check_count("channels", channels),
        check_count("classes", classes),
        dim,
        own_depth if depth is None else check_count("depth", depth),
        own_heads if heads is None else check_count("heads", heads),
        dim * own_hidden // own_dim,
        stage_depth,
        halvings,
        check_count("window", window),
        check_count("weight_bits", weight_bits),
        normalize,
        head,
        float(drop_path),
        attention,
    )
    return LapisViT(plan)


def _append(layers: list[Layer], name: str, module: nn.Module) -> None:
    """List what ``module`` does to the last layer's output, by the names that tracing gives."""
    last = layers[-1].name
    if type(module) is Block:
        for branch, again in zip(module.branches, ("", "_2"), strict=False):
            _append(layers, f"{name}.{branch}", getattr(module, branch))
            if module.drop_path:
                _append(layers, f"{name}.drop_path{again}", module.drop_path)
            layers.append(Layer(f"{name}.add{again}", _ADD, (last, layers[-1].name)))
            last = layers[-1].name
    elif type(module) in (nn.Sequential, Projection) and name != "head":
        for key, child in module._modules.items():
            _append(layers, f"{name}.{key}", child)  # type: ignore[arg-type]
    else:
        layers.append(Layer(name, module, (last,)))


def _head(plan: Architecture) -> nn.Module:
    if plan.head == "laplex":
        return LaplexLinear(plan.dim, plan.classes)
    return QuantizedLinear(plan.dim, plan.classes, weight_bits=plan.weight_bits)


def _convolutional_stem(plan: Architecture) -> nn.Sequential:
    stages: dict[str, nn.Module] = {}
    width = plan.channels
    for stage in range(plan.halvings):
        for layer in range(plan.stage_depth - 1 if stage else 0):
            stages[f"stage{stage}_{layer}"] = _convolution(
                plan, width, width, codes=Quantizer(plan.window)
            )
        wider = max(_NARROWEST_STAGE, plan.dim >> (plan.halvings - 1 - stage))
        # Rounding commutes with the maximum, and after it has a quarter of the work.
        stages[f"stage{stage}"] = _convolution(
            plan, width, wider, pool=nn.MaxPool2d(2, ceil_mode=True), codes=Quantizer(plan.window)
        )
        width = wider
    return _named(**stages, embed=_convolution(plan, width, plan.dim))


def _patch_stem(plan: Architecture) -> nn.Sequential:
    patch = 2**plan.halvings
    height, width = plan.image_size
    return _convolution(plan, plan.channels, plan.dim, patch, (-height % patch, -width % patch))


def _convolution(
    plan: Architecture,
    inputs: int,
    outputs: int,
    patch: int | None = None,
    missing: tuple[int, int] = (2, 2),
    **then: nn.Module,
) -> nn.Sequential:
    """A 3 x 3 convolution or one over patches, padded by the ``missing`` rows and columns."""
    padding = (math.ceil(missing[0] / 2), math.ceil(missing[1] / 2))
    conv = QuantizedConv2d(
        inputs, outputs, patch or 3, patch or 1, padding, bias=False, weight_bits=plan.weight_bits
    )
    return _named(conv=conv, norm=nn.BatchNorm2d(outputs), **then)


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))
