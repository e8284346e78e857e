"""Stores each road's row in the three views. The encoders read means over neighbours, so those are taken only once."""

import numpy as np

from garner_ray.execution.tasks import task
from garner_ray.graphs.matrices import row_means
from garner_ray.graphs.sharded import Neighbours, ShardedGraph, propagate, shard_starts
from garner_ray.recipes.garner.features import Components
from garner_ray.recipes.garner.sampling import CHUNK_ROADS
from garner_ray.recipes.inputs import CityInputs
from garner_ray.recipes.parts import DIFFUSION, TOPOLOGY
from garner_ray.recipes.pretrained.blocks import CityNetwork, one_thread, read_blocks
from garner_ray.recipes.pretrained.rows import AROUND_HOPS, photo_confidence, write_chunks
from garner_ray.recipes.smoothing import smooth_shard, undirected_topology, write_matrix
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, Shards, StoredFile

_AROUND_COMPONENTS = 48


@task("reduce_roads")
@one_thread()
def reduce_roads(
    stage: StageStore,
    shard: tuple[int, tuple[StoredFile, StoredFile]],
    *,
    inputs: CityInputs,
    network: CityNetwork,
    basis: StoredFile,
) -> Receipt:
    """Store a shard's `blocks` for the embedding, and as `reduced` the matrix that the graphs then average."""
    city = stage.city
    number, files = shard
    components = Components(city.read_arrays(basis))
    blocks = read_blocks(city, network, files)
    of_map = components.of_map(blocks)
    photos = components.of_photos(city, inputs, number)
    confidence = photo_confidence(city, inputs, number)
    kept = {name: blocks[name] for name in ("photos", "coverage", "similar", "place")}
    kept |= {"components": of_map, "own_photos": photos}
    stored = stage.write_arrays("blocks", **{name: values.astype(np.float16) for name, values in kept.items()})
    reduced = np.hstack([components.to_encode(of_map), photos * confidence, confidence])
    return Receipt(tables={"blocks": [stored], "reduced": [write_matrix(stage, "reduced", reduced)]})


@task("take_views")
@one_thread()
def take_views(
    stage: StageStore, shard: int, *, inputs: CityInputs, matrix: Shards, neighbours: Neighbours, map_dim: int
) -> Receipt:
    """Store every road's `views`, and those of the roads to train on once more, shuffled into `chunks`."""
    city = stage.city
    own = neighbours.matrix.rows(city, shard)
    graphs = [row_means(ShardedGraph(city, shards).shard(shard)) for shards in inputs.graphs.values()]
    means = propagate(graphs, shard_starts(inputs.roads), neighbours.reader(city, shard))
    by_view = dict(zip(inputs.graphs, means, strict=True))
    # A road has only about three links, whose plain mean would say little of the road itself.
    by_view[TOPOLOGY] = (own + by_view[TOPOLOGY]) / 2
    views = {view: rows[:, :map_dim].astype(np.float16) for view, rows in by_view.items()}
    around = smooth_shard(city, matrix, shard, undirected_topology(city, inputs), [AROUND_HOPS])
    wider = {
        "photos_nearby": by_view[DIFFUSION][:, map_dim:],
        "photos_around": around[:, map_dim:],
        "map_around": around[:, :map_dim][:, :_AROUND_COMPONENTS],
    }
    stored = stage.write_arrays("views", **views, **{name: rows.astype(np.float16) for name, rows in wider.items()})

    confidence = own[:, -1]
    photos = own[:, map_dim:-1] / np.where(confidence > 0, confidence, 1)[:, None]
    weights = confidence if inputs.roads_with_photos else np.ones_like(confidence)
    training = views | {"photos": photos.astype(np.float16), "weights": weights}
    drawn = np.random.default_rng(shard).permutation(np.flatnonzero(weights))
    return Receipt(tables={"views": [stored], "chunks": write_chunks(stage, training, drawn, CHUNK_ROADS)})
