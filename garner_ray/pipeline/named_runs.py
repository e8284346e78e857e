"""Named runs of a city: restores the results and settings that one was made with, and removes one."""

import logging

from garner_ray.errors import GarnerError
from garner_ray.pipeline import STAGES, config
from garner_ray.pipeline.moves import whereabouts
from garner_ray.settings import Choices
from garner_ray.stages.declaration import Setup
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.images import IMAGES
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN, Trained
from garner_ray.store import datasets, runs
from garner_ray.store.city import CityStore

log = logging.getLogger(__name__)


def _unchanged_source(city: CityStore, trained: Trained, stage_name: str, name: str) -> str | None:
    """Return where one of the run's sources is now, or None if it is gone or has other content."""
    manifest = trained.made_from[stage_name]
    path = manifest.sources.get(name)
    if path is None:
        return None
    places = whereabouts(path, trained.city_folder, city)
    found = next((place for place in places if datasets.source_id(place) == manifest.inputs.get(name)), None)
    if found:
        return found
    log.warning(f"{path} is gone or has changed since the run was made, so nothing more is read from it")
    return None


def _recorded_choices(city: CityStore, trained: Trained, train_inputs: Choices) -> Choices:
    graphs = trained.made_from[GRAPHS.name].inputs
    choices = {GRAPHS.key(name): graphs.get(name) for name in GRAPHS.settings().inputs()}
    names = [*TRAIN.settings().inputs(), *trained.card.get("settings", ())]
    choices |= {TRAIN.key(name): train_inputs.get(name) for name in names}
    choices |= {TRAIN.key("recipe"): trained.card["recipe"], TRAIN.key("model"): None, TRAIN.key("with_cities"): None}
    choices[ROADS.key("source")] = _unchanged_source(city, trained, ROADS.name, "source")
    choices[GRAPHS.key("road_vectors")] = _unchanged_source(city, trained, GRAPHS.name, "road_vectors")
    choices[IMAGES.key("enabled")] = IMAGES.name in trained.made_from
    if trained.encoder:
        present = config.resolve(config.remembered(city))
        choices[IMAGES.key("encoder")] = IMAGES.loadable_encoder(present, trained.encoder, trained.encoder_id)
    return choices


def setup_of_run(city: CityStore, name: str, choices: Choices) -> Setup:
    """Return a setup with the results of a named run. `choices` are those of the stage that is to run on it."""
    trained = TRAIN.named(city, name)
    store = city.stage(TRAIN.name)
    manifest = runs.read_run(store, name)
    used = [stage.name for stage in STAGES if f"{stage.name} result" in manifest.inputs]
    if trained.matches:
        used.append(IMAGES.name)
    if not trained.made_from.keys() >= set(used):
        raise GarnerError(
            f"An earlier garner-ray kept the run {name} without all that this command reads. To score it on your "
            f"labels, run: garner runs {city.options()} --labels FILE"
        )
    earlier = {stage.name: trained.earlier(stage) for stage in STAGES}
    results = {stage_name: result for stage_name, result in earlier.items() if result is not None}
    settings = config.resolve(_recorded_choices(city, trained, manifest.inputs) | choices)
    return Setup(runs.store_of_run(store, name), settings, results | {TRAIN.name: trained})


def remove_named_run(city: CityStore, name: str) -> None:
    """Forget a named run, and any scores that were kept for it. Its files stay until the city is cleaned."""
    runs.remove_run(city.stage(TRAIN.name), name)
    scores = city.stage(EVALUATE.name)
    if runs.is_taken(scores, name):
        runs.remove_run(scores, name)
