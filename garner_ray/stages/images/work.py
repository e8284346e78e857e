"""embed-svi: reads the source, encodes the photos that have no vector yet, and indexes them all by place."""

import logging
import uuid
from dataclasses import dataclass, field, replace

from garner_ray.errors import GarnerError, first_line
from garner_ray.execution.executor import Executor
from garner_ray.stages.images import Images, ImageSettings
from garner_ray.stages.images import catalog as rules
from garner_ray.stages.images.additions import added_photos, are_unrelated
from garner_ray.stages.images.cache import PhotoCache, check_photos, encoder_group, is_old, pack_batches
from garner_ray.stages.images.encoding import encode_photos
from garner_ray.stages.images.index import write_index
from garner_ray.stages.images.moves import FOLDER_RECEIPTS, reuse_renamed, with_earlier_folders
from garner_ray.stages.images.plan import Plan, Planner
from garner_ray.stages.images.precomputed import IMPORTED, import_vectors
from garner_ray.stages.images.reading import Catalog, read_geotags, scan_source, with_rows
from garner_ray.stages.images.review import review_encoder, review_photos
from garner_ray.stages.images.sources import REVISION
from garner_ray.stages.images.tars import index_tar
from garner_ray.stages.images.throughput import Throughput
from garner_ray.store import files
from garner_ray.store.city import LOOSE, SCRATCH, StageStore
from garner_ray.store.manifest import Manifest, Receipt, fingerprint

log = logging.getLogger(__name__)

# Checking, reviewing, following renames, reviewing those, encoding and finding nothing left take six rounds. The rest
# allow for files that are damaged meanwhile.
_MOST_ROUNDS = 9
# `garner clean` keeps these groups of receipts, since they spare a later run from opening every file.
_LOOKUPS = [check_photos.key, review_photos.key, read_geotags.key, index_tar.key, FOLDER_RECEIPTS]


def _remove_working_data(stage: StageStore) -> None:
    for folder in (SCRATCH, LOOSE):
        stage.remove_own_files(folder)


def _is_misread(executor: Executor, encoder: str, identity: str, cache: PhotoCache) -> bool | None:
    """Whether the store holds wrong vectors of this encoder from an earlier revision, or None if it cannot load."""
    if not any(map(is_old, cache.records())):
        return False
    try:
        is_misread = executor.one("reviewing the encoder", review_encoder, identity, name=encoder).facts["is_misread"]
    except GarnerError as error:  # An encoder that cannot load encodes nothing new, so no vectors mix.
        log.warning(f"The vectors of an earlier garner-ray are kept unchecked. {first_line(error)}")
        return None
    if is_misread:
        log.warning(f"An earlier garner-ray may have got the vectors of {encoder} wrong, so those are no longer used")
    return bool(is_misread)


@dataclass(frozen=True)
class _StageRun:
    executor: Executor
    settings: ImageSettings
    road_area: list[int]
    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    """A unique id for this run. A file that an earlier run found missing may be there now."""
    timings: Throughput = field(default_factory=Throughput)

    def finished_plan(self, catalog: Catalog, cache: PhotoCache, base: Manifest | None = None) -> Plan | None:
        """Alternate planning and work until every photo has a vector or is rejected, and return the final plan.

        With a `base`, the catalog holds only the photos added since. Return None if they need the whole source.
        """
        executor = self.executor
        run = self.run
        may_be_renamed = True
        catalog = with_rows(executor, catalog, run, are_all_new=bool(base))
        planner = Planner(executor, catalog, cache, self.road_area, keep_deleted=self.settings.keep_deleted, run=run)
        if base and (not catalog.rows or rules.looks_swapped(planner.sample)):
            return None
        rules.refuse_swapped(planner.sample, catalog.source.uri)
        for number in range(_MOST_ROUNDS):
            plan = planner.plan()
            refusal = plan.refusal(catalog.source)
            if base and (refusal or (number == 0 and not are_unrelated(executor, base, plan.tables["keys"]))):
                return None
            if refusal:
                _remove_working_data(executor.stage)
                raise refusal
            pending = plan.tables["pending"]
            if plan.tables["unchecked"]:
                executor.map("checking moved photos", check_photos, plan.tables["unchecked"], run=run)
            elif plan.tables["unreviewed"]:
                executor.map("looking for flat photos of 2:1", review_photos, plan.tables["unreviewed"])
            elif not pending:
                return plan
            elif catalog.vectors:
                import_vectors(executor, pending, catalog.vectors, catalog.spans, run)
            elif may_be_renamed and plan.tables["orphaned"]:
                reuse_renamed(executor, pending, plan.tables["orphaned"], plan.cache, group=cache.group, run=run)
                may_be_renamed = False
            else:
                may_be_renamed = False
                encode_photos(executor, pending, self.settings, self.timings, group=cache.group, run=run)
        folder = executor.stage.city.uri()
        raise GarnerError(f"Vectors that were stored in {folder} do not stay there. Check that disk.")

    def add_photos(self, base: Manifest, catalog: Catalog, group: str) -> Receipt | None:
        """Return the result `base` with the photos added since, or None if the source has changed in any other way."""
        added = added_photos(self.executor, base, catalog)
        if added is None:
            return None
        cache = PhotoCache(self.executor.stage, group, ignored_keys=set(base.facts["ledger"]))
        plan = self.finished_plan(added, cache, base) if added.rows or added.listing else Plan.empty()
        if plan is None:
            return None
        result = write_index(self.executor, plan, base)
        result.facts["ledger"] = base.facts["ledger"] + cache.keys()
        return result

    def embed_all(self, catalog: Catalog, group: str, encoder: str, identity: str) -> Receipt:
        """Plan the whole source, encode the photos that have no vector, and return the new result."""
        cache = PhotoCache(self.executor.stage, group)
        is_misread = False if catalog.vectors else _is_misread(self.executor, encoder, identity, cache)
        cache.uses_old_packs = not is_misread
        plan = self.finished_plan(catalog, cache)
        assert plan is not None
        result = write_index(self.executor, plan, None)
        result.facts["ledger"] = cache.keys()
        result.facts["needs_full_run"] |= is_misread is None  # New vectors must not join unchecked ones.
        return result


def _describe_source(result: Receipt, catalog: Catalog) -> None:
    source = catalog.source
    result.tables |= {"source_rows": catalog.rows, "source_listing": catalog.listing}
    if source.kind == "vectors":
        del result.tables["watched"]
        return
    result.facts |= {"source": source.uri, "revision": REVISION, "watches_s3": True}
    if source.folder:
        result.facts["listed_folder"] = source.folder
        result.tables["watched"] = catalog.listing


def _report_changes(result: Receipt, last: Manifest | None) -> None:
    kept = result.counts.get("kept")
    if kept:
        log.info(f"{kept:,} photos are gone, and keep their vectors. --set images.keep_deleted=false drops them.")
    fewer = last.counts.get("images", 0) - result.counts["reused"] if last else 0
    if fewer > 0:
        log.warning(
            f"{fewer:,} vectors of the last result are not in this one. They stay in the store, and are used again if "
            "their photos and their encoder are chosen again."
        )


def embed_svi(
    executor: Executor, settings: ImageSettings, source_ids: dict[str, str | None], road_area: list[int]
) -> Receipt:
    """Give every photo of the source a vector, reusing those that are stored, and index them by place."""
    assert settings.source is not None
    stage = executor.stage
    this_run = _StageRun(executor, settings, road_area)
    stage.refuse_foreign_manifest()
    pack_batches(executor, f"before {this_run.run}")  # An interrupted run, of any encoder, may have left some.
    source_id = source_ids["source"] or settings.source
    last = stage.manifest()
    catalog = scan_source(executor, settings.source, source_id, settings.encoding, this_run.run)
    catalog = replace(catalog, source=with_earlier_folders(stage, catalog.source))
    vectors = catalog.vectors
    name = settings.encoder
    identity = source_ids["encoder"]
    if vectors:
        log.info(f"{settings.source} has an embedding column, so no encoder runs")
        name = vectors.encoder
        identity = vectors.encoder
    if identity is None:
        raise GarnerError(f"--encoder {name} holds no model. Check the path, or put the folder back.")
    group = IMPORTED if vectors else encoder_group(identity)
    # A hash of all that decides a photo's outcome, apart from its row and its file. Of a table's path only the folder
    # counts, since fetch-svi names its table after its content.
    source = replace(catalog.source, uri=files.parent(settings.source))
    rules_id = fingerprint(source, group, settings.keep_deleted, road_area, REVISION, executor.version)
    result = None
    if last and last.facts.get("rules_id") == rules_id and not Images.of(last).has_unwatched_files:
        result = this_run.add_photos(last, catalog, group)
    if result is None:
        result = this_run.embed_all(catalog, group, name, identity)
    _describe_source(result, catalog)
    _report_changes(result, last)
    result.facts |= {"encoder": name, "encoder_id": identity, "rules_id": rules_id, "lookups": _LOOKUPS}
    if this_run.timings.photos:
        result.facts["encoding"] = this_run.timings.summary()
    _remove_working_data(stage)
    return result
