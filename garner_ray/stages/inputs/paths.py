"""Closeness and betweenness centrality at several ranges, with paths measured by distance, by angle and by time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from garner_ray.arrays import Array
from garner_ray.execution.executor import Executor
from garner_ray.execution.shuffle import Inbox, send
from garner_ray.execution.tasks import task
from garner_ray.graphs.centrality import path_sums, within_reach
from garner_ray.graphs.sharded import ShardedGraph, shard_starts
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, Shards

SUMS_SCHEMA = pa.schema(dict.fromkeys(("range", "row"), pa.int64()) | dict.fromkeys(("sources", "cost", "paths"), "f8"))
_SECONDS_PER_RIGHT_ANGLE = 8
_DEGREES_PER_METRE = 0.05


@dataclass(frozen=True)
class Range:
    """One centrality measure: shortest paths by `cost`, up to `limit`, from a sampled `share` of the roads."""

    name: str
    cost: str
    limit: float
    share: float

    def share_among(self, roads: int) -> float:
        """Return the share of roads to sample as sources: `share`, raised to give at least 128 to 500 of them."""
        return min(1, max(self.share, np.clip(2e6 / roads, 128, 500) / roads))


RANGES = (
    Range("500m", "distance", 500, 1 / 2),
    Range("1500m", "distance", 1500, 1 / 12),
    Range("200deg", "angle", 200, 1 / 8),
    Range("5min", "time", 300, 1 / 64),
    *(Range(f"city_{cost}", cost, math.inf, 0) for cost in ("distance", "angle", "time")),
)


def link_costs(road: dict[str, Array], before: Array, after: Array, turn: Array) -> dict[str, sparse.csr_array]:
    """Return `[from, to]` matrices of the costs between linked roads' midpoints, in metres, degrees and seconds."""
    per_road = (road["length_m"], road["bend"], 3.6 * road["length_m"] / road["kph"])
    metres, bend, seconds = ((values[before] + values[after]) / 2 for values in per_road)
    angle = turn + bend + _DEGREES_PER_METRE * metres
    time = seconds + _SECONDS_PER_RIGHT_ANGLE * turn / 90
    costs = {"distance": metres, "angle": angle, "time": time}
    # In a grid many paths tie. A thousandth of noise shares the traffic among them.
    noise = 1 + 1e-3 * ((7919 * road["lot"][before] + 104_729 * road["lot"][after]) % 1)
    shape = (len(road["lot"]),) * 2
    return {name: sparse.csr_array(((cost + 1e-3) * noise, (before, after)), shape) for name, cost in costs.items()}


@task("follow_paths")
def follow_paths(
    stage: StageStore, job: tuple[list[int], list[int]], *, traced: Shards, costs: dict[str, Shards], count: int
) -> Receipt:
    """Find the shortest paths for some ranges from some shards, and send each shard the sums for its own roads."""
    numbers, shards = job
    starts = shard_starts(traced)
    found = []
    rows = np.concatenate([np.arange(starts[shard], starts[shard + 1]) for shard in shards])
    draws = stage.city.read_tables([traced[shard] for shard in shards], ["_lot"])["_lot"].to_numpy()
    for number in numbers:
        paths = RANGES[number]
        sources = rows[draws < paths.share_among(starts[-1])]
        halo, graph = within_reach(ShardedGraph(stage.city, costs[paths.cost]), shards, sources, paths.limit)
        sums = path_sums(graph, np.searchsorted(halo, sources), paths.limit)
        reached = np.flatnonzero(sums[:, 0])
        columns = dict(zip(("sources", "cost", "paths"), sums[reached].T, strict=True))
        found.append(pa.table({"range": np.full(len(reached), number), "row": halo[reached], **columns}))
    table = pa.concat_tables(found)
    owners = np.searchsorted(starts, table["row"].to_numpy(), side="right") - 1
    return send(stage, table, owners, count)


def centralities(sums: pa.Table, first_row: int, count: int, city_roads: int) -> Iterable[tuple[str, Array]]:
    """Yield the name and the values of each centrality for a shard's `count` roads, from their path sums."""
    for number, paths in enumerate(RANGES):
        own = sums.filter(sums["range"].to_numpy() == number)
        share = paths.share_among(city_roads)
        rows = own["row"].to_numpy() - first_row
        sources, cost, through = (np.bincount(rows, own[n].to_numpy(), count) for n in ("sources", "cost", "paths"))
        if paths.limit < math.inf:
            yield f"closeness_{paths.name}", sources / share
            yield f"betweenness_{paths.name}", through / sources.clip(1)
        else:
            yield f"farness_{paths.name}", np.where(sources > 0, cost / sources.clip(1), np.nan)
            yield f"betweenness_{paths.name}", through / share / city_roads


def sum_paths(executor: Executor, traced: Shards, costs: dict[str, Shards]) -> list[Inbox]:
    """Return each shard's inbox of path sums. Each city-wide range is one task, as are a shard's shorter ranges."""
    shards = list(range(len(traced)))
    short = [number for number, paths in enumerate(RANGES) if paths.limit < math.inf]
    jobs = [([number], shards) for number in range(len(RANGES)) if number not in short]
    jobs += [(short, [shard]) for shard in shards]
    shared: dict[str, Any] = {"count": len(shards), "traced": traced, "costs": costs}
    return executor.shuffle("following paths", follow_paths, jobs, seconds=2.4, **shared)[0]
