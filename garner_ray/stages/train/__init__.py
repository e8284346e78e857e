"""train: fits a recipe's model, and embeds every road."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, Self

import pyarrow as pa
from pydantic import AliasPath, Field

from garner_ray.columns.named import Columns, vector_name
from garner_ray.errors import GarnerError
from garner_ray.execution.capacity import Capacity, Workers
from garner_ray.printing import Summary
from garner_ray.recipes import chosen_recipe, default_recipe, is_of_network, recipe_named
from garner_ray.recipes.declaration import Recipe
from garner_ray.recipes.inputs import CityInputs
from garner_ray.settings import Choices, Settings
from garner_ray.stages.declaration import (
    AnyStage,
    Exports,
    R,
    Result,
    Run,
    Setup,
    Stage,
    Staleness,
    published,
    require_file,
)
from garner_ray.stages.graphs import GRAPHS, Graphs
from garner_ray.stages.images import IMAGES
from garner_ray.stages.inputs import INPUTS, Inputs
from garner_ray.stages.roads import ROADS, Roads
from garner_ray.stages.train.checkpoints import FINISHED, is_under_way
from garner_ray.stages.train.description import describe_training, is_untrained
from garner_ray.stages.train.model_file import HUB_PREFIX, TrainedModel, located, model_bytes, read_model_file
from garner_ray.stages.train.progress import stored_progress
from garner_ray.stages.train.record import with_record, with_recovered_record
from garner_ray.stages.train.settings import TrainSettings, is_model_file
from garner_ray.store import files, runs
from garner_ray.store.city import CityStore, existing_city
from garner_ray.store.manifest import Manifest, Receipt, Shards, fingerprint
from garner_ray.store.ownership import is_own

__all__ = ["TRAIN", "TrainSettings", "Trained", "city_inputs", "is_untrained", "with_record"]

log = logging.getLogger(__name__)

# A run that samples fewer roads than this in all is over before a second machine has started.
_SAMPLED_ROADS_PER_GPU = 1_000_000


class Trained(Result, frozen=True):
    """A trained model and the embeddings, with the earlier stages' tables that they were made from."""

    embeddings: Shards
    embedding_dim: int
    model: Shards
    card: dict[str, Any] = Field(validation_alias=AliasPath("facts", "model"))
    """The model card, which records the recipe and the inputs that the model was trained on."""
    losses: Shards = []
    kept_since: str | None = None
    """When the model was made, if that was for an earlier version of the city."""
    is_untrained: bool = False
    """Whether the model's weights are those that it had before its first step."""
    encoder: str | None
    encoder_id: str | None
    # The earlier stages' tables, as they were when the model was trained.
    roads: Shards
    junctions: Shards
    pooled: Shards | None = None
    matches: Shards = []
    input_names: Shards = Field(default=[], validation_alias="names")
    input_values: dict[str, Shards] = {}
    """The tables of input columns, by kind of input."""
    input_vectors: dict[str, Shards] = {}
    """The tables of the user's vectors, by each vector's name."""
    settings: dict[str, Any] = {}
    """The settings that shaped the result, by dotted name."""
    finished_at: str = ""
    made_from: dict[str, Manifest] = {}
    city_folder: str | None = None

    @classmethod
    def of(cls, made: Receipt) -> Self:
        earlier = made.earlier_tables if isinstance(made, Manifest) else {}
        further: dict[str, Any] = {"is_untrained": is_untrained(made)}
        for what in ("values", "vectors"):
            names = [name for name in earlier if name.endswith(f" {what}")]
            further[f"input_{what}"] = {name.removesuffix(f" {what}"): earlier[name] for name in names}
        if isinstance(made, Manifest):
            further |= {"made_from": made.made_from, "city_folder": made.city_folder, "finished_at": made.finished_at}
        return super().of(made).model_copy(update=further)

    def earlier(self, stage: Stage[Any, R]) -> R | None:
        """Return the result of an earlier stage that this one was made from, or None if none is on record."""
        manifest = self.made_from.get(stage.name)
        return stage.result.of(manifest) if manifest else None

    def source(self, stage: AnyStage, name: str = "source") -> str | None:
        """Return the path from which an earlier stage read one of its sources for this result, if it is on record."""
        manifest = self.made_from.get(stage.name)
        return manifest.sources.get(name) if manifest else None

    def input_columns(self, city: CityStore) -> list[Columns]:
        """Return the input columns, grouped by kind. Their `form` is `vector` for a vector's, and otherwise `road`."""
        names = city.read_tables(self.input_names)["name"].to_pylist() if self.input_names else []
        vectors = self.input_vectors | {"photos": self.pooled or []}

        def group_of(name: str) -> tuple[str, str | None]:
            vector = vector_name(name)
            return name.partition(".")[0], vector if vector in vectors else None

        parts = []
        for (kind, vector), some in groupby(names, group_of):
            if vector:
                parts.append(Columns(kind=kind, form="vector", names=list(some), shards=vectors[vector]))
            else:
                parts.append(Columns(kind=kind, form="road", names=list(some), shards=self.input_values[kind]))
        return parts

    def city_inputs(self, ablation: str, recipe: Recipe | None = None) -> CityInputs:
        """Return what a recipe may read of the city, as it was when this result was made."""
        roads = self.earlier(ROADS)
        graphs = self.earlier(GRAPHS)
        inputs = self.earlier(INPUTS)
        if roads is None or graphs is None or (self.input_names and inputs is None):
            raise GarnerError(
                "An earlier garner-ray kept this run without its graphs and inputs. Train the city again."
            )
        return city_inputs(roads, graphs, ablation, inputs, recipe)

    def with_roads(self, city: CityStore) -> Iterator[pa.Table]:
        """Yield each shard's table of roads, with their embeddings as its second column."""
        for roads, vectors in zip(self.roads, self.embeddings, strict=True):
            yield city.read_table(roads).add_column(1, "embedding", city.read_table(vectors)["embedding"])


def city_inputs(
    roads: Roads, graphs: Graphs, ablation: str, inputs: Inputs | None = None, recipe: Recipe | None = None
) -> CityInputs:
    """Return what a recipe may read of a city, without what the `ablation` or `--without` leaves out."""
    withheld = inputs.withheld if inputs else []
    # The similarity graph is built from the photos, or else the attributes, and would leak any that are withheld.
    similarity_kind = "photos" if graphs.pooled else "attributes"
    would_leak = any(name.partition(".")[0] == similarity_kind for name in withheld)
    if "svi" in ablation or "photos" in withheld:
        graphs = graphs.without_photos()
    columns = [part for part in inputs.columns if part.form != "label"] if inputs else []
    columns = [part for part in columns if part.kind != "photos" or graphs.pooled]
    if inputs and inputs.weighted and recipe and recipe.weighs_photos:
        columns = [one.model_copy(update={"shards": inputs.weighted}) if one.is_photos else one for one in columns]
    views = {"topology": roads.topology, "diffusion": graphs.diffusion}
    if "aug" not in ablation and not would_leak:
        views["similarity"] = graphs.similarity
    return CityInputs(
        roads=roads.roads,
        features=graphs.features(roads),
        graphs=views,
        reversed_topology=roads.topology_reversed,
        vocabulary=roads.vocabulary,
        image_dim=graphs.image_dim,
        encoder=graphs.encoder,
        encoder_id=graphs.encoder_id,
        columns=columns,
    )


class Train(Stage[TrainSettings, Trained]):
    """The stage that fits a model, or takes a given one, and embeds every road with it."""

    name = "train"
    command = "train"
    settings = TrainSettings
    result = Trained
    summary = "train the model and embed every road"
    headline = ("{embeddings:,} × {embedding_dim} embeddings", "{recipe} recipe", "{training}")
    alternatives = (
        ("train.model",),
        ("train.with_cities", "train.recipe", "train.steps", "train.seed", "train.pretrained"),
    )
    keeps_earlier_tables = True
    pretraining_folder = "pretrain"
    """The folder of a city that holds the working files of `pretrain`, apart from those of the city's own model."""

    def run(self, run: Run) -> Receipt:
        from garner_ray.stages.train.work import train

        return train(run)

    def defaults(self, earlier: Settings) -> dict[str, Any]:
        has_photos = earlier.of(IMAGES).enabled or bool(earlier.of(GRAPHS).road_vectors)
        return {"recipe": default_recipe(has_photos=has_photos and "photos" not in earlier.of(INPUTS).without).name}

    def recipe(self, setup: Setup) -> Recipe:
        """Return the recipe in use: that of the given model if there is one, and otherwise the chosen one."""
        settings = setup.settings.of(self)
        if settings.model:
            with suppress(GarnerError):
                return recipe_named(self.read_model(setup.city.store, settings.model).card["recipe"])
            trained = self.finished(setup.city)
            if trained:  # The given model is gone, but its result remains.
                return recipe_named(trained.card["recipe"])
        return settings.chosen

    def needs(self, setup: Setup) -> Sequence[AnyStage]:
        return [ROADS, GRAPHS, INPUTS] if self.recipe(setup).reads_columns else [ROADS, GRAPHS]

    def other_cities(self, setup: Setup) -> list[CityStore]:
        """Return the other cities that the model is trained on."""
        return [existing_city(setup.city.store, name) for name in setup.settings.of(self).with_cities]

    def sources(self, setup: Setup) -> dict[str, str | None]:
        settings = setup.settings.of(self)
        start = None if settings.model else settings.of_recipe.own_start  # The package's own file is no source.
        sources = {"source": settings.model or ",".join(settings.with_cities) or None, "pretrained": start}
        recipe = settings.chosen
        is_users = not settings.model and (recipe.code_id or recipe.why_absent)
        return sources | ({"code": f"the recipe {recipe.name}"} if is_users else {})

    def source_ids(self, setup: Setup) -> dict[str, str | None]:
        settings = setup.settings.of(self)
        sources = self.sources(setup)
        source = sources["source"]
        start = None if settings.model else settings.of_recipe.start
        start_id = start and files.content_id(located(start))
        ids = {"source": source and self._source_id(setup, source), "pretrained": start_id}
        return ids | ({"code": settings.chosen.code_id} if "code" in sources else {})

    def _source_id(self, setup: Setup, location: str) -> str | None:
        store = setup.city.store
        others = setup.settings.of(self).with_cities
        if others:
            results = [stage.finished(CityStore(store, other)) for other in others for stage in self.needs(setup)]
            return fingerprint([result.content_id for result in results if result is not None])
        if is_model_file(location):
            return files.content_id(located(location))
        city = CityStore(store, location)
        trained = self.finished(city)
        return files.content_id(city.uri(trained.model[0].path)) if trained else None

    def code_version(self, setup: Setup) -> int:
        """Return a version that rises with both this stage's and the recipe's."""
        return self.version + self.recipe(setup).version - 1

    def verify(self, setup: Setup, result: Trained) -> Staleness | None:
        return Staleness("changed", "--retrain") if setup.settings.of(self).retrain else None

    def normalise_choices(self, choices: Choices, folder: str) -> Choices:
        """Resolve paths, and import a recipe that the user names as `module:name`, which nothing else does."""
        if choices.get("train.recipe"):
            chosen_recipe(choices["train.recipe"])
        model = choices.get("train.model") or ""
        paths = {
            "train.model": model if is_model_file(model) else "",
            "train.pretrained": choices.get("train.pretrained"),
        }
        local = {name: path for name, path in paths.items() if path and not path.startswith(HUB_PREFIX)}
        return {name: files.absolute(path, folder) for name, path in local.items()}

    def implied(self, city: CityStore, remembered: Choices, choices: Choices) -> Choices:
        """Keep the recipe that the city was trained with, unless that was just the default for its inputs."""
        manifest = city.stage(self.name).manifest()
        if manifest is None or "train.recipe" in remembered or "recipe" not in manifest.inputs:
            return {}
        withheld = manifest.facts.get("settings", {}).get(INPUTS.key("without"), ())
        had_photos = "pooled" in manifest.earlier_tables and "photos" not in withheld
        recipe = manifest.inputs["recipe"]
        return {} if recipe == default_recipe(has_photos=had_photos).name else {"train.recipe": recipe}

    def check(self, setup: Setup, choices: Choices) -> None:
        settings = setup.settings.of(self)
        city = setup.city
        if city.name in (settings.model, *settings.with_cities):
            raise GarnerError(f"--model and --with-city name other cities than {city.name}, the one to embed.")
        self.other_cities(setup)
        if choices.get("train.model"):
            given = self.read_model(city.store, choices["train.model"])
            if given.is_network_alone:
                raise GarnerError(f"{settings.model} is a network that no city was fitted to. Give it as --pretrained.")
            why_absent = recipe_named(given.card["recipe"]).why_absent
            if why_absent:
                raise GarnerError(why_absent)
        if choices.get("train.recipe") and settings.chosen.is_retired:
            trained = self.finished(city)
            if trained is None or trained.card["recipe"] != settings.recipe:
                raise self.retired(setup)
        if choices.get("train.pretrained"):
            self.read_start(settings)
        self._check_input_settings(setup, choices)

    def _check_input_settings(self, setup: Setup, choices: Choices) -> None:
        """Refuse new settings for inputs that the recipe does not read, and warn of remembered ones."""
        recipe = self.recipe(setup)
        if not recipe.reads_columns:
            chosen = [INPUTS.key(name) for name, value in setup.settings.of(INPUTS) if value]
            if setup.settings.of(ROADS).columns:
                chosen.append(ROADS.key("columns"))
            names = ", ".join(chosen)
            problem = f"The {recipe.name} recipe reads only attributes and photos, so it cannot obey {names}."
            if any(map(choices.get, chosen)):
                raise GarnerError(f"{problem} Add --recipe {self.defaults(setup.settings)['recipe']}.")
            if chosen:
                log.warning(problem)

    def retired(self, setup: Setup) -> GarnerError:
        """Return the error for a city that needs a new model, of a recipe that no longer trains."""
        return GarnerError(
            f"The {setup.settings.of(self).recipe} recipe only embeds with the models that an earlier garner-ray "
            f"trained, and {setup.city.name} needs a new one. Add --recipe {self.defaults(setup.settings)['recipe']}."
        )

    def check_workers(self, setup: Setup, capacity: Capacity) -> None:
        """Refuse more workers than the machines can ever hold."""
        settings = setup.settings.of(self)
        if not settings.model:
            capacity.trainers(settings.workers)

    def publish(self, city: CityStore, manifest: Manifest, earlier: Sequence[AnyStage]) -> Manifest:
        """Publish the result with a record of what it was made from, and keep the one it replaces as `previous`."""
        store = city.stage(self.name)
        manifest = with_record(city, manifest, published(city, earlier))
        runs.keep_previous(store, manifest)
        store.publish(manifest)
        return manifest

    def read_model(self, store: str, model: str) -> TrainedModel:
        """Read a model, given the path of its file or the name of a city in the store."""
        if is_model_file(model):
            return read_model_file(require_file(self, "model", located(model)))
        city = existing_city(store, model)
        trained = self.finished(city)
        if trained is None:
            raise GarnerError(f"{model} has no model yet. Run: garner train {city.options()}")
        city.read_bytes(trained.model[0])  # Reading verifies the checksum.
        return read_model_file(city.uri(trained.model[0].path))

    def read_start(self, settings: TrainSettings) -> TrainedModel | None:
        """Read the model whose network training starts from, if there is one."""
        path = settings.of_recipe.start
        if path is None:
            return None
        start = read_model_file(require_file(self, "pretrained", located(path)))
        if not recipe_named(start.card["recipe"]).makes_networks:
            raise GarnerError(f"{path} is a model of the {start.card['recipe']} recipe. Give it as --model.")
        return start

    def train_network(self, run: Run) -> Receipt:
        """Train a network for other cities to start from. The receipt has its `model`, and no embeddings."""
        from garner_ray.stages.train.work import train_network

        return train_network(run)

    def tidy_after_pretraining(self, city: CityStore) -> None:
        """Remove the city's data for pretraining. A finished training's state stays, for a longer one to continue."""
        store = city.stage(self.pretraining_folder)
        trainings = [receipt for group in ("fit", FINISHED) for receipt in store.receipts(group)]
        kept = {file.path for receipt in trainings for file in receipt.files()}
        kept |= {
            f"{store.name}/receipts/{key}.json" for group in ("fit", FINISHED) for key in store.receipt_keys(group)
        }
        paths = [f"{store.name}/{name}" for name in files.walk(city.uri(store.name)) if "tensorboard/" not in name]
        files.in_threads(files.remove, [city.uri(path) for path in paths if is_own(path) and path not in kept])

    def network_alone(self, city: CityStore, trained: Receipt) -> bytes:
        """Return the network from `train_network` as a model file that other cities can start from."""
        model = read_model_file(city.uri(trained.file("model").path))
        network = {name: values for name, values in model.tensors().items() if is_of_network(name)}
        card = {name: value for name, value in model.card.items() if name != "inputs"}  # It reads none of the user's.
        return model_bytes(network, card | {"is_network_alone": True})

    def named(self, city: CityStore, run: str | None) -> Trained:
        """Return the result that is kept under a name, or else the latest."""
        if run is None:
            self.required(city)
        manifest = runs.read_run(city.stage(self.name), runs.CURRENT if run is None else run)
        return Trained.of(with_recovered_record(city, manifest))

    def record_earlier_runs(self, city: CityStore) -> None:
        """Give the runs of an earlier release their records, before a stage replaces a result that they used."""
        store = city.stage(self.name)
        for name in (*runs.run_names(store), runs.CURRENT):
            with suppress(GarnerError):  # A damaged record is reported when it is used.
                manifest = runs.read_run(store, name)
                if not manifest.city_folder:
                    runs.write_run(store, name, with_recovered_record(city, manifest))

    def workers_for(self, settings: TrainSettings, roads: int, steps: int, capacity: Capacity) -> Workers:
        """Return the workers to train on. More GPUs would sample the same roads, or start too late to help."""
        size = settings.sample_size
        useful_gpus = min(roads / size, steps * size / _SAMPLED_ROADS_PER_GPU)
        return capacity.trainers(settings.workers, useful_gpus, small_steps=settings.chosen.has_small_steps)

    def facts_to_show(self, manifest: Manifest) -> dict[str, Any]:
        return describe_training(manifest)

    def progress(self, city: CityStore) -> Summary | None:
        now = stored_progress(city.stage(self.name)) or stored_progress(city.stage(self.pretraining_folder))
        if now is None:
            return None
        workers = f"{now.workers} worker{'' if now.workers == 1 else 's'}"
        text = f"training the {now.recipe} recipe on {workers}: step {now.step:,} of {now.steps:,}, {now.note}"
        return Summary({"training": now.model_dump()}, text)

    def has_unfinished_pretraining(self, city: CityStore) -> bool:
        return is_under_way(city.stage(self.pretraining_folder))

    def details(self, result: Trained, *, ran: bool) -> Summary | None:
        if not (ran and result.kept_since):
            return None
        text = (
            f"Kept the model of {result.kept_since[:10]} and its scaling, so vectors move only where inputs did. "
            "`garner diff` shows what changed, and --retrain makes a new model."
        )
        return Summary({"kept_model_of": result.kept_since}, text)

    def exports(self) -> Exports[Trained]:
        return {"embeddings": lambda city, result: result.with_roads(city)}


TRAIN = Train()
