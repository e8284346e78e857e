"""The steps that only the pretrained recipe has: it starts from a network, and ends by fitting a projection."""

import logging
from dataclasses import replace

import safetensors.torch
import torch

from garner_ray.execution.executor import Executor
from garner_ray.network.columns import Columns
from garner_ray.recipes.declaration import BASIS_PREFIX
from garner_ray.recipes.inputs import TAG_TARGETS, CityInputs
from garner_ray.recipes.pretrained import method
from garner_ray.recipes.pretrained.rows import NETWORK_PREFIX
from garner_ray.stages.inputs import INPUTS
from garner_ray.stages.train.fit import Job, model_bytes
from garner_ray.stages.train.model_file import TrainedModel
from garner_ray.stages.train.tags import read_tags
from garner_ray.store import files
from garner_ray.store.manifest import Receipt

log = logging.getLogger(__name__)


def with_tags(executor: Executor, inputs: CityInputs) -> CityInputs:
    """Return the inputs of the executor's city with the tags of its OSM map, for the network to predict."""
    city = executor.stage.city
    manifest = city.stage(INPUTS.name).manifest()
    source = manifest.sources.get("osm") if manifest else None
    if source and (source_id := files.source_id(source)):
        read = executor.one("reading tags", read_tags, source, source_id=source_id, roads=inputs.roads)
        if shards := read.tables.get("tags"):
            return replace(inputs, tags=Columns(kind="tags", form="label", names=list(TAG_TARGETS), shards=shards))
    log.warning(f"{city.name} has no OSM map at hand, so the network learns no tags from it")
    return inputs


def with_projection(executor: Executor, job: Job, fitted: Receipt) -> Receipt:
    """Fit the projection to the job's cities, and return `fitted` with a model file that holds it too."""
    jobs = {executor.stage.city.name: job} | job.others
    cities = {name: (one.inputs, one.prepared) for name, one in jobs.items()}
    tensors = method.fit_projection(executor, fitted.file("model"), cities, job.settings.seed)
    data = model_bytes({name: torch.tensor(values) for name, values in tensors.items()}, None, fitted.facts["model"])
    tables = fitted.tables | {"model": [executor.stage.write_bytes("model", data, extension="safetensors")]}
    return fitted.model_copy(update={"tables": tables})


def network_alone(model: TrainedModel) -> bytes:
    """Return a model file without what was fitted to its cities, for other cities to start from."""
    tensors = {
        name: values
        for name, values in safetensors.torch.load(model.data).items()
        if name.startswith(BASIS_PREFIX + NETWORK_PREFIX) or not name.startswith(BASIS_PREFIX)
    }
    return model_bytes(tensors, None, model.card | {"is_network_alone": True})
