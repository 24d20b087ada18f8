"""A NIR graph as it grows."""

from types import ModuleType
from typing import Any


class Wiring:
    def __init__(self, nir: ModuleType) -> None:
        self._nir = nir
        self.nodes: dict[str, Any] = {}
        self.edges: list[tuple[str, str]] = []

    def add(self, name: str, node: Any, *sources: str) -> str:
        """Add a node that reads the sum of ``sources``, and give its key."""
        # Importers make Python names of these, and HDF5 would make folders of slashes.
        key = f"n{len(self.nodes)}_{''.join(c if c.isalnum() else '_' for c in name)}"
        self.nodes[key] = node
        self.edges += [(source, key) for source in sources]
        return key

    def graph(self, **metadata: Any) -> Any:
        return self._nir.NIRGraph(self.nodes, self.edges, metadata=metadata)
