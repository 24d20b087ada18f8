"""A spikingjelly neuron that fires once."""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from spikingjelly.activation_based import surrogate
from spikingjelly.activation_based.neuron import BaseNode
from torch import Tensor, nn

from lapis_snn.hosts.spike_levels import check_binary
from lapis_snn.neurons import dynamics
from lapis_snn.ops.ttfs_lif import reference
from lapis_snn.ops.ttfs_lif.reference import Dynamics, KnownSurrogate, Window

States = tuple[Any, ...]

# spikingjelly 2.0 runs a neuron through functions of its state; 0.0.0.0.14 does not.
FUNCTIONAL_HOST = hasattr(BaseNode, "single_step_functional_forward")
SURROGATE_SHAPES = {
    f"spikingjelly.{package}.surrogate.{name}": shape
    for package in ("activation_based", "clock_driven")
    for name, shape in (("Sigmoid", reference.SIGMOID), ("ATan", reference.ARCTAN))
}
BACKENDS = ("torch", "cupy", "triton", "lava")

logger = logging.getLogger("lapis_snn")


# The fused paths of LIFNode would skip a subclass's methods, so the base is BaseNode.
class TTFSLIFNode(BaseNode):
    """A ``LIFNode`` that fires at most once between two calls of ``reset_net``.

    It equals ``LIFNode`` up to and including its first spike. After that ``v`` holds its value,
    and the boolean memory ``fired`` keeps the neuron silent.

    Args:
        tau: The membrane's time constant in steps, above 1. This argument and all others
            before ``learn_tau`` are those of ``LIFNode``.
        learn_tau: Learn tau as ``ParametricLIFNode`` does, through ``1 / tau = sigmoid(w)``.
        learn_threshold: Make ``v_threshold`` a parameter.
        backend: Any of the host's names, which changes nothing: the neuron picks its own kernel.

    >>> neuron = TTFSLIFNode(step_mode="m")
    >>> neuron(torch.tensor([3.0, 1.5, 0.5]).expand(4, 3)).T.int().tolist()
    [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0]]
    """

    v: Tensor | float
    fired: Tensor | bool
    # Where a layer hands over [T * B, ...], `replace_neurons` has it tell T.
    _folded_steps: int | None = None

    def __init__(
        self,
        tau: float = 2.0,
        decay_input: bool = True,
        v_threshold: float = 1.0,
        v_reset: float | None = 0.0,
        surrogate_function: Callable[[Tensor], Tensor] | None = None,
        detach_reset: bool = False,
        step_mode: str = "s",
        *host_args: Any,
        learn_tau: bool = False,
        learn_threshold: bool = False,
        backend: str = "torch",
        **host_kwargs: Any,
    ) -> None:
        if host_args and isinstance(host_args[0], str):
            backend, host_args = host_args[0], host_args[1:]
            host_args = host_args if FUNCTIONAL_HOST else ("torch", *host_args)
        _check_backend(backend, step_mode)
        super().__init__(
            float(v_threshold),
            None if v_reset is None else float(v_reset),
            surrogate.Sigmoid() if surrogate_function is None else surrogate_function,
            detach_reset,
            step_mode,
            *host_args,
            **host_kwargs,
        )
        check_binary(self.surrogate_function, "a TTFSLIFNode sends one spike")
        self.decay_input = decay_input
        self.w = nn.Parameter(torch.zeros(())) if learn_tau else None
        self.tau = tau
        if learn_threshold:
            self.v_threshold = nn.Parameter(torch.tensor(float(v_threshold)))
        self.register_memory("fired", False)

    @property
    def tau(self) -> Tensor | float:
        """The membrane's time constant, in steps."""
        return self._tau if self.w is None else 1 + torch.exp(-self.w)

    @tau.setter
    def tau(self, tau: float) -> None:
        if not tau > 1 or (tau == math.inf and self.w is not None):
            raise ValueError(f"tau must be above 1, and finite if it is learned; got {tau}")
        self._tau = float(tau)
        if self.w is not None:
            nn.init.constant_(self.w, -math.log(tau - 1))

    def extra_repr(self) -> str:
        with torch.no_grad():
            tau, threshold = float(self.tau), float(self.v_threshold)
        return (
            f"tau={tau:g}, v_threshold={threshold:g}, v_reset={self.v_reset}, "
            f"detach_reset={self.detach_reset}, step_mode={self.step_mode}"
        )

    def single_step_forward(self, x: Tensor) -> Tensor:
        if FUNCTIONAL_HOST:
            return super().single_step_forward(x)
        spikes, self.v, self.fired, _ = self._run(x[None], (self.v, self.fired))
        return spikes.squeeze(0)

    def multi_step_forward(self, x_seq: Tensor) -> Tensor:
        window = x_seq.unflatten(0, (self._folded_steps, -1)) if self._folded_steps else x_seq
        spikes, self.v, self.fired, trace = self._run(
            window, (self.v, self.fired), self.store_v_seq
        )
        if self.store_v_seq:
            self.v_seq = trace
        return spikes.flatten(0, 1) if self._folded_steps else spikes

    def single_step_functional_forward(
        self, inputs: tuple[Tensor, ...], states: States
    ) -> tuple[tuple[Tensor], States]:
        window = self._run(inputs[0][None], states)
        return (window.spikes.squeeze(0),), (window.membrane, window.fired)

    def multi_step_functional_forward(
        self, inputs: tuple[Tensor, ...], states: States
    ) -> tuple[tuple[Tensor], States]:
        window = self._run(inputs[0], states)
        return (window.spikes,), (window.membrane, window.fired)

    def materialize_states(
        self, inputs: tuple[Tensor, ...], states: States, step_mode: str
    ) -> tuple[Tensor, Tensor]:
        """Fit ``v`` and ``fired`` to the input. Whenever ``v`` starts afresh, ``fired`` does."""
        x = inputs[0][0] if step_mode == "m" else inputs[0]
        v, fired = states
        dtype = dynamics.membrane_dtype(x)
        if not isinstance(v, Tensor) or v.shape != x.shape:
            start = self.v_reset or 0.0 if isinstance(v, Tensor) else v
            v, fired = torch.full_like(x, start, dtype=dtype), False
        if not isinstance(fired, Tensor) or fired.shape != x.shape:
            fired = torch.zeros_like(x, dtype=torch.bool)
        return v.to(x.device, dtype), fired.to(x.device, torch.bool)

    def __getstate__(self) -> dict[str, Any]:
        """Copies keep the state's values, and leave behind a graph that could not be copied."""
        state = _detached(super().__getstate__())
        return state | {"_memories": _detached(self._memories)}

    def _run(self, currents: Tensor, states: States, keep_trace: bool = False) -> Window:
        dynamics.check_steps(currents)
        v, fired = self.materialize_states((currents,), states, "m")
        constants = Dynamics(
            charge=reference.DECAY_INPUT if self.decay_input else reference.KEEP_INPUT,
            leak=self.tau,
            threshold=self.v_threshold,
            surrogate=self.surrogate_function,
            known_surrogate=_describe(self.surrogate_function),
            rest=self.v_reset or 0.0,
            reset=reference.SUBTRACT if self.v_reset is None else reference.TO_REST,
            detach_reset=self.detach_reset,
        )
        return dynamics.run(currents, v, fired, constants, keep_trace)


def _check_backend(backend: str, step_mode: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, got {backend!r}")
    if backend != "torch" and step_mode == "s":
        logger.warning(
            'this TTFSLIFNode takes one step a call; for a MultiStepLIFNode, pass step_mode="m"'
        )


def _describe(function: Any) -> KnownSurrogate | None:
    shape = SURROGATE_SHAPES.get(f"{type(function).__module__}.{type(function).__name__}")
    if shape is None or not function.spiking or isinstance(function.alpha, Tensor):
        return None
    return KnownSurrogate(shape, function.alpha, fires_at_threshold=True)


def _detached(values: dict[str, Any]) -> dict[str, Any]:
    return {name: x.detach() if isinstance(x, Tensor) else x for name, x in values.items()}
