"""`garner download`: fetches all that a run takes from the network, for nodes that have none."""

from dataclasses import dataclass, field

from garner_ray.pipeline import GOAL, config
from garner_ray.pipeline.freshness import stages_for
from garner_ray.pipeline.running import Pipeline, validate
from garner_ray.settings import Choices
from garner_ray.stages.fetch import FETCH
from garner_ray.stages.images import IMAGES
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import CityStore


@dataclass
class Downloaded:
    """What is now at hand for one city: the counts of its roads and photos, if they came from a service."""

    counts: dict[str, int] = field(default_factory=dict)
    encoder: str | None = None


def download_for(pipeline: Pipeline, city: CityStore, choices: Choices) -> Downloaded:
    """Fetch a city's outline, map, photos and encoder. Photos are chosen along the roads, so those are read too."""
    setup = config.setup_of(city, choices)
    validate(setup, GOAL, choices)
    stages = stages_for(GOAL, setup)
    roads = setup.settings.of(ROADS)
    downloaded = Downloaded()
    if FETCH in stages or roads.place or not roads.source:
        outcomes = pipeline.run(city, FETCH if FETCH in stages else ROADS, choices)
        downloaded.counts["roads"] = int(outcomes[ROADS].manifest.counts["roads"])
        if FETCH in outcomes:
            downloaded.counts["photos"] = int(outcomes[FETCH].manifest.counts["photos"])
    if IMAGES in stages and IMAGES.applies_to(setup):
        downloaded.encoder = IMAGES.sources(setup)["encoder"]
    if downloaded.encoder:
        IMAGES.fetch_weights(downloaded.encoder)
    return downloaded
