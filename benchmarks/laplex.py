"""LAPLEX against dense matrices, the FFT and celerite2: ``python -m benchmarks.laplex``."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import peak_megabytes, print_table, race
from lapis_snn import functional as F
from lapis_snn.common.extras import require
from lapis_snn.nn import LaplexLinear

HEADER = ("Case", "Peer", "Peer, ms", "Ours, ms", "Times as fast")
Row = tuple[str, str, float, float, float]


def dense_kernel(a: Tensor, b: Tensor) -> Tensor:
    return (a[:, None] - b).abs().neg_().exp_()


def toeplitz_by_fft(size: int, spacing: float) -> Callable[[Tensor], Tensor]:
    """The product on a uniform grid, with the kernel's spectrum computed beforehand."""
    lags = torch.arange(2 * size, dtype=torch.float64)
    column = torch.exp(-spacing * torch.minimum(lags, 2 * size - lags))
    spectrum = torch.fft.rfft(column).real.float()
    return lambda x: torch.fft.irfft(torch.fft.rfft(x, 2 * size) * spectrum)[:size]


def celerite_product(anchors: Tensor, x: Tensor) -> Callable[[], Tensor]:
    """celerite2's two scans alone: sorting, casting and its matrices are left out of the time."""
    driver, terms = (require(f"celerite2.{name}", "dev") for name in ("driver", "terms"))
    times, y = anchors.double().numpy(), x.double().numpy()[:, None]
    c, _, u, v = terms.RealTerm(a=1.0, c=1.0).get_celerite_matrices(times, np.zeros_like(times))

    def product() -> Tensor:
        lower = driver.matmul_lower(times, c, u, v, y, y.copy())
        return torch.from_numpy(driver.matmul_upper(times, c, u, v, y, lower)[:, 0])

    return product


def error(result: Tensor, exact: Tensor) -> float:
    return ((result.double() - exact).norm() / exact.norm()).item()


def check_agreement(result: Tensor, expected: Tensor, peer: str) -> None:
    if not (found := error(result, expected)) < 1e-4:
        raise AssertionError(f"we differ from {peer} by {found:.1e}")


def row(case: str, peer: str, theirs: float, ours: float) -> Row:
    return case, peer, theirs * 1e3, ours * 1e3, theirs / ours


def against_dense(size: int) -> tuple[list[Row], list[tuple[str, float]]]:
    """Every call of ours meets new anchors, so that every call sorts."""
    x, grad = torch.randn(size), torch.randn(size)
    a, b = 10 * torch.randn(size), 10 * torch.randn(size)
    stored = dense_kernel(a, b)
    check_agreement(F.laplex(x, a, b), stored @ x, "the dense product")
    forward = race(
        {"dense": lambda: stored @ x, "ours": lambda: F.laplex(x, a.clone(), b.clone())}, rounds=15
    )
    stored = torch.empty(0)
    gradients: dict[str, Tensor] = {}

    def train(name: str, product: Callable[[Tensor, Tensor], Tensor]) -> Callable[[], None]:
        def step() -> None:
            anchors = [a.clone().requires_grad_(), b.clone().requires_grad_()]
            gradients[name] = torch.cat(torch.autograd.grad(product(*anchors), anchors, grad))

        return step

    dense = train("dense", lambda a, b: dense_kernel(a, b) @ x)
    ours = train("ours", lambda a, b: F.laplex(x, a, b))
    both = race({"dense": dense, "ours": ours}, rounds=2)
    check_agreement(gradients["ours"], gradients["dense"], "the dense gradients")
    case = f"{size:,}, forward and backward"
    speed = [
        row(f"{size:,}, forward, with the sort", "stored dense matrix", *forward.values()),
        row(f"{case}, with the sort", "building the dense kernel", *both.values()),
    ]
    return speed, [(f"{case}, dense", peak_megabytes(dense)), (case, peak_megabytes(ours))]


def against_structured(size: int) -> tuple[list[Row], list[tuple[str, float]]]:
    """One matrix for all three. The peers need its anchors in order; ours are shuffled."""
    spacing = 2**-10
    grid, x = torch.arange(size) * spacing, torch.randn(size)
    rows, columns = torch.randperm(size), torch.randperm(size)
    a, b, shuffled = grid[rows], grid[columns], x[columns]
    fft, celerite = toeplitz_by_fft(size, spacing), celerite_product(grid, x)
    check_agreement(F.laplex(shuffled, a, b), fft(x)[rows], "the FFT")
    check_agreement(F.laplex(shuffled, a, b), celerite()[rows], "celerite2")
    times = race(
        {
            "FFT": lambda: fft(x),
            "celerite2": celerite,
            "shuffled": lambda: F.laplex(shuffled, a, b),
            "ascending": lambda: F.laplex(x, grid, grid),
        }
    )

    def train() -> None:
        inputs = [tensor.clone().requires_grad_() for tensor in (shuffled, a, b)]
        torch.autograd.grad(F.laplex(*inputs), inputs, x)

    speed = [
        row(f"{size:,}, forward, unchanged {order} anchors", peer, times[peer], times[order])
        for order in ("shuffled", "ascending")
        for peer in ("FFT", "celerite2")
    ]
    return speed, [(f"{size:,}, forward and backward", peak_megabytes(train))]


def against_linear(features: int, batch: int = 128) -> Row:
    x = torch.randn(batch, features, requires_grad=True)
    ours, linear = LaplexLinear(features, features), torch.nn.Linear(features, features)
    with torch.no_grad():
        linear.load_state_dict({"weight": ours.to_dense(), "bias": ours.bias})
        check_agreement(ours(x), linear(x), "nn.Linear")

    def train(layer: torch.nn.Module) -> None:
        torch.autograd.grad(layer(x).sum(), [x, *layer.parameters()])

    def train_ours() -> None:
        ours.in_anchors.data.add_(1e-3)  # As after an optimiser's step, the sort is due again.
        train(ours)

    times = race({"linear": lambda: train(linear), "ours": train_ours}, rounds=2**15 // features)
    case = f"`LaplexLinear({features}, {features})`, batch {batch}, forward and backward"
    return row(case, "`nn.Linear`", *times.values())


def float32_errors(size: int) -> list[tuple[str, str, str, str]]:
    """Relative L2 error against the dense product in float64, which is built in strips."""
    x, spacing = torch.randn(size), 2**-8
    grid, a, b = torch.arange(size) * spacing, 10 * torch.randn(size), 10 * torch.randn(size)

    def dense(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return torch.cat([dense_kernel(strip, b) @ x for strip in a.split(64)])

    table = []
    for case, rows, columns, peer, theirs in (
        ("random", a, b, "dense", dense(x, a, b)),
        ("uniform grid", grid, grid, "FFT", toeplitz_by_fft(size, spacing)(x)),
    ):
        exact = dense(x.double(), rows.double(), columns.double())
        peer_error, our_error = error(theirs, exact), error(F.laplex(x, rows, columns), exact)
        if not our_error < peer_error:
            raise AssertionError(f"our error, {our_error:.1e}, is above {peer}'s, {peer_error:.1e}")
        table.append((case, peer, f"{peer_error:.1e}", f"{our_error:.1e}"))
    return table


def main() -> None:
    torch.manual_seed(0)
    dense_speed, dense_memory = against_dense(2**14)
    large_speed, large_memory = against_structured(2**20)
    layers = [against_linear(features) for features in (256, 1024, 4096)]
    print_table("LAPLEX, n = k, float32", HEADER, dense_speed + large_speed + layers)
    print_table("LAPLEX, peak memory", ("Case", "MB"), dense_memory + large_memory)
    print_table(
        "LAPLEX, relative error of float32 at 16,384",
        ("Anchors", "Peer", "Peer's error", "Our error"),
        float32_errors(2**14),
    )


if __name__ == "__main__":
    main()
