"""Builds each evaluation task's ground truth once, and stores it for the workers that score the methods."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from garner_ray.arrays import Array, vector_matrix
from garner_ray.errors import GarnerError
from garner_ray.execution.tasks import task
from garner_ray.geo.cells import HALO_RESOLUTION, cell_numbers, cells_at
from garner_ray.geo.lines import road_lines, street_numbers
from garner_ray.geo.matching import RoadMatcher
from garner_ray.labels import assignment
from garner_ray.labels import reading as label_files
from garner_ray.labels import values as label_values
from garner_ray.labels.kinds import column_spellings, kind_of, known_values
from garner_ray.labels.units import keep_together, label_units, road_ways, streets_in_districts
from garner_ray.probes import scoring
from garner_ray.probes.scoring import SPATIAL_FOLDS, Photos, road_districts
from garner_ray.readers.columns import plain_name
from garner_ray.stages.evaluate.settings import LabelFile
from garner_ray.stages.images import Images
from garner_ray.stages.inputs import Codes
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, Shards

# A class with fewer roads or districts than this could not be in both the training and the test folds.
MIN_CLASS_ROADS = 30
MIN_CLASS_DISTRICTS = 3
_MIN_LABELLED_ROADS = 30
_MAX_PHOTOS = 50_000
_UNKNOWN_OPTION = "--set evaluate.unknown="


def skipped(reason: str) -> Receipt:
    """Return the receipt of an evaluation task that cannot be scored, with the reason to show the user."""
    return Receipt(facts={"skipped": reason})


def _store(stage: StageStore, arrays: dict[str, Array], facts: dict[str, Any]) -> Receipt:
    return Receipt(tables={"truth": [stage.write_arrays("truth", **arrays)]}, facts=facts)


def _splits(roads: pa.Table, given: pd.Series, labels: assignment.Labels, *, whole_labels: bool) -> pd.DataFrame:
    """Return each labelled road's group in spatial splits (`districts`) and in random ones (`units`), by its row."""
    rows = given.index.to_numpy(np.int64)
    districts = road_districts(roads)
    if not whole_labels:
        return pd.DataFrame({"districts": districts[rows], "units": np.arange(len(rows))}, rows)
    lines = road_lines(roads)
    segments = street_numbers(lines)
    names = pd.factorize(roads["name"].to_pandas())[0]
    ways = road_ways(roads["osm_way_ids"], segments, streets_in_districts(names, segments, districts))
    units = label_units(lines, segments, ways, names, given, labels.entries)
    groups = {"districts": keep_together(districts[rows], ways[rows], units), "units": keep_together(ways[rows], units)}
    return pd.DataFrame(groups, rows)


def _store_labels(stage: StageStore, values: pd.Series, splits: pd.DataFrame, facts: dict[str, Any]) -> Receipt:
    rows = values.index.to_numpy(np.int64)
    count = splits["districts"][rows].nunique()
    if len(rows) < _MIN_LABELLED_ROADS or count < SPATIAL_FOLDS:
        needed = f"{_MIN_LABELLED_ROADS} in {SPATIAL_FOLDS}"
        return skipped(f"{len(rows):,} roads in {count} districts have labels; it takes {needed}")
    arrays = {"rows": rows, "labels": values.to_numpy()} | {name: splits[name][rows].to_numpy() for name in splits}
    return _store(stage, arrays, {"roads": len(rows), "districts": count} | facts)


def _label_facts(labels: assignment.Labels, values: pd.Series) -> dict[str, Any]:
    """Name the labels' column, and count the rows that fit no road and the roads whose labels are all unknown."""
    return {
        "column": labels.column,
        "unmatched_rows": labels.unmatched,
        "roads_with_unknown_values": labels.values.index.nunique() - len(values),
    }


@task("function_truth")
def function_truth(
    stage: StageStore,
    source: str,
    *,
    source_id: str,
    encoding: str | None,
    unknown: Codes,
    is_map: bool,
    roads: Shards,
    whole_labels: bool,
) -> Receipt:
    """Store the road function labels. `source` is the user's labels or, if `is_map`, the roads' own map file."""
    table = stage.city.read_tables(roads)
    if is_map:
        labels = label_files.osm_labels(source, table)
    else:
        labels = label_files.read_labels(source, table, assignment.FUNCTION_COLUMNS, encoding)
    if labels is None or not len(labels.values):
        return skipped("the roads' file has no OSM land use, or is not at hand; give --function")
    classes = label_values.as_classes(labels, source, unknown=unknown, option=_UNKNOWN_OPTION)
    return _store_classes(stage, classes, labels, _splits(table, classes, labels, whole_labels=whole_labels))


def _store_classes(stage: StageStore, classes: pd.Series, labels: assignment.Labels, splits: pd.DataFrame) -> Receipt:
    """Store the labels of the classes that are common enough to be in every fold."""
    spread = splits["districts"].groupby(classes).agg(["size", "nunique"])
    is_common = (spread["size"] >= MIN_CLASS_ROADS) & (spread["nunique"] >= MIN_CLASS_DISTRICTS)
    if is_common.sum() < 2:
        return skipped(f"fewer than two classes have {MIN_CLASS_ROADS} roads in {MIN_CLASS_DISTRICTS} districts")
    numbers = classes.map({name: number for number, name in enumerate(spread.index[is_common])}).dropna()
    facts = {"classes": spread["size"][is_common].to_dict(), "rare_classes": spread["size"][~is_common].to_dict()}
    return _store_labels(stage, numbers.astype(np.int64), splits, facts | _label_facts(labels, classes))


@task("speed_truth")
def speed_truth(
    stage: StageStore,
    source: str,
    *,
    source_id: str,
    encoding: str | None,
    unknown: Codes,
    roads: Shards,
    whole_labels: bool,
) -> Receipt:
    """Store the traffic speed labels, and each labelled road's groups for splitting."""
    table = stage.city.read_tables(roads)
    labels = label_files.read_labels(source, table, assignment.SPEED_COLUMNS, encoding)
    speeds = label_values.as_numbers(labels, source, above=0, unknown=unknown, option=_UNKNOWN_OPTION)
    splits = _splits(table, speeds, labels, whole_labels=whole_labels)
    return _store_labels(stage, speeds, splits, _label_facts(labels, speeds))


@task("label_truth")
def label_truth(
    stage: StageStore,
    source: str,
    *,
    given: LabelFile,
    source_id: str,
    encoding: str | None,
    unknown: Codes,
    roads: Shards,
    whole_labels: bool,
) -> Receipt:
    """Store the labels of a user's own task. Events are counted for each road, and scored as numbers."""
    table = stage.city.read_tables(roads)
    wanted = given.column and plain_name(given.column)
    preferred = [] if wanted or given.kind == "counts" else [plain_name(given.name)]
    labels = label_files.read_labels(
        source, table, preferred + column_spellings(wanted, given.kind or "auto"), encoding
    )
    if wanted and labels.column != wanted:
        raise GarnerError(f"{source} has no column {given.column!r}. Its values are in {labels.column!r}.")
    kind = given.kind or kind_of(labels, unknown)
    values = known_values(road_lines(table), labels, source, kind, unknown)
    splits = _splits(table, values, labels, whole_labels=whole_labels and kind != "counts")
    if kind == "counts":  # An event counts on both directions of its street, so those stay together.
        splits["units"] = street_numbers(road_lines(table))[splits.index]
    if kind == "classes":
        made = _store_classes(stage, values, labels, splits)
    else:
        made = _store_labels(stage, values, splits, {"column": labels.column, "unmatched_rows": labels.unmatched})
    made.facts["kind"] = kind
    return made


def _photo_arrays(city: CityStore, images: Images, matcher: RoadMatcher) -> dict[str, Array]:
    """Return the photos that match a road, subsampled evenly if there are very many, and their (photo, road) pairs."""
    step = -(-len(images) // _MAX_PHOTOS)
    table = pa.concat_tables(shard.take(np.arange(0, len(shard), step)) for shard in images.with_vectors(city))
    lon = table["lon"].to_numpy()
    lat = table["lat"].to_numpy()
    photo, road, _ = matcher.match(lon=lon, lat=lat, cells=cells_at(lon=lon, lat=lat, resolution=HALO_RESOLUTION))
    used, photo = np.unique(photo, return_inverse=True)
    vectors = vector_matrix(table["embedding"].take(used))
    districts = cells_at(lon=lon[used], lat=lat[used], resolution=scoring.DISTRICT_RESOLUTION)
    return {"vectors": vectors, "districts": districts, "photo": photo, "road": road}


@task("retrieval_truth")
def retrieval_truth(
    stage: StageStore, queries: Images, *, images: Images, matches: Shards, roads: Shards, radius_m: float
) -> Receipt:
    """Store the training photos and the query photos, each with the roads within `radius_m` of it."""
    city = stage.city
    table = stage.city.read_tables(roads, ["road_id", "h3", "geometry"])
    with_photos = city.read_tables(matches, ["road_id"])["road_id"].unique()
    candidates = np.flatnonzero(pc.is_in(table["road_id"], with_photos))
    table = table.take(candidates)
    matcher = RoadMatcher(road_lines(table), cell_numbers(table["h3"].to_pylist()), radius_m)
    training, asked = (_photo_arrays(city, side, matcher) for side in (images, queries))
    if not len(asked["vectors"]):
        return skipped("no query lies near a road that has photos")
    if asked["vectors"].shape[1] != training["vectors"].shape[1]:
        return skipped("the queries' vectors are not from the encoder of the city's photos")
    training_ids = city.read_tables(images.places)["image_id"].to_pylist()
    query_ids = city.read_tables(queries.places)["image_id"].to_pylist()
    leaked = set(training_ids) & set(query_ids)
    if leaked:
        advice = "remove them from one table"
        return skipped(f"{len(leaked):,} queries, such as {min(leaked)!r}, are training photos; {advice}")
    if len(np.unique(training["districts"])) < SPATIAL_FOLDS:
        return skipped(f"it takes training photos in {SPATIAL_FOLDS} districts")
    sides = {"training": training, "queries": asked}
    arrays = {f"{side}_{name}": values for side, part in sides.items() for name, values in part.items()}
    facts = {"queries": len(asked["vectors"]), "candidate_roads": len(candidates)}
    facts |= {"photos_fitted_on": len(training["vectors"]), "queries_left_out": len(queries) - facts["queries"]}
    return _store(stage, arrays | {"candidates": candidates}, facts)


def load_task(city: CityStore, truth: Receipt) -> scoring.Task:
    """Return the scoring task for the stored ground truth of function, speed or retrieval."""
    arrays = city.read_arrays(truth.file("truth"))
    if "candidates" not in arrays:
        classes = tuple(truth.facts.get("classes", ()))
        return scoring.LabelTask(arrays["rows"], arrays["labels"], arrays["districts"], classes, units=arrays["units"])

    def photos(side: str) -> Photos:
        vectors, photo, road = (arrays[f"{side}_{name}"] for name in ("vectors", "photo", "road"))
        shape = (len(vectors), len(arrays["candidates"]))
        matches = sparse.csr_array((np.ones(len(photo), np.float32), (photo, road)), shape)
        return Photos(vectors, matches, arrays[f"{side}_districts"])

    return scoring.RetrievalTask(arrays["candidates"], photos("training"), photos("queries"))
