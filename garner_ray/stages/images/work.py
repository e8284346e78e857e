"""embed-svi: reads the source, encodes the photos that have no vector yet, and indexes them all by place."""

import logging
import uuid
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from garner_ray.errors import GarnerError, first_line
from garner_ray.geo.cells import HALO_RESOLUTION
from garner_ray.runtime.cluster import Cluster, map_parts
from garner_ray.stages.images import ImageSettings, parts
from garner_ray.stages.images.encoding import encode_photos
from garner_ray.stages.images.ledger import check_photos, is_old, pack_what_was_left
from garner_ray.stages.images.moves import FOLDER_RECEIPTS, reuse_renamed, with_earlier_folders
from garner_ray.stages.images.plan import REJECT_SCHEMA, Plan, Planner
from garner_ray.stages.images.precomputed import IMPORTED, import_vectors
from garner_ray.stages.images.reading import Catalog, read_geotags, read_source
from garner_ray.stages.images.review import review_encoder, review_photos
from garner_ray.stages.images.sources import REVISION
from garner_ray.stages.images.tars import index_tar
from garner_ray.stages.images.waits import Waits
from garner_ray.store import files
from garner_ray.store.city import LOOSE, SCRATCH, StageStore
from garner_ray.store.manifest import Receipt, StoredFile, combine, fingerprint
from garner_ray.store.receipts import Tasks

_PLACES_ROWS = 50_000

log = logging.getLogger(__name__)

# Checking, reviewing, following renames, reviewing those, encoding and finding nothing left take six. The rest are for
# files that are damaged on the way.
_MOST_ROUNDS = 9


def _count(flags: pa.ChunkedArray) -> int:
    return int(pc.sum(flags).as_py() or 0)


def _without_copies(placed: pa.Table) -> pa.Table:
    """Of the photos with the same content and position, one stays: if it can be, one whose file is there."""
    photos = placed.select(["checksum", "lon", "lat", "is_kept", "may_be_copy"]).to_pandas()
    ranked = photos.sort_values(["may_be_copy", "is_kept"], kind="stable")
    is_copy = ranked.duplicated(["checksum", "lon", "lat"]) & ranked["may_be_copy"] & ranked["checksum"].notna()
    return placed.filter(~is_copy.sort_index().to_numpy())


def _write_places(stage: StageStore, area: int, *, sent: list[StoredFile], packs: list[int]) -> Receipt:
    """`packs` is the packs in use, in rising order. A pack's place in it is its `shard`."""
    placed = _without_copies(received := parts.receive_area(stage, sent, area))
    kept = _count(placed["is_kept"])
    # A deleted file that is back under another name was renamed, and is no copy.
    copies = len(received) - len(placed) - (_count(received["is_kept"]) - kept)
    shards = pa.array(np.searchsorted(packs, placed["pack"].to_numpy()), pa.int32())
    places = placed.append_column("shard", shards).select(["image_id", "lon", "lat", "cell", "shard", "row"])
    pieces = list(parts.resized([places], _PLACES_ROWS))
    return Receipt(
        tables={"places": [stage.write_table("places", piece) for piece in pieces]},
        counts={"images": len(placed), "encoded": _count(placed["is_fresh"]), "kept": kept, "copies": copies},
        facts={"cells": [[piece["cell"][0].as_py(), piece["cell"][-1].as_py()] for piece in pieces]},
    )


def write_index(tasks: Tasks, plan: Plan) -> Receipt:
    """For a plan that leaves nothing to do."""
    sent, areas = parts.split_by_place(tasks, plan.tables["placed"], HALO_RESOLUTION)
    written = map_parts(tasks, "indexing places", _write_places, areas, sent=sent, packs=list(plan.packs))
    rejects = plan.tables["rejects"] or [tasks.stage.write_table("rejects", pa.schema(REJECT_SCHEMA).empty_table())]
    index = combine(written)
    images, encoded = index.counts["images"], index.counts["encoded"]
    counts = {"images": images, "rejected": plan.reasons.total(), "encoded": encoded, "reused": images - encoded}
    return Receipt(
        tables={"vectors": list(plan.packs.values()), "places": index.tables["places"], "rejects": rejects},
        counts=counts | {name: index.counts[name] for name in ("kept", "copies") if index.counts[name]},
        facts={
            "reject_reasons": dict(plan.reasons.most_common()),
            "place_cells": [cells for area in written for cells in area.facts["cells"]],
        },
    )


def _remove_working_data(stage: StageStore) -> None:
    for folder in (SCRATCH, LOOSE):
        stage.remove_own_files(folder)


def _result(tasks: Tasks, catalog: Catalog, plan: Plan) -> Receipt:
    source, result = catalog.source, write_index(tasks, plan)
    # `garner clean` keeps these receipts, since they spare a later run from opening every file.
    result.facts["lookups"] = [function.__name__ for function in (check_photos, review_photos, read_geotags, index_tar)]
    result.facts["lookups"].append(FOLDER_RECEIPTS)
    if source.kind != "vectors":
        is_listed_here = source.folder and not files.is_s3(source.folder)
        result.tables["watched"] = catalog.listing if is_listed_here else plan.tables["watched"]
        result.facts |= {"source": source.uri, "revision": REVISION}
        result.facts |= {"listed_folder": source.folder} if source.folder else {}
    if kept := result.counts.get("kept"):
        log.info(f"{kept:,} photos are gone, and keep their vectors. --set images.keep_deleted=false drops them.")
    last = tasks.stage.manifest()  # An evaluation's, which counts no images, when that encodes its queries.
    if last and (fewer := last.counts.get("images", 0) - result.counts["reused"]) > 0:
        log.warning(
            f"{fewer:,} vectors of the last result are not in this one. They stay in the store, and are used again if "
            "their photos and their encoder are chosen again."
        )
    return result


def _is_misread(tasks: Tasks, encoder: str, identity: str, group: str) -> bool:
    """Whether the store holds vectors that an earlier revision made wrongly with this encoder."""
    if not any(map(is_old, tasks.stage.receipts(group))):
        return False
    try:
        is_misread = tasks.one("reviewing the encoder", review_encoder, identity, name=encoder).facts["is_misread"]
    except GarnerError as error:  # Then it encodes nothing new either, so no vectors mix.
        log.warning(f"The vectors of an earlier garner-ray are kept unchecked. {first_line(error)}")
        return False
    if is_misread:
        log.warning(f"An earlier garner-ray got the vectors of {encoder} wrong, so those are no longer used")
    return bool(is_misread)


def embed_svi(
    tasks: Tasks, settings: ImageSettings, source_ids: dict[str, str | None], road_area: list[int], cluster: Cluster
) -> Receipt:
    assert settings.source is not None
    # Tells what this run has found out from what an earlier one did: a file that was missing then may be there now.
    run, waits = uuid.uuid4().hex, Waits()
    tasks.stage.refuse_foreign_manifest()
    pack_what_was_left(tasks, run)
    catalog = read_source(tasks, settings.source, source_ids["source"] or settings.source, settings.encoding, run)
    catalog = replace(catalog, source=with_earlier_folders(tasks.stage, catalog.source))
    if vectors := catalog.vectors:
        log.info(f"{settings.source} has an embedding column, so no encoder runs")
    name, identity = (vectors.encoder, vectors.encoder) if vectors else (settings.encoder, source_ids["encoder"])
    if identity is None:
        raise GarnerError(f"--encoder {name} holds no model. Check the path, or put the folder back.")
    group = IMPORTED if vectors else f"encoded-{fingerprint(identity)}"
    planner = Planner(tasks, catalog, group, road_area=road_area, keep_deleted=settings.keep_deleted, run=run)
    with_old_packs = bool(vectors) or not _is_misread(tasks, name, identity, group)
    may_be_renamed = True
    for _ in range(_MOST_ROUNDS):
        plan = planner.plan(with_old_packs=with_old_packs)
        if refusal := plan.refusal(catalog.source):
            _remove_working_data(tasks.stage)
            raise refusal
        if unchecked := plan.tables["unchecked"]:
            map_parts(tasks, "checking moved photos", check_photos, unchecked, lasting=True, run=run)
        elif unreviewed := plan.tables["unreviewed"]:
            map_parts(tasks, "looking for flat photos of 2:1", review_photos, unreviewed, lasting=True)
        elif not (pending := plan.tables["pending"]):
            break
        elif vectors:
            import_vectors(tasks, pending, vectors, catalog.spans, run)
        elif may_be_renamed and plan.tables["departed"]:
            reuse_renamed(tasks, pending, plan.tables["departed"], plan.ledger, group=group, run=run)
            may_be_renamed = False
        else:
            may_be_renamed = False
            encode_photos(tasks, pending, settings, cluster, waits, group=group, run=run)
    else:
        raise GarnerError(f"Vectors that were stored in {tasks.stage.city.uri()} do not stay there. Check that disk.")
    result = _result(tasks, catalog, plan)
    result.facts |= {"encoder": name, "encoder_id": identity} | ({"encoding": waits.summary()} if waits.photos else {})
    _remove_working_data(tasks.stage)
    return result
