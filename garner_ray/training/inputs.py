"""What a training run reads, in a form that is small enough to send to every worker."""

from dataclasses import dataclass
from typing import Any

from garner_ray.graphs.features import Features
from garner_ray.store.manifest import Receipt, StoredFile


@dataclass(frozen=True)
class CityInputs:
    roads: list[StoredFile]
    features: Features
    graphs: dict[str, list[StoredFile]]
    reversed_topology: list[StoredFile]
    vocabulary: list[str]
    image_dim: int
    encoder: str | None
    encoder_id: str | None

    @property
    def shards(self) -> range:
        return range(len(self.features.attributes))

    def card(self) -> dict[str, Any]:
        """What a model records of its inputs."""
        names = ("vocabulary", "encoder", "encoder_id", "image_dim")
        return {name: getattr(self, name) for name in names}

    @classmethod
    def of(cls, roads: Receipt, graphs: Receipt, ablation: str) -> "CityInputs":
        views = ["topology", "diffusion", *([] if "aug" in ablation else ["similarity"])]
        photos = Receipt() if "svi" in ablation else graphs
        return cls(
            roads=roads.tables["roads"],
            features=Features.of(roads, photos),
            graphs={view: (roads.tables | graphs.tables)[view] for view in views},
            reversed_topology=roads.tables["topology_reversed"],
            vocabulary=list(roads.facts["vocabulary"]),
            image_dim=int(photos.counts.get("image_dim", 0)),
            encoder=photos.facts.get("encoder"),
            encoder_id=photos.facts.get("encoder_id"),
        )
