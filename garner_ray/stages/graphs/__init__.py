"""build-graphs: pools photos on roads, and builds the similarity and diffusion graphs."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

import pyarrow as pa
from pydantic import Field

from garner_ray.errors import GarnerError
from garner_ray.graphs.sharded import Features
from garner_ray.settings import Option, Section
from garner_ray.stages.declaration import AnyStage, Exports, Result, Run, Setup, Stage
from garner_ray.stages.images import IMAGES
from garner_ray.stages.roads import ROADS, Roads
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Receipt, Shards, StoredFile

Distance = Literal["euclidean", "cosine"]
EXACT_UP_TO = 150_000


class GraphSettings(Section):
    """The settings of the `build-graphs` stage: how photos match roads, and how similar roads are found."""

    radius_m: float = Field(default=50, gt=0, le=2000)
    """The matching radius: a photo belongs to every road within this many metres on the ground."""
    neighbours: int = Field(default=6, ge=1, le=256)
    """The k of the kNN similarity graph: how many similar roads each road receives edges from."""
    distance: Distance = "euclidean"
    """The distance between roads' vectors in the similarity graph."""
    similarity_graph: Literal["knn", "threshold"] = "knn"
    """The type of similarity graph. `threshold` links roads whose similarity, `1 / (1 + distance)`, is high enough."""
    threshold: float | None = Field(default=None, gt=0, le=1)
    """The least similarity in a `threshold` graph. By default, it gives about as many edges as the kNN graph has."""
    road_vectors: Annotated[str | None, Option(is_file=True)] = None
    """A Parquet table of `road_id` and `embedding` to use in place of photos: the paper's C, already pooled."""
    search: Literal["auto", "exact", "approximate"] = "auto"
    """The kNN method. `auto` is exact up to 150,000 distinct vectors. An approximate search records its recall."""
    index_mib: float = Field(default=256, gt=0)
    """The approximate size of the part of the FAISS index that one worker holds, in MiB."""


class Graphs(Result, frozen=True):
    """The similarity and diffusion graphs, and the photos that were matched to each road and pooled."""

    similarity: Shards
    diffusion: Shards
    matches: Shards | None = None
    pooled: Shards | None = None
    """The mean photo vector of each road that has photos. None for a city without photos."""
    pooled_mean: Shards | None = None
    image_dim: int = 0
    encoder: str | None = None
    encoder_id: str | None = None
    photos_unmatched: int = 0

    def features(self, roads: Roads) -> Features:
        """Return a reader of the paper's inputs: the attributes X of `roads`, and the pooled photo vectors C."""
        return Features(roads.attributes, self.pooled, self.pooled_mean[0] if self.pooled_mean else None)

    def without_photos(self) -> "Graphs":
        """Return the same two graphs, with nothing of the photos."""
        return Graphs(content_id=self.content_id, similarity=self.similarity, diffusion=self.diffusion)


def _matches(city: CityStore, result: Graphs) -> Iterator[pa.Table]:
    if result.matches is None:
        raise GarnerError(f"{city.name} was built with --no-images, so it has no matches.")
    return city.each_table(result.matches)


class BuildGraphs(Stage[GraphSettings, Graphs]):
    """The stage that pools photos on roads, and builds the similarity and diffusion graphs."""

    name = "graphs"
    command = "build-graphs"
    settings = GraphSettings
    result = Graphs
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

    def pool_by_weight(self, run: Run, prompts: StoredFile | None) -> Receipt:
        """Store each road's `weighted` mean photo in the run's stage. `prompts` detect unusable photos."""
        from garner_ray.stages.graphs.weighting import pool_by_weight

        radius_m = run.settings.of(self).radius_m
        return pool_by_weight(run.executor, run.result(ROADS), run.result(IMAGES), radius_m, prompts)

    def needs(self, setup: Setup) -> Sequence[AnyStage]:
        return [ROADS] if IMAGES.is_turned_off(setup) or setup.settings.of(self).road_vectors else [ROADS, IMAGES]

    def exports(self) -> Exports[Graphs]:
        return {"matches": _matches}


GRAPHS = BuildGraphs()
