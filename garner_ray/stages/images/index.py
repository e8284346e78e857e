"""Writes the result's `places` table: every photo's position and the location of its vector, in H3 order."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from garner_ray.execution.executor import Executor
from garner_ray.execution.shuffle import Inbox
from garner_ray.execution.tasks import task
from garner_ray.geo.cells import HALO_RESOLUTION
from garner_ray.stages.images import parts
from garner_ray.stages.images.catalog import NO_ID
from garner_ray.stages.images.plan import REJECT_SCHEMA, Plan
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Manifest, Receipt, StoredFile, combine

PLACES_ROWS = 50_000


def _count(flags: pa.ChunkedArray) -> int:
    return int(pc.sum(flags).as_py() or 0)


def _without_copies(placed: pa.Table) -> pa.Table:
    """Keep one of the photos that have the same content and position: if possible, one whose file is there."""
    photos = placed.select(["checksum", "lon", "lat", "is_kept", "may_be_copy"]).to_pandas()
    ranked = photos.sort_values(["may_be_copy", "is_kept"], kind="stable")
    is_copy = ranked.duplicated(["checksum", "lon", "lat"]) & ranked["may_be_copy"] & ranked["checksum"].notna()
    return placed.filter(~is_copy.sort_index().to_numpy())


@task("write_places", scratch=True)
def _write_places(
    stage: StageStore, area: tuple[Inbox, StoredFile | None], *, packs: list[int], first_shard: int
) -> Receipt:
    """Store an area's photos, merged with any earlier file. The vector files are numbered from `first_shard`."""
    inbox, earlier = area
    received = parts.receive_area(stage, inbox)
    placed = _without_copies(received)
    kept = _count(placed["is_kept"])
    # A deleted file that is back under another name was renamed, and is no copy.
    renamed = _count(received["is_kept"]) - kept
    copies = len(received) - len(placed) - renamed
    shards = pa.array(first_shard + np.searchsorted(packs, placed["pack"].to_numpy()), pa.int32())
    places = placed.append_column("shard", shards).select(["image_id", "lon", "lat", "cell", "shard", "row"])
    if earlier:
        places = pa.concat_tables([stage.city.read_table(earlier), places]).sort_by(parts.H3_ORDER)
    # A file that grows is split only once it has doubled, or each addition would leave a tiny one.
    pieces = [places] if earlier and len(places) < 2 * PLACES_ROWS else list(parts.rebatched([places], PLACES_ROWS))
    return Receipt(
        tables={"places": [stage.write_table("places", piece) for piece in pieces]},
        counts={"images": len(placed), "encoded": _count(placed["is_fresh"]), "kept": kept, "copies": copies},
        facts={
            "place_cells": [[piece["cell"][0].as_py(), piece["cell"][-1].as_py()] for piece in pieces],
            "place_packs": [np.unique(piece["shard"]).tolist() for piece in pieces],
        },
    )


def _index_areas(executor: Executor, plan: Plan, base: Manifest | None) -> list[Receipt]:
    """Index the photos, and return a receipt for each area. With a `base`, each of its files is an area."""
    shared: dict[str, Any] = {"packs": list(plan.packs), "first_shard": len(base.tables["vectors"]) if base else 0}
    if base is None:
        inboxes = parts.split_by_place(executor, plan.tables["placed"], HALO_RESOLUTION)
        return executor.map("indexing places", _write_places, [(inbox, None) for inbox in inboxes if inbox], **shared)
    files = base.tables["places"]
    cells = base.facts["place_cells"]
    packs = base.facts["place_packs"]
    inboxes = parts.send_to_areas(executor, plan.tables["placed"], HALO_RESOLUTION, parts.bounds_at(cells[1:]))
    grown = [(inbox, file) for inbox, file in zip(inboxes, files, strict=True) if inbox]
    written = iter(executor.map("indexing places", _write_places, grown, **shared))
    areas = []
    for inbox, file, cell_range, file_packs in zip(inboxes, files, cells, packs, strict=True):
        if inbox:
            areas.append(next(written))
        else:
            facts = {"place_cells": [cell_range], "place_packs": [file_packs]}
            areas.append(Receipt(tables={"places": [file]}, facts=facts))
    return areas


def write_index(executor: Executor, plan: Plan, base: Manifest | None) -> Receipt:
    """Index a finished plan, and return the stage's result. A plan of added photos is merged into `base`."""
    areas = _index_areas(executor, plan, base)
    before = base or Receipt()
    index = combine(areas)
    reasons = plan.reasons.copy()
    reasons.update(before.facts.get("reject_reasons", {}))
    totals = {name: index.counts.get(name, 0) + before.counts.get(name, 0) for name in ("images", "kept", "copies")}
    images = totals.pop("images")
    encoded = index.counts.get("encoded", 0)
    counts = {"images": images, "rejected": reasons.total(), "encoded": encoded, "reused": images - encoded}
    made = plan.tables | {"vectors": list(plan.packs.values())}
    tables = {name: before.tables.get(name, []) + made[name] for name in ("vectors", "rejects", "watched", "keys")}
    if not tables["rejects"]:
        tables |= executor.stage.write_tables(rejects=pa.schema(REJECT_SCHEMA).empty_table())
    tables["places"] = index.tables["places"]
    counts |= {name: count for name, count in totals.items() if count}
    facts: dict[str, Any] = {"reject_reasons": dict(reasons.most_common())}
    facts |= {name: [one for area in areas for one in area.facts[name]] for name in ("place_cells", "place_packs")}
    # Only a run on the whole source retries a file, or renumbers the rows that are named after their line.
    facts["needs_full_run"] = bool(plan.counts["retryable"] or reasons[NO_ID])
    return Receipt(tables=tables, counts=counts, facts=facts)
