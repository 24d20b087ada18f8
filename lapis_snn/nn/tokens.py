"""Linear maps on tokens, with the batch norm that conversion folds away."""

from torch import Tensor, nn

from lapis_snn.nn.synapses import QuantizedLinear
from lapis_snn.nn.tokenwise import Tokenwise


class TokenNorm(Tokenwise, nn.BatchNorm1d):
    """Batch norm of the last axis, over all the others."""

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        if len(rows) > 1:
            return super().forward(rows).view(x.shape)
        # One token has no variance of its own.
        return nn.functional.batch_norm(
            rows, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        ).view(x.shape)


class Projection(nn.Module):
    """``[..., in_features] -> [..., out_features]``, normalised."""

    def __init__(self, in_features: int, out_features: int, weight_bits: int) -> None:
        super().__init__()
        self.linear = QuantizedLinear(in_features, out_features, False, weight_bits=weight_bits)
        self.norm = TokenNorm(out_features)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.linear(x))
