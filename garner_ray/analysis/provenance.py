"""What a result was made from and under which licence, for a map's credits and a file's metadata."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from garner_ray.pipeline import STAGES
from garner_ray.stages.declaration import published
from garner_ray.stages.fetch import FETCH
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.images import IMAGES
from garner_ray.stages.inputs import INPUTS
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import Trained
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Manifest, Shards
from garner_ray.version import __version__

_OSM_CREDIT = "Roads © OpenStreetMap contributors, under the Open Database Licence (openstreetmap.org/copyright)."
_OVERTURE_CREDIT = "Roads from the Overture Maps Foundation."
_OPEN_DATABASE = "ODbL-1.0"


def _source(made_from: Mapping[str, Manifest], stage: str, name: str = "source") -> str | None:
    return made_from[stage].sources.get(name) if stage in made_from else None


def _has_osm_ways(city: CityStore, roads: Shards) -> bool:
    ways = (city.read_table(file, ["osm_way_ids"])["osm_way_ids"] for file in roads)
    return any(len(column.combine_chunks().flatten()) for column in ways)


def credits_of(city: CityStore, roads: Shards, made_from: Mapping[str, Manifest]) -> list[str]:
    """Return the credits of a result, given the manifests that it was made from, whatever the sources are today."""
    credits = []
    map_source = _source(made_from, ROADS.name)
    image_source = _source(made_from, GRAPHS.name, "road_vectors") or _source(made_from, IMAGES.name)
    if ROADS.name in made_from and ROADS.result.of(made_from[ROADS.name]).segments_outside_the_network is not None:
        credits.append(_OVERTURE_CREDIT)
    if _has_osm_ways(city, roads):
        credits.append(_OSM_CREDIT)
    elif map_source:
        credits.append(f"Roads from {PurePosixPath(map_source).name}.")
    inputs = INPUTS.result.of(made_from[INPUTS.name]).columns if INPUTS.name in made_from else []
    if any(part.kind == "surroundings" for part in inputs) and _OSM_CREDIT not in credits:
        credits.append(_OSM_CREDIT.replace("Roads", "Surroundings"))
    if FETCH.name in made_from:
        fetched = FETCH.result.of(made_from[FETCH.name])
        credits.append(f"Photos by the contributors of {fetched.service}, under {', '.join(fetched.licences)}.")
    elif image_source:
        credits.append(f"Images from {PurePosixPath(image_source).name}.")
    return credits


def _about(city: CityStore, roads: Shards, made_from: Mapping[str, Manifest], date: str) -> dict[str, Any]:
    credits = credits_of(city, roads, made_from)
    licences = []
    if any(credit == _OVERTURE_CREDIT or "OpenStreetMap contributors" in credit for credit in credits):
        licences.append(_OPEN_DATABASE)
    if FETCH.name in made_from:
        licences += FETCH.result.of(made_from[FETCH.name]).licences
    for credit in credits:
        if credit.startswith(("Roads from ", "Images from ")) and credit != _OVERTURE_CREDIT:
            licences.append(f"that of {credit.partition(' from ')[2].removesuffix('.')}")
    images = made_from.get(IMAGES.name)
    encoder = images.facts["encoder_id"] if images else None
    found = {"city": city.name, "recipe": None, "model": None, "encoder": encoder, "version": __version__}
    return found | {"date": date, "licence": "; ".join(licences), "credits": credits}


def about_run(city: CityStore, trained: Trained) -> dict[str, Any]:
    """Return what a file of a trained result says of itself. It names no folder, since the file may be shared."""
    about = _about(city, trained.roads, trained.made_from, trained.finished_at)
    model = PurePosixPath(trained.model[0].path).stem.removeprefix("model-")
    return about | {"recipe": trained.card["recipe"], "model": model, "encoder": trained.encoder_id}


def about_stage(city: CityStore, name: str) -> dict[str, Any]:
    """Return what a file of a stage before training says of itself."""
    stages = STAGES[: [stage.name for stage in STAGES].index(name) + 1]
    manifests = {stage.name: manifest for stage, manifest in published(city, stages).items()}
    roads = manifests[ROADS.name].tables["roads"] if ROADS.name in manifests else []
    return _about(city, roads, manifests, manifests[name].finished_at)
