"""From parsed options to cities and settings."""

import re
from argparse import Namespace

from garner_ray import config
from garner_ray.errors import GarnerError
from garner_ray.store import files
from garner_ray.store.city import CityStore, default_store, existing_city, list_cities


def store_of(arguments: Namespace) -> str:
    return files.absolute(arguments.store) if arguments.store else default_store()


def choices_of(arguments: Namespace) -> config.Choices:
    options = {name: value for name, value in vars(arguments).items() if "." in name}
    for name, flag in (("images.source", "--images"), ("fetch.source", "--source")):
        if options.get(name) and options.get("images.enabled") is False:
            raise GarnerError(f"{flag} and --no-images contradict each other. Give one of them.")
    from_file = config.from_file(arguments.config) if arguments.config else {}
    return config.layered(from_file, config.from_assignments(arguments.set), config.checked(options))


def city_name(arguments: Namespace, choices: config.Choices) -> str | None:
    """Without `--city`, `--place 'Lyon, France'` makes the city `lyon`."""
    from_place = re.sub(r"\W+", "-", (choices.get("roads.place") or "").partition(",")[0].lower()).strip("-")
    return arguments.city if arguments.city is not None else from_place[:64] or None


def stored_cities(arguments: Namespace) -> list[CityStore]:
    """The city that `--city` names, which must be in the store, or else all that are."""
    store = store_of(arguments)
    if arguments.city is None:
        return [CityStore(store, name) for name in list_cities(store)]
    return [existing_city(store, arguments.city)]


def stored_city(arguments: Namespace) -> CityStore:
    cities = stored_cities(arguments)
    if len(cities) != 1:
        names = ", ".join(city.name for city in cities) or "no city"
        raise GarnerError(f"Say which city with --city. The store {store_of(arguments)} has {names}.")
    return cities[0]
