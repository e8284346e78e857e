"""What must be there before a stage can run, and the commands that would supply it."""

import shlex

from garner_ray import config
from garner_ray.config import Choices, Settings
from garner_ray.errors import GarnerError
from garner_ray.roads.settings import BUILT_IN_PLACES
from garner_ray.store import files
from garner_ray.store.city import CityStore, existing_city
from garner_ray.training.trained import read_model

_FILE_OPTIONS = {
    "roads.source": "--roads",
    "roads.boundary": "--boundary",
    "images.source": "--images",
    "evaluate.function": "--function",
    "evaluate.speeds": "--speeds",
    "evaluate.queries": "--queries",
}
_SERVICES = {
    "--source panoramax": "open photos, with no key",
    "--source mapillary": "open photos, with a token in MAPILLARY_TOKEN",
}


def with_built_in_place(city: CityStore, before: Choices, choices: Choices) -> Choices:
    if city.name in BUILT_IN_PLACES and not config.resolve(before | choices).roads.is_chosen:
        return choices | {"roads.place": BUILT_IN_PLACES[city.name]}
    return choices


def _offer(city: CityStore, problem: str, command: str, options: dict[str, str]) -> GarnerError:
    lines = [f"  garner {command} {city.options()} {option}  # {meaning}" for option, meaning in options.items()]
    return GarnerError("\n".join([f"{city.name} {problem}. Choose one:", *lines]))


def _require_file(option: str, uri: str) -> None:
    if not (files.info(uri) or files.is_folder(uri)):
        raise GarnerError(f"{option} {uri} does not exist. Check the path.")


def require_source(city: CityStore, stage: str, settings: Settings) -> list[str]:
    """The user's files that the stage's workers read."""
    if stage == "roads" and not settings.roads.is_chosen:
        options = {
            f"--place {shlex.quote(city.name.replace('-', ' '))}": "by its name in OpenStreetMap",
            "--bbox WEST,SOUTH,EAST,NORTH": "or --boundary FILE",
            "--roads FILE": "your own map",
        }
        raise _offer(city, "has no roads yet", "run", options)
    if stage == "images" and not (settings.images.source or settings.fetch.source):
        options = _SERVICES | {"--images FOLDER_OR_TABLE": "your own photos", "--no-images": "roads alone"}
        raise _offer(city, "has no photos", "run", options)
    if source := {"roads": settings.roads.source, "images": settings.images.source}.get(stage):
        _require_file(f"--{stage}", source)
    return [source] if source else []


def check_choices(city: CityStore, last: str, settings: Settings, choices: Choices) -> None:
    """What can be known to be wrong before anything is written or downloaded."""
    for name, option in _FILE_OPTIONS.items():
        if choices.get(name):
            _require_file(option, choices[name])
    if not settings.roads.is_chosen and (last != "images" or settings.fetch.source):
        require_source(city, "roads", settings)
    if last == "fetch" and not (settings.fetch.source and settings.images.enabled):
        raise _offer(city, "has no source of photos", "fetch-svi", _SERVICES)
    if choices.get("fetch.source"):
        from garner_ray.fetching.services import open_service

        open_service(settings.fetch)
    if city.name in (settings.train.model, *settings.train.with_cities):
        raise GarnerError(f"--model and --with-city name other cities than {city.name}, the one to embed.")
    for name in settings.train.with_cities if last in ("train", "evaluate") else ():
        existing_city(city.store, name)
    if choices.get("train.model"):
        read_model(city.store, choices["train.model"])
