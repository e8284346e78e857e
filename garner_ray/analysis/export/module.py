"""Makes the torch module of a finished city."""

import tempfile
from dataclasses import dataclass

import safetensors.numpy

from garner_ray.analysis.embedded import EmbeddedCity
from garner_ray.errors import GarnerError
from garner_ray.execution.in_process import InProcessExecutor
from garner_ray.recipes import recipe_named
from garner_ray.recipes.declaration import BASIS_PREFIX
from garner_ray.recipes.parts import with_prefix
from garner_ray.recipes.road_encoder import RoadEncoder
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import StoredFile

_WORKING_FOLDER = "module"


@dataclass(frozen=True)
class _Overlay(CityStore):
    """A temporary city that reads another's files. So working files are made again without writing to the store."""

    below: CityStore

    def read_bytes(self, file: StoredFile) -> bytes:
        is_new = file.path.startswith(f"{_WORKING_FOLDER}/")
        return super().read_bytes(file) if is_new else self.below.read_bytes(file)


def road_encoder(city: EmbeddedCity) -> RoadEncoder:
    """Return the city's model with its inputs. It takes about as long as embedding the city does on one core."""
    trained = city.trained
    recipe = recipe_named(trained.card["recipe"])
    if recipe.is_retired:
        raise GarnerError(f"The {recipe.name} recipe of an earlier release has no module. Train with another --recipe.")
    method = recipe.load()
    inputs = trained.city_inputs(trained.card["ablation"], recipe)
    model = city.store.read_arrays(trained.model[0])
    basis = with_prefix(model, BASIS_PREFIX)
    with tempfile.TemporaryDirectory(prefix="garner-module-") as folder:
        executor = InProcessExecutor(_Overlay(folder, city.store.name, city.store).stage(_WORKING_FOLDER))
        prepared = method.prepare(executor, inputs, safetensors.numpy.save(basis) if basis else None)
        roads = method.road_arrays(executor, inputs, prepared, model)
    return RoadEncoder(trained.card, model, roads, city.table["road_id"].to_pylist())
