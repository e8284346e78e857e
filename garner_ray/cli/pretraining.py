"""The `pretrain` command: it makes a city of each extract, trains one network on them all, and writes it."""

import re
from argparse import Namespace
from pathlib import PurePosixPath

from garner_ray.cli.parser import choices_of, store_of
from garner_ray.cli.results import checked_out
from garner_ray.errors import GarnerError
from garner_ray.pipeline import config
from garner_ray.pipeline.running import Pipeline
from garner_ray.printing import Summary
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


def pretrain(arguments: Namespace) -> Summary:
    store = store_of(arguments)
    out = checked_out(arguments, [".safetensors"])
    choices = choices_of(arguments)
    machines = {name: value for name, value in choices.items() if name.startswith(RUNTIME.key(""))}
    maps = [files.absolute(one) for one in arguments.maps if files.info(files.absolute(one))]
    named = [one for one in arguments.maps if files.absolute(one) not in maps]
    for missing in (one for one in named if "/" in one or ".osm" in one):
        raise GarnerError(f"{missing} does not exist. Check the path.")
    cities = [existing_city(store, name) for name in named]
    own = list[CityStore]()
    with Pipeline() as pipeline:
        for uri in maps:
            city = _city_of_map(pipeline, store, uri, "drive", machines)
            own.append(city)
            if len(ROADS.required(city)) < _CYCLING_BELOW_ROADS:
                own.append(_city_of_map(pipeline, store, uri, "bike", machines))
        names = list(dict.fromkeys(city.name for city in (*own, *cities)))
        host = CityStore(store, arguments.city or names[0])
        if host.name not in names:
            raise GarnerError(f"--city chooses which of the cities holds the checkpoints: {', '.join(names)}.")
        settings: Choices = {TRAIN.key(name): value for name, value in PRETRAINING.items()}
        settings[TRAIN.key("with_cities")] = [name for name in names if name != host.name]
        settings |= {
            name: value for name, value in choices.items() if name.startswith(TRAIN.key("")) and value is not None
        }
        manifest = _train_apart(pipeline, host, config.checked(settings), machines)
    counts = manifest.counts
    files.write(out, TRAIN.network_alone(host, Trained.of(manifest)))
    roads = sum(len(ROADS.required(CityStore(store, name))) for name in names)
    text = f"Trained on {roads:,} roads of {len(names)} networks for {counts['steps']:,} steps.\nWrote {out}"
    return Summary({"out": out, "cities": names, "roads": roads, "counts": counts}, text)
