"""Refusing to prune a causal block, which the choice of tokens would let see what comes later."""

import torch
from torch import Tensor, nn

from lapis_snn.hosts.neurons import spikes_of
from lapis_snn.hosts.running import isolated_eval
from lapis_snn.hosts.trials import noise, successful_trials
from lapis_snn.nn.layouts import from_tokens, to_tokens
from lapis_snn.nn.uncert.scores import Score

# So strong an input makes a block's neurons fire, however it has been trained.
_GAIN = 8.0
# That so many changes all go forwards is no chance.
_ENOUGH_TOKENS = 10


def check_not_causal(name: str, block: nn.Module, score: Score) -> None:
    is_causal_in_time = any(
        getattr(getattr(part, "lapis", None), "causal", False) for part in block.modules()
    )
    if is_causal_in_time and score != "random":
        raise ValueError(
            f"the attention in {name} is causal, but Uncert ranks tokens by their whole window, so "
            'a step would depend on later ones; use causal=False, or score="random"'
        )
    if _sees_only_earlier_tokens(block):
        raise ValueError(
            f"a token in {name} sees only those before it, but Uncert ranks all tokens together, "
            "so its output would depend on later ones; leave causal blocks out of blocks"
        )


def _sees_only_earlier_tokens(block: nn.Module) -> bool:
    """Change the tokens on one side of a cut, and watch those on the other."""
    trial, _ = next(successful_trials(block), (None, None))
    if trial is None:
        return False
    (window, *others), layout = trial.arguments, trial.layout
    tokens = _GAIN * to_tokens(window, layout)
    changed = _GAIN * noise(tokens.shape, tokens, seed=1)

    def run(first: Tensor, second: Tensor, cut: int) -> Tensor:
        x = torch.cat([first[:, :, :cut], second[:, :, cut:]], 2)
        with isolated_eval(block), torch.no_grad():
            output = block(from_tokens(x, layout, window.shape).contiguous(), *others)
        return to_tokens(spikes_of(output), layout)

    # Neurons that sum over many tokens may fire whatever they get, so some cuts are near an end.
    plain, cuts = run(tokens, tokens, 0), (trial.tokens // 2, 2, -2, 6, -6)
    if any((run(tokens, changed, cut) != plain)[:, :, :cut].any() for cut in cuts):
        return False
    moved = sum(
        int((run(changed, tokens, cut) != plain)[:, :, cut:].any(3).any(0).sum()) for cut in cuts
    )
    return moved >= _ENOUGH_TOKENS
