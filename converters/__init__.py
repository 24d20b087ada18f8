"""Float network -> QNN -> integer network -> SNN -> Lava and NIR."""

from lapis_snn.converters.compare import compare
from lapis_snn.converters.comparison import Comparison
from lapis_snn.converters.export.lava.export import export_lava, load_lava, loihi_fit
from lapis_snn.converters.export.nir import export_nir, nir_spikes
from lapis_snn.converters.export.vectors import export_vectors
from lapis_snn.converters.freeze import freeze, to_snn
from lapis_snn.converters.from_brevitas import from_brevitas
from lapis_snn.converters.frontend.pretrained import load_pretrained
from lapis_snn.converters.quantize import quantize
from lapis_snn.converters.verify import Verification, verify

__all__ = [
    "Comparison",
    "Verification",
    "compare",
    "export_lava",
    "export_nir",
    "export_vectors",
    "freeze",
    "from_brevitas",
    "load_lava",
    "load_pretrained",
    "loihi_fit",
    "nir_spikes",
    "quantize",
    "to_snn",
    "verify",
]
