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


def _own_file(what: str, source: str) -> dict[str, list[str]]:
    name = PurePosixPath(source).name
    return {f"{what} from {name}.": [f"that of {name}"]}


def _sources(city: CityStore, roads: Shards, made_from: Mapping[str, Manifest]) -> dict[str, list[str]]:
    """Return the credit of each source of a result, with its licences."""
    sources = {}
    map_source = _source(made_from, ROADS.name)
    image_source = _source(made_from, GRAPHS.name, "road_vectors") or _source(made_from, IMAGES.name)
    if ROADS.name in made_from and ROADS.result.of(made_from[ROADS.name]).segments_outside_the_network is not None:
        sources[_OVERTURE_CREDIT] = [_OPEN_DATABASE]
    if _has_osm_ways(city, roads):
        sources[_OSM_CREDIT] = [_OPEN_DATABASE]
    elif map_source:
        sources |= _own_file("Roads", map_source)
    inputs = INPUTS.result.of(made_from[INPUTS.name]).columns if INPUTS.name in made_from else []
    if any(part.kind == "surroundings" for part in inputs) and _OSM_CREDIT not in sources:
        sources[_OSM_CREDIT.replace("Roads", "Surroundings")] = [_OPEN_DATABASE]
    if FETCH.name in made_from:
        fetched = FETCH.result.of(made_from[FETCH.name])
        credit = f"Photos by the contributors of {fetched.service}, under {', '.join(fetched.licences)}."
        sources[credit] = list(fetched.licences)
    elif image_source:
        sources |= _own_file("Images", image_source)
    return sources


def credits_of(city: CityStore, roads: Shards, made_from: Mapping[str, Manifest]) -> list[str]:
    """Return the credits of a result, given the manifests that it was made from, whatever the sources are today."""
    return list(_sources(city, roads, made_from))


def _about(city: CityStore, roads: Shards, made_from: Mapping[str, Manifest], date: str) -> dict[str, Any]:
    sources = _sources(city, roads, made_from)
    licences = sorted({licence for its_licences in sources.values() for licence in its_licences})
    images = made_from.get(IMAGES.name)
    encoder = images.facts["encoder_id"] if images else None
    found = {"city": city.name, "recipe": None, "model": None, "encoder": encoder, "version": __version__}
    return found | {"date": date, "licence": "; ".join(licences), "credits": list(sources)}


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
