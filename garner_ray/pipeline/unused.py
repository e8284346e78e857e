"""Finds the settings that would have no effect. Choosing one is an error, so that none is ignored."""

from collections.abc import Iterator

import pyarrow.parquet as pq

from garner_ray.errors import GarnerError
from garner_ray.pipeline import config
from garner_ray.settings import Choices, Settings, Unused
from garner_ray.stages.declaration import AnyStage
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.stages.fetch import FETCH
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.images import ENCODER_KEY, IMAGES, embedding_column, encoder_id
from garner_ray.stages.inputs import INPUTS
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN
from garner_ray.store import files
from garner_ray.store.city import CityStore


def _all_but(stage: AnyStage, *used: str) -> list[str]:
    return [stage.key(name) for name in stage.settings.model_fields if name not in used]


def _holds_other_vectors(table: str, encoder: str) -> bool:
    """Whether the table holds vectors that are not from `encoder`. Naming their own is useful, for search by photo."""
    if not embedding_column(table):
        return False
    with files.open_seekable(table) as file:
        named = (pq.read_schema(file).metadata or {}).get(ENCODER_KEY.encode(), b"")
    return bool(named.decode(errors="replace") != encoder_id(encoder))


def _unused_for_photos(settings: Settings, last: "AnyStage | None", choices: Choices) -> Iterator[Unused]:
    images = settings.of(IMAGES)
    source = IMAGES.key("source")
    service = FETCH.key("source")
    if not images.enabled:
        names = [*_all_but(IMAGES, "enabled"), GRAPHS.key("radius_m"), INPUTS.key("phrases")]
        if last is not FETCH:
            names += _all_but(FETCH)
        reason = "no photos are used (--no-images). Leave it out, or use photos with --images or --source"
        yield Unused(names, IMAGES.key("enabled"), reason)
    # fetch-svi has its own error for a missing photo service, which lists the choices.
    if not settings.of(FETCH).source and last is not FETCH:
        yield Unused(_all_but(FETCH), service, "no photos are downloaded. Leave it out, or add --source")
    if settings.of(GRAPHS).road_vectors and last not in (FETCH, IMAGES):
        reason = f"{GRAPHS.key('road_vectors')} takes the place of photos. Leave out one of them"
        yield Unused([source, service], GRAPHS.key("road_vectors"), reason)
    # Test the choice first, so that the source is opened only if need be.
    encoding = IMAGES.key("encoding")
    is_downloaded = settings.of(FETCH).source
    if choices.get(encoding) and (is_downloaded or (images.source and files.is_folder(images.source))):
        yield Unused([encoding], source, "the photos do not come from a table. Leave it out")
    # Photos among an evaluation's queries are still encoded.
    encoder = IMAGES.key("encoder")
    has_own_encoder = choices.get(encoder) and not settings.of(EVALUATE).queries
    if has_own_encoder and images.source and _holds_other_vectors(images.source, images.encoder):
        reason = f"{images.source} holds vectors, so no encoder runs. Leave it out, or give the photos themselves"
        yield Unused([encoder], source, reason)


def _unused_for_training(settings: Settings) -> Iterator[Unused]:
    train = settings.of(TRAIN)
    if train.model:
        reason = "nothing is trained with --model. Leave it out, or train again with --set train.model="
        yield Unused([*_all_but(TRAIN, "model"), *map(TRAIN.key, train.model_extra or ())], TRAIN.key("model"), reason)
    for names, cause, reason in train.unused():
        yield Unused(list(map(TRAIN.key, names)), TRAIN.key(cause), reason)
    if settings.of(GRAPHS).similarity_graph != "threshold":
        reason = f"the similarity graph is kNN. Leave it out, or add --set {GRAPHS.key('similarity_graph')}=threshold"
        yield Unused([GRAPHS.key("threshold")], GRAPHS.key("similarity_graph"), reason)


def unused_settings(settings: Settings, last: "AnyStage | None", choices: Choices) -> Iterator[Unused]:
    """Yield the settings that have no effect. `last` is the last stage that the command runs, if it runs any."""
    yield from _unused_for_photos(settings, last, choices)
    if settings.of(ROADS).source:
        reason = "the map is a file of yours, so none is downloaded. Leave it out"
        yield Unused([ROADS.key("largest_download_gb")], ROADS.key("source"), reason)
    evaluate = settings.of(EVALUATE)
    if not evaluate.studies:  # A study varies the graphs, and trains models of its own.
        yield from _unused_for_training(settings)
    if last is EVALUATE and not evaluate.studies:
        reason = "only a study trains further models. Leave it out, or add --study"
        yield Unused([EVALUATE.key("seeds")], EVALUATE.key("studies"), reason)
    if last is EVALUATE and not (any(evaluate.files().values()) or evaluate.named_files()):
        reason = "no table is given. Leave it out, or add --function, --speeds or --queries"
        yield Unused([EVALUATE.key("encoding")], EVALUATE.key("function"), reason)


def refuse_unused(settings: Settings, last: "AnyStage | None", choices: Choices) -> None:
    """Raise an error for any of the `choices` that another of the `settings` leaves without effect."""
    for names, _, reason in unused_settings(settings, last, choices):
        for name in names:
            if choices.get(name) is not None:
                raise GarnerError(f"{config.display_name(name)} has no effect, because {reason}.")


def refuse_unread(choices: Choices, read: tuple[str, ...], command: str) -> None:
    """Raise an error for any choice that `command` does not read. `read` has the prefixes of the names that it does."""
    for name, value in choices.items():
        if value is not None and not name.startswith(read):
            raise GarnerError(f"{config.display_name(name)} has no effect on {command}. Leave it out.")


def refuse_changes(city: CityStore, choices: Choices, command: str) -> None:
    """Raise an error for any choice that differs from what the city was built with, since `command` builds nothing."""
    before = config.remembered(city)
    config.require_recipe_settings(before, choices)
    then = config.resolve(before)
    now = config.resolve(before | choices)
    for name in sorted(name for name in choices if config.option_of(name).is_remembered):
        section, _, field = name.partition(".")
        old, new = (getattr(settings[section], field, None) for settings in (then, now))
        if str(old) != str(new):  # A setting of a user's recipe is text if it was typed, and a number from a file.
            raise GarnerError(
                f"{name} has no effect on {command}, which takes {city.name} as it was built. Leave it "
                f"out, or first give it to: garner run {city.options()}"
            )
