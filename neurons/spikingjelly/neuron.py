"""A spikingjelly neuron that fires once."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from spikingjelly.activation_based import surrogate
from spikingjelly.activation_based.neuron import BaseNode
from torch import Tensor, nn

from lapis_snn.hosts.spike_levels import check_binary
from lapis_snn.neurons import dynamics
from lapis_snn.neurons.windows import checked_window, taken_after
from lapis_snn.ops.ttfs_lif import reference
from lapis_snn.ops.ttfs_lif.reference import Dynamics, KnownSurrogate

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
        window: Start from rest every so many steps, as if ``reset_net`` were called. The steps
            may come in pieces of any length, and the memory ``steps_taken`` counts them.
        backend: Any of the host's names, which changes nothing: the neuron picks its own kernel.

    >>> neuron = TTFSLIFNode(step_mode="m")
    >>> neuron(torch.tensor([3.0, 1.5, 0.5]).expand(4, 3)).T.int().tolist()
    [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0]]
    """

    v: Tensor | float
    fired: Tensor | bool
    window: int | None = None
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
        window: int | None = None,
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
        self.window = checked_window(window)
        if self.window:
            self.register_memory("steps_taken", 0)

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
            + (f", window={self.window}" if self.window else "")
        )

    def single_step_forward(self, x: Tensor) -> Tensor:
        if FUNCTIONAL_HOST:
            return super().single_step_forward(x)
        return self._advance(x[None])[0].squeeze(0)

    def multi_step_forward(self, x_seq: Tensor) -> Tensor:
        window = x_seq.unflatten(0, (self._folded_steps, -1)) if self._folded_steps else x_seq
        spikes, trace = self._advance(window, self.store_v_seq)
        if self.store_v_seq:
            self.v_seq = trace
        return spikes.flatten(0, 1) if self._folded_steps else spikes

    def single_step_functional_forward(
        self, inputs: tuple[Tensor, ...], states: States
    ) -> tuple[tuple[Tensor], States]:
        spikes, _, states = self._run(inputs[0][None], states)
        return (spikes.squeeze(0),), states

    def multi_step_functional_forward(
        self, inputs: tuple[Tensor, ...], states: States
    ) -> tuple[tuple[Tensor], States]:
        spikes, _, states = self._run(inputs[0], states)
        return (spikes,), states

    def materialize_states(
        self, inputs: tuple[Tensor, ...], states: States, step_mode: str
    ) -> States:
        """Fit ``v`` and ``fired`` to the input. Whenever ``v`` starts afresh, the window does."""
        x = inputs[0][0] if step_mode == "m" else inputs[0]
        v, fired, *taken = states
        dtype = dynamics.membrane_dtype(x)
        if not isinstance(v, Tensor) or v.shape != x.shape:
            start = self.v_reset or 0.0 if isinstance(v, Tensor) else v
            v, fired, taken = torch.full_like(x, start, dtype=dtype), False, [0] * len(taken)
        if not isinstance(fired, Tensor) or fired.shape != x.shape:
            fired = torch.zeros_like(x, dtype=torch.bool)
        return v.to(x.device, dtype), fired.to(x.device, torch.bool), *taken

    def __getstate__(self) -> dict[str, Any]:
        """Copies keep the state's values, and leave behind a graph that could not be copied."""
        state = _detached(super().__getstate__())
        return state | {"_memories": _detached(self._memories)}

    def _advance(self, currents: Tensor, keep_trace: bool = False) -> tuple[Tensor, Tensor | None]:
        """Run on the neuron's own memories."""
        names = ("v", "fired", "steps_taken") if self.window else ("v", "fired")
        before = tuple(getattr(self, name) for name in names)
        spikes, trace, after = self._run(currents, before, keep_trace)
        for name, state in zip(names, after, strict=True):
            setattr(self, name, state)
        return spikes, trace

    def _run(
        self, currents: Tensor, states: States, keep_trace: bool = False
    ) -> tuple[Tensor, Tensor | None, States]:
        """The spikes, on request each step's membrane, and the states after the last step."""
        dynamics.check_steps(currents)
        v, fired, *counted = self.materialize_states((currents,), states, "m")
        taken = counted[0] if self.window else 0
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
        advance = partial(dynamics.run, dynamics=constants, keep_trace=keep_trace)
        spikes, v, fired, trace = dynamics.run_windows(
            advance, currents, v, fired, taken, self.window, constants.rest
        )
        counted = [taken_after(len(currents), taken, self.window)] if self.window else []
        return spikes, trace, (v, fired, *counted)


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
