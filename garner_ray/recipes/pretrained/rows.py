"""Turns a shard's input columns into the arrays that the network and the projection read."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from garner_ray.arrays import Array
from garner_ray.execution.tasks import task
from garner_ray.geo.lines import EARTH, road_lines
from garner_ray.geo.nearby import to_ecef
from garner_ray.graphs.sharded import Neighbours, ShardedGraph, shard_starts
from garner_ray.recipes.inputs import TAG_TARGETS, CityInputs
from garner_ray.recipes.parts import is_held_out
from garner_ray.recipes.pretrained import NETWORK_KINDS, NETWORK_PREFIX, objectives
from garner_ray.recipes.pretrained.network import NetworkShape
from garner_ray.recipes.scaling import Scaling
from garner_ray.recipes.smoothing import StoredMatrix, similar_means, smooth_shard, undirected_topology, write_matrix
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, Shards, StoredFile

NEAR_HOPS = 2
STREET_HOPS = 8
AROUND_HOPS = 12
MAX_SAMPLED_ROADS = 64_000
CHUNK_ROADS = 1024
# A road's own photos count as much as the guess from its surroundings when their weights add up to this.
PHOTO_PRIOR = 0.5
# Keeps the guess near the city's mean where few of the surrounding roads have photos.
_GUESS_PRIOR = 0.3
_WORD_BUCKETS = 128


def kind_of(key: str) -> str:
    """Return the kind of an input, given its key in a scaling: `attributes` for `road/attributes.lanes`."""
    return key.partition("/")[2].partition(".")[0]


@dataclass(frozen=True)
class Scalings:
    """The scaling of every input, split by what reads the input."""

    network: Scaling
    map: Scaling
    """The map's inputs that the network does not know, such as a road class that none of its cities had."""
    own: Scaling
    """The user's layers and columns."""
    photos: Scaling

    @classmethod
    def of(cls, basis: dict[str, Array]) -> "Scalings":
        """Split the tensors of a basis by their keys."""
        parts: dict[str, dict[str, Array]] = {"network": {}, "map": {}, "own": {}, "photos": {}}
        for key, values in basis.items():
            kind = kind_of(key)
            if key.startswith(NETWORK_PREFIX):
                parts["network"][key.removeprefix(NETWORK_PREFIX)] = values
            elif kind in NETWORK_KINDS:
                if NETWORK_PREFIX + key not in basis:
                    parts["map"][key] = values
            elif key == "vector/photos":
                parts["photos"][key] = values
            elif kind not in ("photos", "position"):
                parts["own"][key] = values
        return cls(**{name: Scaling(part) for name, part in parts.items()})

    @property
    def shape(self) -> NetworkShape:
        """The shape of a network that reads the inputs in `network`."""
        return objectives.shape_of(self.network.keys("road"), self.network.keys("area"))

    def split(self, matrix: Array) -> dict[str, Array]:
        """Split a matrix that `scale_roads` stored, or a view of it, into its parts."""
        widths = {name: scaling.dims()["road_dim"] for name, scaling in vars(self).items()}
        parts = np.split(matrix, np.cumsum([*widths.values()]), axis=1)
        return dict(zip([*widths, "confidence"], parts, strict=True))


def photo_confidence(city: CityStore, inputs: CityInputs, shard: int) -> Array:
    """Return how far each road's own photos are trusted, from 0 for a road with none towards 1."""
    weights = np.zeros((inputs.roads[shard].rows, 1), np.float32)
    if inputs.photo_vectors:
        pooled = city.read_table(inputs.photo_vectors.shards[shard], ["row", "photos"])
        weights[pooled["row"].to_numpy(), 0] = pooled["photos"].to_numpy()
    return weights / (weights + PHOTO_PRIOR)


@task("scale_roads")
def scale_roads(stage: StageStore, shard: int, *, inputs: CityInputs, basis: StoredFile) -> Receipt:
    """Store the scaled inputs that describe the roads themselves, and so have views."""
    city = stage.city
    scalings = Scalings.of(stage.city.read_arrays(basis))
    parts = {name: scaling.rows(city, inputs, shard, "road", "vector") for name, scaling in vars(scalings).items()}
    parts["confidence"] = photo_confidence(city, inputs, shard)
    parts["photos"] = parts["photos"] * parts["confidence"]
    return Receipt(tables={"scaled": [write_matrix(stage, "scaled", np.hstack([*parts.values()]))]})


def name_words(names: pa.ChunkedArray) -> Array:
    """Return the words of each road's name, hashed into signed counts. Such words as `Avenue` tell a street's kind."""
    numbers, distinct = pd.factorize(names.to_pandas().fillna(""))
    words = pd.Series(distinct, dtype=object).str.casefold().str.split().explode().dropna()
    hashes = pd.util.hash_array(words.to_numpy(object))
    counts = np.zeros((len(distinct), _WORD_BUCKETS), np.float32)
    np.add.at(counts, (words.index, (hashes % _WORD_BUCKETS).astype(int)), np.where(hashes >> 63, 1, -1))
    return np.asarray(counts[numbers])


def name_codes(names: pa.ChunkedArray) -> Array:
    """Return 64 pseudo-random signs for each road's name, or zeros without one. They set each street apart."""
    texts = names.to_pandas().fillna("").to_numpy(object)
    bits = np.unpackbits(pd.util.hash_array(texts).astype("<u8").view(np.uint8)).reshape(len(texts), -1)
    return np.asarray((2.0 * bits - 1) * (texts != "")[:, None])


def _places(city: CityStore, inputs: CityInputs, shard: int, roads: pa.Table) -> Array:
    """Return each road's midpoint in Earth-centred metres and its bearing in radians, unless position is withheld."""
    position = next((part for part in inputs.columns if part.form == "place"), None)
    if position is None:
        return np.empty((len(roads), 0))
    start, end = (shapely.get_coordinates(shapely.get_point(road_lines(roads), place)) for place in (0, -1))
    bearings = np.radians(EARTH.inv(*start.T, *end.T)[0])
    return np.column_stack([to_ecef(position.read(city, shard, len(roads))), bearings])


def _photo_views(views: dict[str, dict[str, Array]]) -> dict[str, Array]:
    """Return the photos of each road and of its surroundings. Its own are blended with a guess from the roads near."""
    own, near, around = (views[name] for name in ("own", "near", "around"))
    guess = (near["photos"] + around["photos"]) / (near["confidence"] + around["confidence"] + _GUESS_PRIOR)
    return {
        "photos": own["photos"] + (1 - own["confidence"]) * guess,
        "photos_around": around["photos"],
        "coverage": np.hstack([views[name]["confidence"] for name in ("own", "street", "around")]),
    }


def _views(
    city: CityStore, inputs: CityInputs, shard: int, scaled: Shards, streets: Shards, similar: Neighbours | None
) -> dict[str, Array]:
    """Return the scaled inputs of a shard's roads, and their means over other roads."""
    views = {"own": StoredMatrix(scaled).rows(city, shard)}
    smoothed = smooth_shard(city, scaled, shard, undirected_topology(city, inputs), [NEAR_HOPS, AROUND_HOPS])
    views["near"], views["around"] = np.hsplit(smoothed, 2)
    views["street"] = smooth_shard(city, scaled, shard, ShardedGraph(city, streets), [STREET_HOPS])
    views["similar"] = similar_means(city, inputs, shard, similar) if similar else np.zeros_like(views["own"])
    return views


def _photo_targets(own: dict[str, Array]) -> Array:
    """Return the leading components of each road's own photos, with NaN for a road that has none."""
    photos = np.full((len(own["photos"]), objectives.PHOTO_TARGETS), np.nan)
    known = own["confidence"][:, 0] > 0
    leading = own["photos"][known, : objectives.PHOTO_TARGETS] / own["confidence"][known]
    photos[known, : leading.shape[1]] = leading
    return photos


def write_chunks(stage: StageStore, arrays: dict[str, Array], rows: Array, chunk_roads: int) -> Shards:
    """Store the given rows of `arrays`, in that order, as files of at most `chunk_roads` roads for a sampler."""
    if not len(rows):
        return []
    chunks = np.array_split(rows, math.ceil(len(rows) / chunk_roads))
    return [stage.write_arrays("chunk", **{name: values[chunk] for name, values in arrays.items()}) for chunk in chunks]


@task("describe_roads")
def describe_roads(stage: StageStore, shard: int, *, inputs: CityInputs, basis: StoredFile, **graphs: Any) -> Receipt:
    """Store every road's arrays as `rows`, and the shard's share of a sample to train on as `chunks`."""
    city = stage.city
    scalings = Scalings.of(stage.city.read_arrays(basis))
    roads = city.read_table(inputs.roads[shard], ["name", "h3", "geometry"])
    views = {name: scalings.split(matrix) for name, matrix in _views(city, inputs, shard, **graphs).items()}
    area = {name: scaling.rows(city, inputs, shard, "area") for name, scaling in vars(scalings).items()}

    def with_views(part: str, *names: str) -> Array:
        return np.hstack([*(views[name][part] for name in names), area[part]])

    # Names are attributes, so they count as 0 where those are withheld.
    name_weight = 1 if any(part.kind == "attributes" for part in inputs.columns) else 0
    arrays = {
        "inputs": with_views("network", "own", "near", "street", "around"),
        "map": with_views("map", "own", "street", "around"),
        "own": with_views("own", "own", "own", "street", "around"),
        "similar": np.hstack([views["similar"]["network"], views["similar"]["photos"]]),
        "words": name_words(roads["name"]) * name_weight,
        "name": name_codes(roads["name"]) * name_weight,
        **_photo_views(views),
    }
    arrays = {name: values.astype(np.float16) for name, values in arrays.items()}
    arrays["place"] = _places(city, inputs, shard, roads)

    raw = {
        name: values
        for part in inputs.columns
        if part.kind in NETWORK_KINDS
        for name, values in zip(part.names, part.read(city, shard, len(roads)).T, strict=True)
    }
    traits = objectives.traits(raw, len(roads))
    own = views["own"]
    tags = inputs.tags.read(city, shard, len(roads)) if inputs.tags else np.full((len(roads), len(TAG_TARGETS)), np.nan)
    photos = _photo_targets(own)
    targets = objectives.targets(scalings.shape, traits, np.hstack([own["network"], area["network"]]), tags, photos)
    sampled = {
        "inputs": arrays["inputs"],
        "targets": targets.astype(np.float16),
        "is_held_out": is_held_out(roads["h3"]),
    }

    count = 1 + len(roads) * MAX_SAMPLED_ROADS // shard_starts(inputs.roads)[-1]
    drawn = np.random.default_rng(shard).permutation(len(roads))[:count]
    chunks = write_chunks(stage, sampled, drawn, CHUNK_ROADS)
    groups = objectives.known_groups(raw, traits, scalings.network.keys("road", "area"))
    return Receipt(
        tables={"rows": [stage.write_arrays("rows", **arrays)], "chunks": chunks}, counts=dict.fromkeys(groups, 1)
    )
