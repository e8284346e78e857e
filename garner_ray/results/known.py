"""Gathers what a finished city knows of its roads for `predict`."""

from collections.abc import Collection, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse
from scipy.sparse import csgraph

from garner_ray.arrays import Array, vector_matrix
from garner_ray.errors import GarnerError, did_you_mean
from garner_ray.geo.lines import local_plane, measure, street_numbers
from garner_ray.geo.nearby import in_space
from garner_ray.network.columns import follows_from_class, is_named
from garner_ray.network.streets import headings
from garner_ray.probes.evidence import Evidence
from garner_ray.probes.scoring import road_districts
from garner_ray.results.embedded import EmbeddedCity

EMBEDDING, NEARBY = "embedding", "nearby"
_NUMBERS = ("lanes", "maxspeed_kph", "length_m", "oneway", "bridge", "tunnel")
_WORDS = ("highway", "junction", "access")
_PHOTO_COMPONENTS = 16


def _attributes(city: EmbeddedCity) -> pd.DataFrame:
    """The roads' attributes as columns, for a recipe that has no table of inputs."""
    roads = city.roads
    frame = pd.concat([roads[list(_NUMBERS)], pd.get_dummies(roads[list(_WORDS)], prefix_sep="=")], axis=1)
    return frame.astype(np.float32).add_prefix("attributes.")


def _photos(city: EmbeddedCity) -> pd.DataFrame:
    rows, column = city.pooled("embedding")
    vectors = vector_matrix(column)
    directions = np.linalg.eigh(np.atleast_2d(np.cov(vectors[:: len(rows) // 10_000 + 1], rowvar=False, ddof=0)))[1]
    components = vectors @ directions[:, ::-1][:, :_PHOTO_COMPONENTS].astype(np.float32)
    return pd.DataFrame(components, rows).reindex(range(len(city.table))).add_prefix("photos.component_")


def _ways(roads: pa.Table, segments: Array, streets: Array, districts: Array) -> Array:
    """A number for each road, shared along an OSM way, or else along a street within one district."""
    ids = roads["osm_way_ids"].combine_chunks()
    owners, ways = pc.list_parent_indices(ids).to_numpy(), pc.list_flatten(ids).to_numpy(zero_copy_only=False)
    bare = np.setdiff1d(np.arange(len(roads)), owners)
    stand_ins = pd.MultiIndex.from_arrays([streets[bare], districts[bare]]).factorize()[0] if len(bare) else bare
    others = len(roads) + np.unique(np.concatenate([ways, -1 - stand_ins]), return_inverse=True)[1]
    size = others.max() + 1
    joined = sparse.csr_array((np.ones(len(others)), (segments[np.concatenate([owners, bare])], others)), (size, size))
    return np.asarray(csgraph.connected_components(joined, directed=False)[1][segments])


def evidence_of(city: EmbeddedCity) -> Evidence:
    _, lon, lat = measure(city.lines)
    inputs = city.inputs
    parts = [_attributes(city) if inputs is None else inputs]
    if city.has_photos and (inputs is None or "photos.count" in inputs):
        parts.append(_photos(city))
    if inputs is None or "position.lon" in inputs:
        # A tree cuts along its columns, and streets run in any direction.
        east, north = local_plane(city.lines)(lon, lat)
        axes = {"east": east, "north": north, "northeast": north + east, "northwest": north - east}
        parts.append(pd.DataFrame(axes).add_prefix("position."))
    columns = pd.concat(parts, axis=1).drop(columns=["position.lon", "position.lat"], errors="ignore")
    segments, districts = street_numbers(city.lines), road_districts(city.table)
    names = pd.factorize(city.roads["name"])[0]
    streets = np.where(names < 0, -1 - segments, names)
    ways, bearings = _ways(city.table, segments, streets, districts), np.radians(headings(city.lines)[:, 0])
    is_class_known = any(is_named(name, "attributes.highway") for name in columns)
    return Evidence(
        vectors=city.vectors,
        columns=columns.to_numpy(np.float32),
        names=list(columns),
        places=in_space(np.column_stack([lon, lat])),
        headings=np.column_stack([np.sin(bearings), np.cos(bearings)]),
        segments=segments,
        ways=ways,
        streets=np.where(names < 0, -1 - ways, names),
        road_classes=pd.factorize(city.roads["highway"])[0] * is_class_known,
        districts=districts,
        transferred=np.empty((len(districts), 0), dtype=np.float32),
    )


def side_by_side(ours: Evidence, theirs: Evidence) -> Evidence:
    """The rows of two cities, with the columns that mean the same in both."""
    shared = [name for name in ours.names if name in theirs.names and not name.startswith(("position.", "photos.comp"))]
    ours, theirs = ours.keeping(shared), theirs.keeping(shared)
    arrays = [field.name for field in fields(ours) if field.name != "names"]
    both: dict[str, Any] = {name: np.concatenate([getattr(ours, name), getattr(theirs, name)]) for name in arrays}
    return replace(ours, **both)


def without(evidence: Evidence, columns: Collection[str], *, embedding: bool = False) -> Evidence:
    """Leaves out `columns`. The embedding was made from them all, so it goes with any, or if `embedding` is set."""
    gone = set(columns)
    if any(is_named(column, "attributes.highway") for column in gone):
        gone |= set(filter(follows_from_class, evidence.names))
        evidence = replace(evidence, road_classes=0 * evidence.road_classes)
    evidence = evidence.keeping([column for column in evidence.names if column not in gone])
    return replace(evidence, vectors=evidence.vectors[:, :0]) if gone or embedding else evidence


def withheld(cities: list[Evidence], names: Sequence[str]) -> list[Evidence]:
    """Each city's evidence without what the `--without` options name."""
    every, gone = [column for city in cities for column in city.names], []
    for name in (name for name in names if name not in (EMBEDDING, NEARBY)):
        if not (named := [column for column in every if is_named(column, name)]):
            parts = [column.partition("=")[0].partition(".") for column in every]
            hint = did_you_mean(name, [EMBEDDING, NEARBY, *(part[0] for part in parts), *(part[2] for part in parts)])
            raise GarnerError(f"--without {name} names nothing that the city has. {hint}")
        gone += named
    return [without(city, gone, embedding=EMBEDDING in names) for city in cities]
