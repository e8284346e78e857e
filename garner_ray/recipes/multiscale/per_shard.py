"""The multiscale recipe's tasks before and after training, each for one shard.

An encoder is linear before its PReLU, so `M·features` is computed once, before training. After training, each tower's
output is smoothed along streets and over the network, and the results are concatenated.
"""

import numpy as np
import pyarrow as pa

from garner_ray.arrays import Array, vector_column
from garner_ray.execution.tasks import task
from garner_ray.network import sharded
from garner_ray.network.diffusion import GraphRows
from garner_ray.network.matrices import row_means
from garner_ray.network.sharded import Features, Neighbours, ShardedGraph, shard_starts
from garner_ray.recipes.inputs import CityInputs
from garner_ray.recipes.multiscale.model import NETWORK, STREET, MultiscaleShape
from garner_ray.recipes.smoothing import smooth_shard, undirected_topology, write_matrix
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, Shards, StoredFile

ByTower = dict[str, Shards]
PHOTO_COMPONENTS = 128
# The strength of whitening, from 0 to 1. Without any, a few components, such as the weather, dominate the rest.
_WHITENING = 0.25
# The typical norm of a photo vector: several times the attributes', so that look-alike roads have a high cosine.
_PHOTO_NORM = 8
# The weight of a road's own photo vector in each view. Photos are sparse, so a plain mean would dilute it.
_OWN_PHOTO_SHARE = 0.5
_BASIS_SHARDS, _BASIS_ROADS = 16, 48_000


def model_shape(inputs: CityInputs) -> MultiscaleShape:
    return MultiscaleShape(len(inputs.vocabulary), min(inputs.image_dim, PHOTO_COMPONENTS), tuple(inputs.graphs))


def _photo_sample(city: CityStore, features: Features, limit: int) -> Array:
    """Return the photo vectors of at most `limit` roads, spread evenly over those that have photos."""
    assert features.pooled is not None
    shards = [shard for shard, file in enumerate(features.pooled) if file.rows]
    shards = shards[:: -(-len(shards) // _BASIS_SHARDS)]
    step = -(-sum(features.pooled[shard].rows for shard in shards) // limit)
    # A copy, or the slice would keep its whole shard in memory.
    return np.concatenate([features.appearance(city, shard)[1][::step].copy() for shard in shards])


def _photo_basis(cities: dict[CityStore, Features]) -> dict[str, Array]:
    """Return the mean and the lightly whitened principal components of the cities' photo vectors."""
    mean = np.mean([features.mean_vector(city) for city, features in cities.items()], axis=0)
    samples = [_photo_sample(city, features, _BASIS_ROADS // len(cities)) for city, features in cities.items()]
    sample = (np.concatenate(samples) - mean).astype(np.float64)
    variances, directions = np.linalg.eigh(sample.T @ sample / len(sample))
    variances, directions = variances[::-1][:PHOTO_COMPONENTS].clip(0), directions[:, ::-1][:, :PHOTO_COMPONENTS]
    # An eigenvector's sign is arbitrary, and must not depend on the machine.
    directions = directions * np.sign(directions[np.abs(directions).argmax(axis=0), np.arange(len(variances))])
    scales = np.maximum(variances, max(1e-6 * variances[0], 1e-12)) ** (-_WHITENING / 2)
    scales *= _PHOTO_NORM / np.sqrt(max((variances * scales**2).sum(), 1e-6))
    return {"photo_mean": mean, "photo_components": np.ascontiguousarray(directions * scales, dtype=np.float32)}


def _attribute_mean(city: CityStore, features: Features) -> Array:
    shards = range(len(features.attributes))
    total = sum(features.road_attributes(city, shard).sum(axis=0, dtype=np.float64) for shard in shards)
    return np.asarray(total / shard_starts(features.attributes)[-1], dtype=np.float32)


@task("fit_basis")
def fit_basis(stage: StageStore, features: Features, *, others: dict[str, Features]) -> Receipt:
    """Fit and store the mean of the attributes and the PCA of the photo vectors. They become part of the model."""
    cities = {stage.city: features} | {CityStore(stage.city.store, name): other for name, other in others.items()}
    basis = {"attribute_mean": np.mean([_attribute_mean(*city) for city in cities.items()], axis=0)}
    basis |= _photo_basis(cities) if features.pooled else {}
    return Receipt(tables={"basis": [stage.write_arrays("basis", **basis)]})


@task("reduce_shard")
def reduce_shard(stage: StageStore, shard: int, *, features: Features, basis_file: StoredFile) -> Receipt:
    """Store a shard's `[X, C]`, centred and with C reduced by PCA. Without photos, a road's C is 0: the mean."""
    basis = stage.city.read_arrays(basis_file)
    parts = [features.road_attributes(stage.city, shard) - basis["attribute_mean"]]
    if features.pooled:
        parts.append(np.zeros((len(parts[0]), basis["photo_components"].shape[1])))
        if features.pooled[shard].rows:
            rows, vectors = features.appearance(stage.city, shard)
            parts[1][rows] = (vectors - basis["photo_mean"]) @ basis["photo_components"]
    return Receipt(tables={"reduced": [write_matrix(stage, "reduced", np.hstack(parts))]})


@task("gather_rows")
def gather_rows(stage: StageStore, shard: int, *, inputs: CityInputs, reduced: Neighbours) -> Receipt:
    """Store, for each tower, every road's own features and then their mean over its neighbours in each view."""
    city, split = stage.city, len(inputs.vocabulary)
    graphs = [row_means(ShardedGraph(city, shards).shard(shard)) for shards in inputs.graphs.values()]
    means = sharded.propagate(graphs, shard_starts(inputs.roads), reduced.reader(city, shard))
    rows = np.stack([reduced.matrix.rows(city, shard), *means], axis=1)  # [road, 1 + view, feature]
    towers = {"attributes": rows[..., :split]}
    if inputs.features.pooled:
        towers["photos"] = (1 - _OWN_PHOTO_SHARE) * rows[..., split:] + _OWN_PHOTO_SHARE * rows[:, :1, split:]
    matrices = {f"{name}_rows": part.reshape(len(rows), -1) for name, part in towers.items()}
    return Receipt(tables={name: [write_matrix(stage, name, matrix)] for name, matrix in matrices.items()})


@task("mix_ranges")
def mix_ranges(
    stage: StageStore, shard: int, *, inputs: CityInputs, shape: MultiscaleShape, streets: Shards, encoded: ByTower
) -> Receipt:
    """Store a shard's embeddings: each tower's output, smoothed over each of its ranges, side by side."""
    city = stage.city
    graphs: dict[str, GraphRows] = {STREET: ShardedGraph(city, streets), NETWORK: undirected_topology(city, inputs)}
    parts = [
        smooth_shard(city, encoded[tower], shard, graphs[over], hops)
        for tower, ranges in shape.ranges.items()
        for over, hops in ranges.items()
    ]
    return Receipt(tables=stage.write_tables(embeddings=pa.table({"embedding": vector_column(np.hstack(parts))})))
