"""What a training run reads, in a form that is small enough to send to every worker."""

from dataclasses import dataclass, field
from typing import Any

from garner_ray.columns.named import Columns
from garner_ray.graphs.sharded import Features
from garner_ray.store.manifest import StoredFile

TAG_TARGETS = (
    "sidewalk", "lit", "parking", "paved", "cobbled", "cycleway", "turn_lanes", "lorry_route", "name", "ref",
    "wikidata", "bus_route", "road_route", "bicycle_route", "bus_lines",
    "commercial", "industrial", "residential", "institutional",
)  # fmt: skip
"""What pretraining reads from an OSM map for the network to predict. None of it is an input."""


@dataclass(frozen=True)
class CityInputs:
    """The stored files of one city's roads, graphs and inputs, and the facts that a model needs about them."""

    roads: list[StoredFile]
    features: Features
    graphs: dict[str, list[StoredFile]]
    """The shards of each view's graph, by the view's name."""
    reversed_topology: list[StoredFile]
    vocabulary: list[str]
    """The names of the columns of X, the road attributes."""
    image_dim: int
    encoder: str | None
    encoder_id: str | None
    columns: list[Columns] = field(default_factory=list)
    """The tables of input columns. Empty unless the recipe `reads_columns`."""
    tags: Columns | None = None
    """The roads' `TAG_TARGETS`, in pretraining."""

    @property
    def shards(self) -> range:
        """The numbers of the city's shards."""
        return range(len(self.features.attributes))

    @property
    def photo_vectors(self) -> Columns | None:
        """The mean photo vector of each road that has one, among the `columns`."""
        return next((part for part in self.columns if part.is_photos), None)

    @property
    def roads_with_photos(self) -> int:
        """How many roads have a photo vector among the `columns`."""
        return sum(file.rows for file in self.photo_vectors.shards) if self.photo_vectors else 0

    def card(self) -> dict[str, Any]:
        """Return the entries of the model card that describe these inputs."""
        photos = {"encoder": self.encoder, "encoder_id": self.encoder_id, "image_dim": self.image_dim}
        kinds = {"kinds": sorted({part.kind for part in self.columns})} if self.columns else {}
        return {"vocabulary": self.vocabulary, **photos, **kinds}
