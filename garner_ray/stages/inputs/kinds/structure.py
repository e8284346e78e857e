"""The `structure` kind of input: a road's shape and junctions, its centrality, and the street network around it."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely
from scipy import sparse

from garner_ray.arrays import Array
from garner_ray.execution.shuffle import Inbox, receive
from garner_ray.execution.tasks import task
from garner_ray.geo.lines import road_lines
from garner_ray.geo.nearby import points_along, to_ecef
from garner_ray.graphs import streets
from garner_ray.graphs.matrices import link_roads
from garner_ray.graphs.sharded import shard_starts, write_graph
from garner_ray.stages.declaration import Run
from garner_ray.stages.inputs.computed import Computed, write_columns
from garner_ray.stages.inputs.paths import SUMS_SCHEMA, centralities, link_costs, sum_paths
from garner_ray.stages.inputs.points import RoadPlaces, WeightedPoints, write_points
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, Shards, StoredFile

# A typical speed for each road class, since speed limits are too often unknown.
_TYPICAL_KPH = {
    "motorway": 90, "trunk": 70, "primary": 50, "secondary": 45, "tertiary": 40,
    "motorway_link": 50, "trunk_link": 45, "primary_link": 40, "secondary_link": 35, "tertiary_link": 35,
}  # fmt: skip
_OTHER_KPH = 28
_RADII_M = (100, 300, 1000, 2500)
_AMOUNTS = ("streets_m", "main_roads_m", "highways_m", "oneway", "east", "north", "dead_ends", "forks", "crossroads")


def _read_roads(city: CityStore, file: StoredFile) -> dict[str, Array]:
    roads = city.read_table(file, ["road_id", "highway", "length_m", "geometry"])
    enters, leaves, bend = streets.bends(road_lines(roads)).T
    return {
        "length_m": roads["length_m"].to_numpy(),
        "kph": roads["highway"].to_pandas().map(_TYPICAL_KPH).astype(float).fillna(_OTHER_KPH).to_numpy(),
        # A pseudo-random number from 0 to 1 for sampling, which is the same however the city is sharded.
        "lot": pd.util.hash_array(roads["road_id"].to_numpy(zero_copy_only=False)) / 2**64,
        "enters": enters,
        "leaves": leaves,
        "bend": bend,
    }


def _reduce_by_road(reduce: np.ufunc, count: int, roads: Array, values: Array, otherwise: float) -> Array:
    """Return the minimum or maximum of each road's values, starting from `otherwise`."""
    found = np.full(count, otherwise, dtype=float)
    reduce.at(found, roads, values)
    return found


@task("trace_streets")
def trace_streets(stage: StageStore, roads: Shards, *, junctions: Shards) -> Receipt:
    """Store each road's street and junction measures, and the link costs. It is one task, as streets span shards."""
    parts = [_read_roads(stage.city, file) for file in roads]
    ids = stage.city.read_tables(junctions)
    road = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    ends = np.unique(np.concatenate([ids["start"].to_numpy(), ids["end"].to_numpy()]), return_inverse=True)[1]
    start, end = np.split(ends, 2)
    count = len(ids)
    starts = shard_starts(roads)
    after, before = link_roads(start, end).nonzero()
    turn = streets.degrees_between(road["leaves"][before], road["enters"][after])
    street = streets.straight_streets(count, before, after, turn)
    degree, is_dead = streets.junction_shapes(start, end)
    street_m = np.bincount(street, road["length_m"])[street]
    columns = {
        "bend_deg": road["bend"],
        "dead_end": np.minimum(degree[start], degree[end]) <= 1,
        "leads_nowhere": is_dead[start] | is_dead[end],
        "street_m": street_m,
        "street_block_m": street_m / np.bincount(street)[street],
    }
    crosses = (street[before] != street[after]) & (turn > streets.STRAIGHT_DEGREES) & (turn < 150)
    for side, junction, own, other in (("start", start, after, before), ("end", end, before, after)):
        columns |= {
            f"degree_{side}": degree[junction],
            f"links_{side}": np.bincount(own, minlength=count),
            f"least_turn_deg_{side}": _reduce_by_road(np.minimum, count, own, turn, 180),
            f"crossing_street_m_{side}": _reduce_by_road(np.maximum, count, own[crosses], street_m[other[crosses]], 0),
            f"crossing_kph_{side}": _reduce_by_road(np.maximum, count, own[crosses], road["kph"][other[crosses]], 0),
        }
    # Each road at a junction gets an equal share of it, so that the junction is counted once.
    working = {"_share_start": 1 / np.bincount(ends)[start], "_share_end": 1 / np.bincount(ends)[end]}
    table = pa.table(columns | working | {f"_{name}": road[name] for name in ("lot", "kph", "enters")})
    costs = link_costs(road, before, after, turn)
    tables = {name: write_graph(stage, name, graph, starts) for name, graph in costs.items()}
    traced = [stage.write_table("traced", table.slice(at, file.rows)) for at, file in zip(starts, roads, strict=False)]
    return Receipt(tables=tables | {"traced": traced})


def _end_points(lines: Array) -> list[Array]:
    return [to_ecef(shapely.get_coordinates(shapely.get_point(lines, place))) for place in (0, -1)]


@task("write_street_things")
def write_street_points(stage: StageStore, shard: tuple[StoredFile, StoredFile]) -> Receipt:
    """Store a shard's streets and junctions as weighted points, to be summed around each road."""
    roads_file, traced_file = shard
    roads = stage.city.read_table(roads_file, ["oneway", "geometry"])
    traced = stage.city.read_table(traced_file).to_pandas()
    lines = road_lines(roads)
    points, road, length_m = points_along(lines, 50)
    oneway = roads["oneway"].to_numpy()[road]
    kph = traced["_kph"].to_numpy()[road]
    # Multiplying the bearings by four makes all the streets of a right-angled grid point the same way.
    turned = 4 * np.radians(traced["_enters"].to_numpy()[road])
    amounts = np.zeros((len(road), len(_AMOUNTS)))
    amounts[:, :6] = np.column_stack([kph > 0, kph >= 45, kph >= 70, oneway, np.sin(turned), np.cos(turned)])
    street_m = length_m * np.where(oneway, 1, 0.5)  # A two-way street is two roads, and counts once.
    batches = [(points, sparse.csr_array(amounts * street_m[:, None]))]
    for side, ends in zip(("start", "end"), _end_points(lines), strict=True):
        degree = traced[f"degree_{side}"].to_numpy()
        amounts = np.zeros((len(ends), len(_AMOUNTS)))
        amounts[:, 6:] = np.column_stack([degree <= 1, degree == 3, degree > 3])
        batches.append((ends, sparse.csr_array(amounts * traced[[f"_share_{side}"]].to_numpy())))
    return write_points(stage, batches)


@task("write_structure")
def write_structure(
    stage: StageStore, job: tuple[int, Inbox], *, roads: Shards, traced: Shards, things: WeightedPoints
) -> Receipt:
    """Store the shape, the centralities and the surrounding network of each road of a shard."""
    shard, sums = job
    city = stage.city
    starts = shard_starts(roads)
    table = city.read_table(roads[shard], ["length_m", "geometry"])
    own = city.read_table(traced[shard])
    road = {name: own[name].to_numpy() for name in own.column_names if not name.startswith("_")}
    lines = road_lines(table)
    first, last = _end_points(lines)
    chord_m = np.linalg.norm(last - first, axis=1)
    road["curvature"] = (1 - chord_m / table["length_m"].to_numpy().clip(0.1)).round(3)
    road |= centralities(receive(city, sums, SUMS_SCHEMA), starts[shard], len(table), starts[-1])
    area: dict[str, Array] = {}
    for radius, amounts in zip(_RADII_M, things.sums(city, RoadPlaces(lines), _RADII_M), strict=True):
        near = dict(zip(_AMOUNTS, amounts.T, strict=True))
        total_m = near["streets_m"].clip(1)
        near["oneway_share"] = near.pop("oneway") / total_m
        near["grid_order"] = np.hypot(near.pop("east"), near.pop("north")) / total_m
        area |= {f"{name}_{radius}m": values for name, values in near.items()}
    return write_columns(stage, "structure", road=road, area=area)


def compute(run: Run) -> Computed:
    """Return the columns that describe each road's place in the street network."""
    executor = run.executor
    roads = run.result(ROADS)
    costs = executor.one("tracing streets", trace_streets, roads.roads, junctions=roads.junctions).tables
    traced = costs.pop("traced")
    sums = sum_paths(executor, traced, costs)
    written = executor.map("laying out streets", write_street_points, zip(roads.roads, traced, strict=True))
    shared: dict[str, Any] = {"roads": roads.roads, "traced": traced, "things": WeightedPoints.of(_AMOUNTS, written)}
    return Computed.of("structure", executor.map("measuring structure", write_structure, enumerate(sums), **shared))
