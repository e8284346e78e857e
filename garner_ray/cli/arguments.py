"""Turns parsed arguments into what the API takes: a store, cities, choices of settings, and files to write."""

from argparse import Namespace
from typing import Any

from garner_ray.api.destinations import Destination
from garner_ray.errors import GarnerError
from garner_ray.pipeline import config
from garner_ray.pipeline.lists import Appended, merge_appended
from garner_ray.pipeline.unused import unused_settings
from garner_ray.settings import Choices
from garner_ray.stages.fetch import FETCH
from garner_ray.stages.images import IMAGES
from garner_ray.store import files
from garner_ray.store.city import CityStore, default_store, existing_city, list_cities

_FILE_OPTIONS = (
    "config", "labels", "for_city_labels", "photo", "queries", "route", "predictor", "among", "shapes", "calibrate",
)  # fmt: skip


def store_of(arguments: Namespace) -> str:
    """Return the store that `--store` names, or else the default one."""
    return files.absolute(arguments.store) if arguments.store else default_store()


def options_of(arguments: Namespace) -> Choices:
    """Return the choices that were given by their own flags, such as `--steps`."""
    options = config.checked({name: value for name, value in vars(arguments).items() if "." in name})
    return {name: Appended(value) if isinstance(value, list) else value for name, value in options.items()}


def typed_choices(arguments: Namespace) -> Choices:
    """Return the choices on the command line, without those of the config file."""
    return config.from_assignments(arguments.set) | options_of(arguments)


def choices_of(arguments: Namespace) -> Choices:
    """Return all the command's choices. Flags override `--set`, which overrides `--config`; repeatable ones append."""
    options = options_of(arguments)
    assigned = config.from_assignments(arguments.set)
    typed = assigned | options
    for name, flag in ((IMAGES.key("source"), "--images"), (FETCH.key("source"), "--source")):
        if typed.get(name) and typed.get(IMAGES.key("enabled")) is False:
            raise GarnerError(f"{flag} and --no-images contradict each other. Give one of them.")
    # Check `--set` and the options together: alternatives on one command line are an error, not an override.
    config.checked({name: value for part in (assigned, options) for name, value in part.items() if value is not None})
    from_file = config.from_file(arguments.config) if arguments.config else {}
    choices = from_file | assigned | merge_appended(from_file | assigned, options)
    # Drop the file's settings that the command line leaves without effect, such as the encoder with `--no-images`.
    for names, cause, _ in unused_settings(config.resolve(choices), vars(arguments).get("last"), from_file):
        if cause in typed:
            choices = {name: value for name, value in choices.items() if name in typed or name not in names}
    return choices


def stored_cities(arguments: Namespace) -> list[CityStore]:
    """Return the cities that `--city` names, which must exist, or else all the cities in the store."""
    store = store_of(arguments)
    if getattr(arguments, "cities", None):
        return [existing_city(store, name) for name in dict.fromkeys(arguments.cities)]
    if getattr(arguments, "city", None) is None:
        return [CityStore(store, name) for name in list_cities(store)]
    return [existing_city(store, arguments.city)]


def stored_city(arguments: Namespace) -> CityStore:
    """Return the city that `--city` names, or else the store's only city."""
    cities = stored_cities(arguments)
    if len(cities) != 1:
        names = ", ".join(city.name for city in cities) or "no city"
        raise GarnerError(f"Say which city with --city. The store {store_of(arguments)} has {names}.")
    return cities[0]


def flag_of(name: str) -> str:
    """Return the flag whose value argparse keeps under `name`: `--for-city` for `for_city`."""
    return "--credit" if name == "credits" else f"--{name.replace('_', '-')}"


def given_options(arguments: Namespace, *names: str) -> dict[str, Any]:
    """Return the values of those of the named options that are on the command line."""
    values = {name: getattr(arguments, name) for name in names}
    return {name: value for name, value in values.items() if value not in (None, []) and value is not False}


def destination(arguments: Namespace, option: str = "out") -> Destination:
    """Return the file that an option names for writing, which must not be any of those that the command reads."""
    read_now = []
    for name in _FILE_OPTIONS:
        path = getattr(arguments, name, None)
        if path:
            read_now.append(("the shapes" if name == "shapes" else flag_of(name), files.absolute(path)))
    choices = choices_of(arguments)
    read_now += [(name, uri) for name, uri in choices.items() if uri and config.option_of(name).is_file]
    for name, entries in choices.items():  # Layers, and the further labels and vectors of an evaluation.
        if isinstance(entries, list):
            read_now += [(name, one["file"]) for one in entries if isinstance(one, dict) and "file" in one]
    return Destination(getattr(arguments, option), store_of(arguments), flag_of(option), read_now)
