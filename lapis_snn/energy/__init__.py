"""The energy of a network, as papers count it and in a fuller model, beside dense rivals."""

from lapis_snn.energy.estimation import estimate
from lapis_snn.energy.papers import Papers
from lapis_snn.energy.prices import PRICES, Prices
from lapis_snn.energy.report import Report
from lapis_snn.energy.tally import Tally

__all__ = ["PRICES", "Papers", "Prices", "Report", "Tally", "estimate"]
