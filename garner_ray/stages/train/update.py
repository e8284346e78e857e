"""Decides whether a model fits a city: its own after an update, so that its vectors stay put, or a given one."""

import logging
from typing import Any

from garner_ray.columns.named import Columns
from garner_ray.columns.profile import BUILT_IN_KINDS, InputProfile, differences, profile_inputs, unseen_columns
from garner_ray.errors import DamagedFileError, GarnerError
from garner_ray.execution.tasks import task
from garner_ray.stages.declaration import Run, Setup
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.images import UNKNOWN_ENCODER
from garner_ray.stages.inputs import INPUTS
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN, Trained
from garner_ray.stages.train.footprint import Footprint
from garner_ray.stages.train.model_file import TrainedModel, read_model_file
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Manifest, Receipt, Shards

log = logging.getLogger(__name__)

# A model is kept while the roads, and those with photos, are at most this many times those that it was fitted to.
_MAX_GROWTH = 2
# It is kept while at least this share of the roads lie in H3 cells that had roads then.
_MIN_KNOWN_SHARE = 0.5


def chosen_settings(setup: Setup) -> dict[str, Any]:
    """Return the settings that shape a model, by dotted name. The paths and contents of sources are not among them."""
    stages = [stage for stage in (*TRAIN.needs(setup), TRAIN) if stage.name in setup.settings]
    return {stage.key(name): value for stage in stages for name, value in setup.settings.of(stage).inputs().items()}


def sizes(roads: Shards, pooled: Shards | None) -> dict[str, int]:
    """Return the number of roads and of roads with photos, under the names that messages use."""
    return {"roads": sum(file.rows for file in roads), "roads with photos": sum(file.rows for file in pooled or [])}


@task("describe_city")
def describe_city(
    stage: StageStore, roads: Shards, *, columns: list[Columns], pooled: Shards | None, network: str
) -> Receipt:
    """Store a city's footprint, and return it with the profile of its inputs."""
    footprint = stage.write_arrays("footprint", **vars(Footprint.of(stage.city, roads, pooled)))
    profile = profile_inputs(stage.city, roads, columns, pooled, network)
    return Receipt(tables={"fitted_footprint": [footprint]}, facts={"fitted_inputs": profile.model_dump()})


def _described_now(run: Run) -> Receipt:
    shared: dict[str, Any] = {"pooled": run.result(GRAPHS).pooled, "network": run.settings.of(ROADS).network}
    shared["columns"] = run.result(INPUTS).columns if INPUTS in TRAIN.needs(run) else []
    return run.executor.one("describing the city", describe_city, run.result(ROADS).roads, **shared)


def own_inputs_for_card(run: Run) -> dict[str, Any]:
    """Return the entry with which a new model's card records the user's own inputs, if it is of one city with some."""
    # A study's variants have no sections for the earlier stages, and their models are not kept.
    has_inputs = ROADS.name in run.settings and INPUTS in TRAIN.needs(run)
    has_own = has_inputs and any(part.kind not in BUILT_IN_KINDS for part in run.result(INPUTS).columns)
    if not has_own or run.settings.of(TRAIN).with_cities:
        return {}
    return {"inputs": _described_now(run).facts["fitted_inputs"]}


def require_seen_columns(run: Run, card: dict[str, Any], owner: str) -> None:
    """Raise an error if a given model is blind to a column of the user's, as to one that is in another unit."""
    if "inputs" not in card:
        return
    present = InputProfile.model_validate(_described_now(run).facts["fitted_inputs"])
    found = unseen_columns(present, InputProfile.model_validate(card["inputs"]))
    if found:
        raise GarnerError(
            f"The inputs of {run.city.name} are unlike those that {owner} was fitted to: {found[0].text}. Give them "
            f"the same unit and classes, or add --without {found[0].without[0]}."
        )


def _fitted_city(run: Run, manifest: Manifest, before: Trained) -> Receipt:
    """Describe the city as it was when the model was fitted. Updates compare with that, so small changes add up."""
    if "fitted_inputs" in manifest.facts:
        tables = {"fitted_footprint": manifest.tables["fitted_footprint"]}
        described = Receipt(tables=tables, facts={"fitted_inputs": manifest.facts["fitted_inputs"]})
    else:
        shared: dict[str, Any] = {"pooled": before.pooled, "network": run.settings.of(ROADS).network}
        columns = before.input_columns(run.city)
        described = run.executor.one("describing the last run", describe_city, before.roads, columns=columns, **shared)
    described.facts["fitted_to"] = manifest.facts.get("fitted_to") or sizes(before.roads, before.pooled)
    return described


def _has_same_settings(run: Run, manifest: Manifest) -> bool:
    """Whether the settings, the starting network and a user's code are those that made the result in `manifest`."""
    # A manifest of an earlier release records this stage's settings alone.
    own = {TRAIN.key(name): manifest.inputs.get(name, value) for name, value in TRAIN.settings().inputs().items()}
    then = own | manifest.facts.get("settings", {})
    now = chosen_settings(run)
    is_own_start = run.settings.of(TRAIN).of_recipe.own_start or manifest.sources.get("pretrained")
    has_other_start = is_own_start and run.source_ids["pretrained"] != manifest.inputs.get("pretrained")
    is_same = all(now.get(name, value) == value for name, value in then.items())
    has_other_code = run.source_ids.get("code") not in (None, manifest.inputs.get("code"))
    return is_same and not (has_other_start or has_other_code or manifest.inputs.get("model"))


def _why_unfit(run: Run, before: Trained, fitted: Receipt) -> str | None:
    """Return why the earlier model does not suit the city as it is now, or None if it does."""
    roads = run.result(ROADS)
    graphs = run.result(GRAPHS)
    if roads.vocabulary != before.card["vocabulary"]:
        return "the roads have other attributes"
    present = _described_now(run)
    now, then = (Footprint(**run.city.read_arrays(one.file("fitted_footprint"))) for one in (present, fitted))
    is_encoder_known = graphs.encoder_id != UNKNOWN_ENCODER
    if graphs.encoder_id != before.encoder_id or now.has_other_photo_vectors(then, is_encoder_known=is_encoder_known):
        return "the photos' vectors are of another kind"
    for what, count in sizes(roads.roads, graphs.pooled).items():
        if count > _MAX_GROWTH * fitted.facts["fitted_to"][what]:
            return f"there are {count:,} {what}, and it was fitted to {fitted.facts['fitted_to'][what]:,}"
    if now.share_within(then) < _MIN_KNOWN_SHARE:
        return "most roads lie in other districts than it was fitted to"
    profiles = (InputProfile.model_validate(one.facts["fitted_inputs"]) for one in (present, fitted))
    found = differences(*profiles, same_place=True)
    if found:
        return f"the inputs are unlike those that it was fitted to: {found[0].text}"
    return None


def model_to_keep(run: Run) -> tuple[TrainedModel, Receipt] | None:
    """Return the city's model, and the entries of its manifest that stay true, unless a new model is to be made."""
    manifest = run.executor.stage.manifest()
    settings = run.settings.of(TRAIN)
    wants_new = settings.retrain or settings.of_recipe.is_pretraining
    if manifest is None or wants_new or manifest.version != TRAIN.code_version(run):
        return None
    before = Trained.of(manifest)
    read = {f"{need.name} result": run.result(need).content_id for need in TRAIN.needs(run)}
    # With unchanged inputs, the stage runs only to make lost files again, and does so as it first made them.
    is_repair = (read | run.source_ids).items() <= manifest.inputs.items() and not before.kept_since
    if (is_repair and not TRAIN.recipe(run).is_retired) or not _has_same_settings(run, manifest):
        return None
    try:
        run.city.read_bytes(before.model[0])  # Reading verifies the checksum.
        fitted = _fitted_city(run, manifest, before)
        reason = _why_unfit(run, before, fitted)
    except DamagedFileError as error:
        reason = f"{error.uri} is missing or damaged"
    if reason:
        log.warning(f"The earlier model is not kept, and so every vector moves: {reason}")
        return None
    facts = fitted.facts | {"kept_since": before.kept_since or manifest.finished_at}
    kept = Receipt(tables=fitted.tables | ({"losses": before.losses} if before.losses else {}), facts=facts)
    return read_model_file(run.city.uri(before.model[0].path)), kept
