"""Export to NIR."""

from lapis_snn.converters.export.nir.graph import export_nir, nir_spikes

__all__ = ["export_nir", "nir_spikes"]
