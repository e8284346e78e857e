"""build-graphs: pools each road's photos into C, the geographic configuration, and builds both graphs."""

import numpy as np

from garner_ray.execution.tasks import task
from garner_ray.graphs.diffusion import diffuse
from garner_ray.graphs.sharded import Features, ShardedGraph, graph_table
from garner_ray.stages.declaration import Run
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.graphs.knn import link_similar
from garner_ray.stages.graphs.pooling import pool_given_vectors, pool_photos
from garner_ray.stages.images import IMAGES
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, Shards, combine


@task("diffuse_shard")
def diffuse_shard(stage: StageStore, shard: int, *, reversed_topology: Shards) -> Receipt:
    """Store one shard's rows of the diffusion graph."""
    graph = ShardedGraph(stage.city, reversed_topology)
    rows = diffuse(graph, np.arange(graph.starts[shard], graph.starts[shard + 1]))
    return Receipt(tables=stage.write_tables(diffusion=graph_table(rows)), counts={"diffusion_edges": rows.nnz})


def build_graphs(run: Run) -> Receipt:
    """Run the stage: pool the photos, if there are any, and build the similarity and diffusion graphs."""
    executor = run.executor
    settings = run.settings.of(GRAPHS)
    roads = run.result(ROADS)
    pooled = Receipt()
    if settings.road_vectors:
        pooled = pool_given_vectors(executor, roads, settings.road_vectors, run.source_ids["road_vectors"])
    elif IMAGES in GRAPHS.needs(run):
        pooled = pool_photos(executor, roads, run.result(IMAGES), settings.radius_m)
    mean = pooled.file("pooled_mean") if pooled.tables else None
    similar = link_similar(executor, Features(roads.attributes, pooled.tables.get("pooled"), mean), settings)
    shards = range(len(roads.roads))
    diffused = executor.map("diffusing", diffuse_shard, shards, reversed_topology=roads.topology_reversed)
    return combine([pooled, similar, *diffused])
