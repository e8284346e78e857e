"""build-graphs: pools photos on roads, and builds the similarity and diffusion graphs."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

import pyarrow as pa
from pydantic import Field

from garner_ray.errors import GarnerError
from garner_ray.network.sharded import Features
from garner_ray.settings import Option, Section
from garner_ray.stages.declaration import AnyStage, Exports, Result, Run, Setup, Stage
from garner_ray.stages.images import IMAGES
from garner_ray.stages.roads import ROADS, Roads
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Receipt, Shards

Distance = Literal["euclidean", "cosine"]
EXACT_UP_TO = 150_000


class GraphSettings(Section):
    radius_m: float = Field(default=50, gt=0, le=2000)
    """A photo belongs to every road within this many true metres."""
    neighbours: int = Field(default=6, ge=1, le=256)
    """k: how many similar roads each road receives from."""
    distance: Distance = "euclidean"
    """How the similarity graph compares roads."""
    similarity_graph: Literal["knn", "threshold"] = "knn"
    """`threshold` keeps the pairs whose similarity, `1 / (1 + distance)`, is at least `threshold`."""
    threshold: float | None = Field(default=None, gt=0, le=1)
    """Unless set, the one that gives about as many edges as the kNN graph has."""
    road_vectors: Annotated[str | None, Option(is_file=True)] = None
    """A Parquet table of `road_id` and `embedding`: C, already pooled. No photos are used then."""
    search: Literal["auto", "exact", "approximate"] = "auto"
    """`auto` is exact up to 150,000 distinct vectors. An approximate search records its recall in the manifest."""
    index_mib: float = Field(default=256, gt=0)
    """About how much of the FAISS index one worker holds."""


class Graphs(Result, frozen=True):
    similarity: Shards
    diffusion: Shards
    matches: Shards | None = None
    pooled: Shards | None = None
    """None for a city without photos."""
    pooled_mean: Shards | None = None
    image_dim: int = 0
    encoder: str | None = None
    encoder_id: str | None = None
    photos_unmatched: int = 0

    def features(self, roads: Roads) -> Features:
        return Features(roads.attributes, self.pooled, self.pooled_mean[0] if self.pooled_mean else None)

    def without_photos(self) -> "Graphs":
        return Graphs(content_id=self.content_id, similarity=self.similarity, diffusion=self.diffusion)


def _matches(city: CityStore, result: Graphs) -> Iterator[pa.Table]:
    if result.matches is None:
        raise GarnerError(f"{city.name} was built with --no-images, so it has no matches.")
    return city.each_table(result.matches)


class BuildGraphs(Stage[GraphSettings, Graphs]):
    name, command, settings, result = "graphs", "build-graphs", GraphSettings, Graphs
    summary = "match photos to roads, and build the similarity and diffusion graphs"
    headline = (
        "{roads_with_photos:,} roads with photos",
        "{similarity_edges:,} similarity edges",
        "kNN recall {knn_recall:.3f}",
    )
    remarks = {"photos_unmatched": "photos near no road"}

    def run(self, run: Run) -> Receipt:
        from garner_ray.stages.graphs.work import build_graphs

        return build_graphs(run)

    def needs(self, setup: Setup) -> Sequence[AnyStage]:
        return [ROADS] if IMAGES.is_turned_off(setup) or setup.settings.of(self).road_vectors else [ROADS, IMAGES]

    def exports(self) -> Exports[Graphs]:
        return {"matches": _matches}


GRAPHS = BuildGraphs()
