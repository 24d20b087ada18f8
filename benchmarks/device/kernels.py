"""Each GPU kernel's time beside a peer's. On the CPU the batches are small, to try this code."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.attention import codes, normals, ours
from benchmarks.harness import race
from lapis_snn.functional import laplex
from lapis_snn.ops.integer.reference import exact_product
from lapis_snn.ops.laplex import scan
from lapis_snn.ops.quantizer import operator as quantizer
from lapis_snn.ops.quantizer import reference as plain_quantizer
from lapis_snn.ops.ttfs_lif import operator as neuron
from lapis_snn.ops.ttfs_lif import reference as plain_neuron

#: A function that gives one tensor, and its inputs.
Contender = tuple[Callable[..., Tensor], Sequence[Tensor]]
#: For a device, our contender and then the peers, by name.
Case = Callable[[str], dict[str, Contender]]

# Batch, heads, tokens, and the channels of q and of v.
ATTENTION_SHAPES = [
    (256, 6, 65, 64, 64),
    (256, 6, 65, 128, 64),
    (64, 12, 197, 64, 64),
    (1, 8, 4096, 32, 32),
]


def sized(size: int, device: str) -> int:
    return max(size // 256, 1) if device == "cpu" else size


def attention_case(shape: Sequence[int], device: str) -> dict[str, Contender]:
    batch, heads, tokens, channels, v_channels = shape
    axes = sized(batch, device), heads, min(tokens, 65) if device == "cpu" else tokens
    q, k, _ = codes((*axes, channels), device)
    floats = normals((*axes, v_channels), device)
    halves = [x.detach().bfloat16().requires_grad_() for x in floats]
    return {
        "ours": (ours, (q, k, floats[2])),
        "fused float32": (scaled_dot_product_attention, floats),
        "fused bfloat16": (scaled_dot_product_attention, halves),
    }


def neuron_case(device: str) -> dict[str, Contender]:
    def surrogate(excess: Tensor) -> Tensor:
        smooth = torch.sigmoid(4 * excess)
        return (excess >= 0) + (smooth - smooth.detach())

    def spikes(form: Callable[..., plain_neuron.Window], currents: Tensor) -> Tensor:
        at_rest = torch.zeros_like(currents[0])
        return form(currents, at_rest, at_rest.bool(), dynamics).spikes

    known = plain_neuron.KnownSurrogate(plain_neuron.SIGMOID, 4.0, True)
    dynamics = plain_neuron.Dynamics(plain_neuron.DECAY_INPUT, 2.0, 1.0, surrogate, known)
    inputs = normals((16, 128, sized(16384, device)), device)[:1]
    own = partial(neuron.ttfs_lif, backend="cpu" if device == "cpu" else "triton")
    forms = {"ours": own, "plain torch": plain_neuron.ttfs_lif}
    return {name: (partial(spikes, form), inputs) for name, form in forms.items()}


def quantizer_case(device: str) -> dict[str, Contender]:
    scales = torch.full((1536,), 0.1, device=device, requires_grad=True)
    grid = {"zero_point": torch.full_like(scales, 31).long(), "window": 63}
    inputs = normals((sized(256, device), 65, 1536), device)[0], scales
    forms = {"ours": quantizer, "plain torch": plain_quantizer}
    return {name: (partial(form.round_to_grid, **grid), inputs) for name, form in forms.items()}


def laplex_case(device: str) -> dict[str, Contender]:
    size = sized(2**20, device)
    x, (a, b, _) = normals((16, size), device)[0], normals((size,), device)
    plain = partial(scan.product, temperature=a.new_ones((), dtype=torch.float64))
    return {"ours": (laplex, (x, a, b)), "plain torch": (plain, (x, a, b))}


def integer_case(device: str) -> dict[str, Contender]:
    x = torch.randint(64, (sized(8192, device), 3072), dtype=torch.uint8, device=device)
    weights = torch.randint(-127, 128, (3072, sized(768, device)), dtype=torch.int8, device=device)
    return {
        "ours": (partial(exact_product, top=63), (x, weights)),
        "float64": (lambda x, weights: (x.double() @ weights.double()).long(), (x, weights)),
    }


CASES: dict[str, Case] = {
    **{f"attention {list(shape)}": partial(attention_case, shape) for shape in ATTENTION_SHAPES},
    "TTFS neuron [16, 128, 16384]": neuron_case,
    "quantiser [256, 65, 1536]": quantizer_case,
    "LAPLEX, 16 vectors of 2^20": laplex_case,
    "integer product [8192, 3072, 768]": integer_case,
}


def time_case(name: str, device: str) -> str:
    """Our time, and how many times as fast as each peer that is."""
    contenders, calls = CASES[name](device), 1 if device == "cpu" else 10
    passes = {"forward": False}
    if contenders["ours"][1][0].requires_grad:
        passes["with backward"] = True
    found = []
    for title, backward in passes.items():
        seconds = race({who: repeat(x, backward, calls) for who, x in contenders.items()})
        own = seconds.pop("ours")
        ratios = ", ".join(f"{taken / own:.2f} x {peer}" for peer, taken in seconds.items())
        found.append(f"{title} {1e3 * own / calls:.3g} ms ({ratios})")
    return "; ".join(found)


def repeat(contender: Contender, backward: bool, calls: int) -> Callable[[], None]:
    """``calls`` calls, and then one wait for the device."""
    function, inputs = contender
    d_out = torch.randn_like(function(*inputs)) if backward else None

    def run() -> None:
        for _ in range(calls):
            with torch.set_grad_enabled(backward):
                out = function(*inputs)
            if backward:
                torch.autograd.grad(out, inputs, d_out)
        if inputs[0].is_cuda:
            torch.cuda.synchronize(inputs[0].device)

    return run
