"""Records which results of the earlier stages a trained result was made from, so that it outlives their reruns."""

from collections.abc import Mapping

from garner_ray.stages.declaration import AnyStage
from garner_ray.stages.fetch import FETCH
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.images import IMAGES
from garner_ray.stages.inputs import INPUTS
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Manifest


def with_record(city: CityStore, manifest: Manifest, earlier: Mapping[AnyStage, Manifest]) -> Manifest:
    """Return the manifest with the `earlier` stages' results as those that it was made from."""
    made_from = {}
    for stage, used in earlier.items():
        tables = {name: shards for name, shards in used.tables.items() if name not in stage.result.cache_tables}
        made_from[stage.name] = used.model_copy(update={"tables": tables})
    return manifest.model_copy(update={"made_from": made_from, "city_folder": city.uri()})


def with_recovered_record(city: CityStore, manifest: Manifest) -> Manifest:
    """Return the manifest with a record. One from an earlier release gets the present results that it provably used."""
    if manifest.city_folder:
        return manifest
    used: dict[AnyStage, Manifest] = {}
    readers = [manifest]
    for stage in (INPUTS, GRAPHS, IMAGES, FETCH, ROADS):
        present = city.stage(stage.name).manifest()
        if present is None:
            continue
        content_id = stage.result.of(present).content_id
        is_named = any(reader.inputs.get(f"{stage.name} result") == content_id for reader in readers)
        # Photos that were finished before the run are those that it used, even if the graphs have been rebuilt since.
        has_photos = "matches" in manifest.earlier_tables
        if is_named or (stage is IMAGES and has_photos and present.finished_at < manifest.finished_at):
            used[stage] = present
            readers.append(present)
    return with_record(city, manifest, used)
