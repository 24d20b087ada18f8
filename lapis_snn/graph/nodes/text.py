"""Token ids and their embeddings, which are in the membranes before the first window opens."""

from torch import Tensor

from lapis_snn.graph.cost import Activity, Cost, Work, signed_bits
from lapis_snn.graph.node import Wire
from lapis_snn.graph.nodes.shape import Move
from lapis_snn.nn.text import checked_tokens, rows_of


class Tokens(Move):
    """An input of whole numbers; see the layer of this name."""

    pads: bool

    def on_codes(self, x: Tensor) -> Tensor:
        return checked_tokens(x, self.shape, self.pads)


class Embed(Wire):
    """Each token sets its membranes to a row of ``table``; for ``padding``, see `Embedding`."""

    table: Tensor
    padding: int | None

    def on_codes(self, tokens: Tensor) -> Tensor:
        return self.table[rows_of(tokens, len(self.table), self.padding)].long()

    def cost(self, *inputs: Activity) -> Cost:
        return Cost([Work("table", self.neurons, signed_bits(self.bound), "read")])


class MaskedMean(Wire):
    """The mean over the tokens that are no ``padding``, in ``PARTS`` of the membranes' unit."""

    PARTS = 256
    padding: int

    def on_codes(self, membrane: Tensor, tokens: Tensor) -> Tensor:
        real = (tokens != self.padding)[..., None]
        return self.PARTS * (membrane * real).sum(1) // real.sum(1).clamp(min=1)

    def cost(self, *inputs: Activity) -> Cost:
        bits = signed_bits(self.bound)
        division = Work("multiplication", self.neurons, bits, "multiply")
        return Cost([Work("membrane", inputs[0].node.neurons, bits), division])
