"""Decides where each stage of one city among many runs."""

from collections.abc import Callable
from typing import Literal

from garner_ray.settings import RUNTIME
from garner_ray.stages.declaration import AnyStage, Setup
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.stages.fetch import FETCH
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.images import IMAGES
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN
from garner_ray.store import files

Place = Literal["core", "model", "cluster"]
"""`core`: in one task on one core, beside other cities. `model`: on a worker that keeps the encoder between cities, and
has a GPU if the cluster has any. `cluster`: spread over all the machines, as a single city's run is."""

# One core takes about a minute for a city of this size, in under 2 GiB.
_MOST_ROADS = 50_000
_MOST_MAP_BYTES = 50 << 20
# More photos than this keep a second GPU busy.
_MOST_PHOTOS = 8192
_MOST_VECTORS = 100_000


def _place_of_map(setup: Setup) -> Place:
    settings = setup.settings.of(ROADS)
    # A service's rate limit is for the whole run, so cities take turns at downloading.
    if settings.source is None or settings.place:
        return "cluster"
    found = files.info(settings.source)
    return "cluster" if found and found.size > _MOST_MAP_BYTES else "core"


def _place_of_photos(setup: Setup) -> Place:
    if not IMAGES.applies_to(setup):
        return "core"
    if setup.settings.of(IMAGES).encoders:
        return "cluster"
    if IMAGES.sources(setup)["encoder"] is None:
        return "core" if IMAGES.count_photos(setup, most=_MOST_VECTORS + 1) <= _MOST_VECTORS else "cluster"
    return "model" if IMAGES.count_photos(setup, most=_MOST_PHOTOS + 1) <= _MOST_PHOTOS else "cluster"


def _place_of_training(setup: Setup, has_gpu: Callable[[], bool]) -> Place:
    settings = setup.settings.of(TRAIN)
    if (settings.workers or 1) > 1:
        return "cluster"
    is_long = not (settings.model or settings.chosen.has_small_steps) and settings.of_recipe.trains
    wants_gpu = is_long or setup.settings.of(RUNTIME).device == "gpu"
    return "model" if wants_gpu and has_gpu() else "core"


def place_of(stage: AnyStage, setup: Setup, has_gpu: Callable[[], bool]) -> Place:
    """Return where the stage runs, given the results of those before it. `has_gpu` may start Ray to find out."""
    if stage is FETCH or TRAIN.other_cities(setup):
        return "cluster"
    if stage is ROADS:
        return _place_of_map(setup)
    if stage is IMAGES:
        return _place_of_photos(setup)
    if len(setup.result(ROADS)) > _MOST_ROADS or (setup.has(IMAGES) and len(setup.result(IMAGES)) > _MOST_VECTORS):
        return "cluster"
    if stage is TRAIN:
        return _place_of_training(setup, has_gpu)
    searches_on_gpu = stage is GRAPHS and setup.settings.of(RUNTIME).device == "gpu"
    has_studies = stage is EVALUATE and setup.settings.of(EVALUATE).studies
    return "cluster" if searches_on_gpu or has_studies else "core"
