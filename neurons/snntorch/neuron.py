"""An snntorch neuron that fires once."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from snntorch import Leaky
from torch import Tensor

from lapis_snn.hosts.neurons import spikes_of
from lapis_snn.hosts.spike_levels import check_binary
from lapis_snn.neurons import dynamics
from lapis_snn.neurons.snntorch.resetting import Resettable, enlist
from lapis_snn.neurons.snntorch.surrogates import opened
from lapis_snn.neurons.windows import checked_window, taken_after
from lapis_snn.ops.ttfs_lif import reference
from lapis_snn.ops.ttfs_lif.reference import Dynamics, Window


class TTFSLeaky(Resettable, Leaky):
    """A ``Leaky`` that fires at most once, until its membrane is reset.

    It equals ``Leaky`` until it fires. The membrane then holds the value that crossed the
    threshold, so ``mem`` alone tells which neurons are spent: zeroing it starts a new window,
    in whichever way you do that. ``reset_mechanism`` and ``reset_delay`` act after a spike, and
    so have no effect on a neuron that has fired.

    Args:
        beta: The membrane's decay in one step.
        threshold: The neuron fires when its membrane exceeds this.
        *host_args: The further arguments of ``Leaky``.
        multi_step: Take ``[T, ...]`` and return every step's spikes, with the last membrane.
            This equals T single steps, and is faster.
        window: Start from rest every so many steps, as if it were reset. The steps may come in
            pieces of any length. The neuron counts them, so it can serve only one layer.
        **host_kwargs: The further arguments of ``Leaky``.

    >>> neuron = TTFSLeaky(beta=0.5, multi_step=True)
    >>> spikes, mem = neuron(torch.tensor([1.5, 0.75, 0.25]).expand(4, 3))
    >>> spikes.T.int().tolist()
    [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0]]
    """

    window: int | None = None
    # With a window: the steps that it has had, the membrane after them, and whether that is all 0.
    _progress: tuple[int, Tensor, Tensor] | None = None

    def __init__(
        self,
        beta: float | Tensor,
        threshold: float | Tensor = 1.0,
        *host_args: Any,
        multi_step: bool = False,
        window: int | None = None,
        **host_kwargs: Any,
    ) -> None:
        super().__init__(beta, threshold, *host_args, **host_kwargs)
        check_binary(self.spike_grad, "a TTFSLeaky sends one spike")
        self._fire_once(multi_step, checked_window(window))

    def _fire_once(self, multi_step: bool, window: int | None) -> None:
        self.multi_step, self.window = multi_step, window
        self.reset_delay = True
        self.spike_grad: Callable[[Tensor], Tensor] = opened(self.spike_grad)
        enlist(self)

    def _init_mem(self) -> None:
        # No buffers: DistributedDataParallel would overwrite them with another process's state.
        self.mem = torch.zeros(0)
        self._mem_of_spent: Tensor | None = None

    def reset_mem(self) -> Tensor:
        """Start a new window, and return the membrane at rest."""
        self._mem_of_spent = self._progress = None
        return super().reset_mem()

    @property
    def _is_at_rest(self) -> bool:
        return self._mem_of_spent is None

    def forward(self, input_: Tensor, mem: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        if self.init_hidden and mem is not None:
            raise TypeError("a neuron with init_hidden=True keeps its own mem; pass only the input")
        currents = input_ if self.multi_step else input_[None]
        dynamics.check_steps(currents)
        mem, fired = self._state_for(currents.detach()[0], self.mem if mem is None else mem)
        run = self._run_through_host if self.inhibition or self.state_quant else self._run
        taken = self._steps_taken(mem)
        spikes, self.mem, fired, _ = dynamics.run_windows(
            run, currents, mem, fired, taken, self.window
        )
        if self.window:
            taken = taken_after(len(currents), taken, self.window)
            self._progress = taken, self.mem.detach(), ~self.mem.any()
        self._mem_of_spent = self.mem.detach().masked_fill(~fired, torch.nan)
        if not self.multi_step:
            spikes = spikes.squeeze(0)
        return spikes if self.init_hidden and not self.output else (spikes, self.mem)

    def _steps_taken(self, mem: Tensor) -> int:
        """Zeroing the membrane starts a new window. Zeros that the neuron computed do not."""
        if self._progress is None:
            return 0
        taken, computed, was_zero = self._progress
        return taken if mem.any() or (was_zero and mem.is_set_to(computed)) else 0

    def _state_for(self, x: Tensor, mem: Tensor) -> tuple[Tensor, Tensor]:
        """The membrane fitted to a step of input, and which of its neurons have fired."""
        dtype = dynamics.membrane_dtype(x)
        dynamics.check_fit("threshold", self.threshold, x)
        if mem.shape != x.shape:
            return torch.zeros_like(x, dtype=dtype), torch.zeros_like(x, dtype=torch.bool)
        mem = mem.to(x.device, dtype)
        fired = mem > self.threshold.clamp(min=0)
        if self.inhibition:  # The losers cross the threshold without firing.
            fired = torch.zeros_like(fired)
        # A threshold that is learned within a window may have risen past a held membrane.
        if self._mem_of_spent is not None and self._mem_of_spent.shape == mem.shape:
            fired = fired | (mem == self._mem_of_spent.to(mem))
        return mem, fired

    def _run(self, currents: Tensor, mem: Tensor, fired: Tensor) -> Window:
        # DistributedDataParallel rewrites buffers at every step, so the graph keeps copies.
        constants = Dynamics(
            charge=reference.SCALE,
            leak=self.beta.clamp(0, 1),
            threshold=self.threshold.clone(),
            surrogate=self.spike_grad,
            known_surrogate=getattr(self.spike_grad, "known", None),
        )
        found = dynamics.run(currents, mem, fired, constants)
        return found._replace(spikes=found.spikes * self.graded_spikes_factor.clone())

    def _run_through_host(self, currents: Tensor, mem: Tensor, fired: Tensor) -> Window:
        """Inhibition and quantised state are the host's code; it sees spent neurons at rest."""
        spikes = []
        for current in currents.unbind():
            self.mem = mem.masked_fill(fired, 0)
            spike = spikes_of(super().forward(current.masked_fill(fired, 0))).masked_fill(fired, 0)
            mem, fired = torch.where(fired, mem, self.mem), fired | (spike != 0)
            spikes.append(spike)
        return Window(torch.stack(spikes), mem, fired, None)

    def __getattr__(self, name: str) -> Any:
        # snntorch's AttributeMonitor calls this method directly, also for plain attributes.
        if name == "mem" and name in self.__dict__:
            return self.__dict__[name]
        # The exporter has no hook, and would write any subclass of Leaky as an ordinary LIF.
        if name == "beta" and not torch.compiler.is_compiling():
            caller = sys._getframe(1).f_globals.get("__name__")
            if caller == "snntorch.export_nir":
                raise ValueError(
                    "NIR has no neuron that fires once, so a TTFSLeaky cannot be exported; "
                    "save its state_dict, or train with Leaky for NIR"
                )
        return super().__getattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        """Copies keep the membrane's values, and leave behind a graph that could not be copied."""
        return super().__getstate__() | {"mem": self.mem.detach()}
