"""Pretraining: makes a city of each extract, trains one network on them all, and writes it as a model file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from garner_ray.errors import GarnerError
from garner_ray.pipeline import config
from garner_ray.pipeline.running import Pipeline
from garner_ray.recipes import PRETRAINING
from garner_ray.settings import RUNTIME, Choices
from garner_ray.stages.declaration import Setup
from garner_ray.stages.images import IMAGES
from garner_ray.stages.inputs import INPUTS
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN, Trained
from garner_ray.store import files
from garner_ray.store.city import CityStore, existing_city
from garner_ray.store.manifest import Manifest

# An extract with fewer roads to drive on is also read as a cycling network, which adds service roads and paths.
_CYCLING_BELOW_ROADS = 10_000


@dataclass(frozen=True)
class Pretraining:
    """What a network was trained on, and for how long."""

    cities: list[str]
    roads: int
    counts: dict[str, int | float]
    """The counts of the training's manifest, such as `steps`."""


def _city_of_map(pipeline: Pipeline, store: str, uri: str, network: str, machines: Choices) -> CityStore:
    """Return the city that holds one network of an extract, with its roads read. No city of the user's is changed."""
    stem = re.sub(r"\W+", "_", PurePosixPath(uri).name.partition(".")[0])[:48]
    city = CityStore(store, f"{stem}-{network}")
    choices = {ROADS.key("source"): uri, ROADS.key("network"): network, IMAGES.key("enabled"): False}
    before = config.remembered(city)
    if before and any(before.get(name) != value for name, value in choices.items()):
        raise GarnerError(f"The store has a city {city.name!r} that is not from {uri}. Use another --store.")
    pipeline.run(city, ROADS, config.checked(choices) | machines)
    return city


def _train_apart(pipeline: Pipeline, host: CityStore, settings: Choices, machines: Choices) -> Manifest:
    """Train with these settings alone. The host keeps its own model and settings, and only holds the working files."""
    outcomes = pipeline.run(host, INPUTS, machines)
    results = {stage.name: stage.result.of(outcome.manifest) for stage, outcome in outcomes.items()}
    sources = {name: value for name, value in config.remembered(host).items() if not name.startswith(TRAIN.key(""))}
    setup = Setup(host, config.resolve(sources | settings | machines), results)
    return pipeline.run_apart(TRAIN, setup, TRAIN.pretraining_folder)


def _cities_of_extract(pipeline: Pipeline, store: str, uri: str, machines: Choices) -> list[CityStore]:
    """Return the city of an extract's driving network, and that of its cycling network too if the first is small."""
    driving = _city_of_map(pipeline, store, uri, "drive", machines)
    if len(ROADS.required(driving)) >= _CYCLING_BELOW_ROADS:
        return [driving]
    return [driving, _city_of_map(pipeline, store, uri, "bike", machines)]


def _extracts_and_cities(store: str, maps: Sequence[str]) -> tuple[list[str], list[CityStore]]:
    """Sort `maps` into the paths of extracts, and the cities of the store that the other entries name."""
    extracts = []
    names = []
    for entry in maps:
        if files.info(files.absolute(entry)):
            extracts.append(files.absolute(entry))
        elif "/" in entry or ".osm" in entry:
            raise GarnerError(f"{entry} does not exist. Check the path.")
        else:
            names.append(entry)
    return extracts, [existing_city(store, name) for name in names]


def pretrain(store: str, maps: Sequence[str], choices: Choices, *, host_name: str | None, out: str) -> Pretraining:
    """Train one network on `maps`, each an OSM extract or the name of a city in the store, and write it to `out`.

    The city `host_name`, or else the first, holds the checkpoints.
    """
    machines = config.starting_with(RUNTIME.key(""), choices)
    chosen = config.starting_with(TRAIN.key(""), choices)
    extracts, named_cities = _extracts_and_cities(store, maps)
    with Pipeline() as pipeline:
        new_cities = [city for uri in extracts for city in _cities_of_extract(pipeline, store, uri, machines)]
        names = list(dict.fromkeys(city.name for city in (*new_cities, *named_cities)))
        host = CityStore(store, host_name or names[0])
        if host.name not in names:
            raise GarnerError(f"--city chooses which of the cities holds the checkpoints: {', '.join(names)}.")
        settings: Choices = {TRAIN.key(name): value for name, value in PRETRAINING.items()}
        settings[TRAIN.key("with_cities")] = [name for name in names if name != host.name]
        settings |= {name: value for name, value in chosen.items() if value is not None}
        manifest = _train_apart(pipeline, host, config.checked(settings), machines)
    files.write(out, TRAIN.network_alone(host, Trained.of(manifest)))
    roads = sum(len(ROADS.required(CityStore(store, name))) for name in names)
    return Pretraining(cities=names, roads=roads, counts=manifest.counts)
