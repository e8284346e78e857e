"""train: fits a recipe's model, and embeds every road."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

import pyarrow as pa
from pydantic import AliasPath, Field, model_validator

from garner_ray.errors import GarnerError
from garner_ray.execution.capacity import Capacity
from garner_ray.printing import Summary
from garner_ray.recipes import RECIPES, recipe_named
from garner_ray.recipes.declaration import Recipe
from garner_ray.recipes.inputs import CityInputs
from garner_ray.recipes.pretrained import PRETRAINED, SHIPPED_MODEL
from garner_ray.settings import Choices, Names, Option, Section
from garner_ray.stages.declaration import AnyStage, Exports, Result, Run, Setup, Stage, Staleness, require_file
from garner_ray.stages.graphs import GRAPHS, Graphs
from garner_ray.stages.inputs import INPUTS, Inputs
from garner_ray.stages.roads import ROADS, Roads
from garner_ray.stages.train.model_file import HUB_PREFIX, TrainedModel, located, read_model_file
from garner_ray.store import files, runs
from garner_ray.store.city import CityStore, existing_city
from garner_ray.store.manifest import Manifest, Receipt, Shards, fingerprint

log = logging.getLogger(__name__)

_HOW_TO_TRAIN = ("steps", "workers", "sample_size", "learning_rate", "patience")


def is_model_file(model: str) -> bool:
    """Whether a value of `--model` is a file's path, and not a city's name."""
    return model.endswith(".safetensors") or "/" in model


class TrainSettings(Section):
    recipe: Annotated[str, Option("--recipe", "NAME", choices=lambda: [one.name for one in RECIPES])] = RECIPES[0].name
    """The training method. It also sets the defaults of `steps`, `sample_size` and `learning_rate`."""
    steps: Annotated[int | None, Option("--steps")] = Field(default=None, ge=0)
    """The most training steps. By default the pretrained network takes none. 0 gives an untrained, random model."""
    workers: Annotated[int | None, Option("--workers")] = Field(default=None, ge=1)
    """The number of data-parallel training workers. By default, as many GPUs as are useful, or one CPU worker."""
    seed: Annotated[int, Option("--seed")] = Field(default=0, ge=0, lt=2**63)
    """Random seed for the initial weights and for sampling."""
    sample_size: int = Field(default=256, ge=2)
    """The number of roads that each worker samples in each step."""
    learning_rate: float = Field(default=0.003, gt=0)
    """The optimiser's learning rate."""
    patience: int = Field(default=999, ge=1)
    """Early stopping: training ends after this many steps without a lower loss."""
    negative_degree: int = Field(default=22, ge=2, le=256, multiple_of=2)
    """The degree of the random regular graph that gives spectral negatives."""
    ablation: Literal["none", "sns", "sns-aug", "sns-aug-svi"] = "none"
    """Parts of the paper's method to omit: spectral negatives (sns), the similarity view (aug) and photos (svi)."""
    checkpoint_s: Annotated[float, Option(affects_result=False)] = Field(default=30, ge=0)
    """Seconds between checkpoints."""
    model: Annotated[str | None, Option("--model", "CITY|FILE", of_one_city=True)] = None
    """Skip training, and embed with an existing model: that of another city in the store, or a model file."""
    pretrained: Annotated[str | None, Option("--pretrained", "FILE|hf://OWNER/NAME", affects_result=False)] = None
    """The network to start from, in place of the one that comes with garner-ray: a file, or a Hugging Face model."""
    from_scratch: bool = False
    """Whether to train a new network, which also learns the tags and land use of the maps, as `pretrain` does."""
    retrain: Annotated[bool, Option("--retrain", affects_result=False, is_remembered=False)] = False
    """Make a new model. By default a city whose map, photos or layers have changed keeps the model that it has."""
    with_cities: Annotated[Names, Option("--with-city", "CITY", of_one_city=True)] = ()
    """Another city in the store to train on together with this one."""

    @model_validator(mode="before")
    @classmethod
    def _recipe_defaults(cls, chosen: dict[str, Any]) -> dict[str, Any]:
        return {**recipe_named(str(chosen.get("recipe", RECIPES[0].name))).defaults, **chosen}

    @property
    def start(self) -> str | None:
        """The model that holds the network to start from, or None to start from random weights."""
        is_pretrained = self.recipe == PRETRAINED.name and not (self.from_scratch or self.model) and self.steps != 0
        return (self.pretrained or SHIPPED_MODEL) if is_pretrained else None

    @property
    def trains(self) -> bool:
        """Whether training runs. A pretrained network is used as it is, unless a setting says how to train it."""
        defaults = TrainSettings(recipe=self.recipe)
        return not self.start or any(getattr(self, name) != getattr(defaults, name) for name in _HOW_TO_TRAIN)

    def inputs(self) -> dict[str, Any]:
        """Return the settings that the result depends on. With a given model, no other setting matters."""
        return {"model": "a file" if is_model_file(self.model) else self.model} if self.model else super().inputs()


class Trained(Result, frozen=True):
    embeddings: Shards
    embedding_dim: int
    model: Shards
    card: dict[str, Any] = Field(validation_alias=AliasPath("facts", "model"))
    """The model card, which records the recipe and the inputs that the model was trained on."""
    losses: Shards = []
    kept_since: str | None = None
    """When the model was made, if that was for an earlier version of the city."""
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

    @classmethod
    def of(cls, made: Receipt) -> Self:
        earlier = made.earlier_tables if isinstance(made, Manifest) else {}
        values = {name.removesuffix(" values"): shards for name, shards in earlier.items() if name.endswith(" values")}
        return super().of(made).model_copy(update={"input_values": values})

    def with_roads(self, city: CityStore) -> Iterator[pa.Table]:
        for roads, vectors in zip(self.roads, self.embeddings, strict=True):
            yield city.read_table(roads).add_column(1, "embedding", city.read_table(vectors)["embedding"])


def city_inputs(
    roads: Roads, graphs: Graphs, ablation: str, inputs: Inputs | None = None, recipe: str = ""
) -> CityInputs:
    withheld = inputs.withheld if inputs else []
    # The similarity graph is built from the photos, or else the attributes, and would leak any that are withheld.
    would_leak = any(name.partition(".")[0] == ("photos" if graphs.pooled else "attributes") for name in withheld)
    graphs = graphs.without_photos() if "svi" in ablation or "photos" in withheld else graphs
    columns = [part for part in inputs.columns if part.form != "label"] if inputs else []
    columns = [part for part in columns if part.kind != "photos" or graphs.pooled]
    if inputs and inputs.weighted and recipe == PRETRAINED.name:
        columns = [
            one.model_copy(update={"shards": inputs.weighted}) if one.form == "vector" else one for one in columns
        ]
    views = {"topology": roads.topology, "diffusion": graphs.diffusion}
    return CityInputs(
        roads=roads.roads,
        features=graphs.features(roads),
        graphs=views if "aug" in ablation or would_leak else views | {"similarity": graphs.similarity},
        reversed_topology=roads.topology_reversed,
        vocabulary=roads.vocabulary,
        image_dim=graphs.image_dim,
        encoder=graphs.encoder,
        encoder_id=graphs.encoder_id,
        columns=columns,
    )


class Train(Stage[TrainSettings, Trained]):
    name, command, settings, result = "train", "train", TrainSettings, Trained
    summary = "train the model and embed every road"
    headline = ("{embeddings:,} × {embedding_dim} embeddings", "{steps:,} steps", "loss {best_loss:.4f}")
    alternatives = (
        ("train.model",),
        ("train.with_cities", "train.recipe", "train.steps", "train.seed", "train.pretrained"),
    )
    keeps_earlier_tables = True

    def run(self, run: Run) -> Receipt:
        from garner_ray.stages.train.work import train

        return train(run)

    def recipe(self, setup: Setup) -> Recipe:
        """Return the recipe in use: that of the given model if there is one, and otherwise the chosen one."""
        settings = setup.settings.of(self)
        if settings.model:
            with suppress(GarnerError):
                return recipe_named(self.read_model(setup.city.store, settings.model).card["recipe"])
            if trained := self.finished(setup.city):  # The given model is gone, but its result remains.
                return recipe_named(trained.card["recipe"])
        return recipe_named(settings.recipe)

    def needs(self, setup: Setup) -> Sequence[AnyStage]:
        return [ROADS, GRAPHS, INPUTS] if self.recipe(setup).reads_columns else [ROADS, GRAPHS]

    def other_cities(self, setup: Setup) -> list[CityStore]:
        """Return the other cities that the model is trained on."""
        return [existing_city(setup.city.store, name) for name in setup.settings.of(self).with_cities]

    def sources(self, setup: Setup) -> dict[str, str | None]:
        settings = setup.settings.of(self)
        start = settings.pretrained and settings.start  # The package's own file is no source of the user's.
        return {"source": settings.model or ",".join(settings.with_cities) or None, "pretrained": start}

    def source_ids(self, setup: Setup) -> dict[str, str | None]:
        source, start = self.sources(setup)["source"], setup.settings.of(self).start
        start_id = start and files.content_id(located(start))
        return {"source": source and self._source_id(setup, source), "pretrained": start_id}

    def _source_id(self, setup: Setup, location: str) -> str | None:
        store, others = setup.city.store, setup.settings.of(self).with_cities
        if others:
            results = [stage.finished(CityStore(store, other)) for other in others for stage in self.needs(setup)]
            return fingerprint([result.content_id for result in results if result is not None])
        if is_model_file(location):
            return files.content_id(located(location))
        trained = self.finished(city := CityStore(store, location))
        return files.content_id(city.uri(trained.model[0].path)) if trained else None

    def code_version(self, setup: Setup) -> int:
        """Return a version that rises with both this stage's and the recipe's."""
        return self.version + self.recipe(setup).version - 1

    def verify(self, setup: Setup, result: Trained) -> Staleness | None:
        return Staleness("changed", "--retrain") if setup.settings.of(self).retrain and result.kept_since else None

    def normalise_choices(self, choices: Choices, folder: str) -> Choices:
        model, pretrained = (choices.get(name) or "" for name in ("train.model", "train.pretrained"))
        paths = {"train.model": model if is_model_file(model) else "", "train.pretrained": pretrained}
        local = {name: path for name, path in paths.items() if path and not path.startswith(HUB_PREFIX)}
        return {name: files.absolute(path, folder) for name, path in local.items()}

    def implied(self, city: CityStore, remembered: Choices, choices: Choices) -> Choices:
        """Keep the recipe that the city was trained with, even if the default recipe is now another."""
        manifest = city.stage(self.name).manifest()
        recipe = manifest.inputs.get("recipe") if manifest and "train.recipe" not in remembered else None
        return {"train.recipe": recipe} if recipe not in (None, RECIPES[0].name) else {}

    def check(self, setup: Setup, choices: Choices) -> None:
        settings, city = setup.settings.of(self), setup.city
        if city.name in (settings.model, *settings.with_cities):
            raise GarnerError(f"--model and --with-city name other cities than {city.name}, the one to embed.")
        self.other_cities(setup)
        if choices.get("train.model") and self.read_model(city.store, choices["train.model"]).is_network_alone:
            raise GarnerError(f"{settings.model} is a network that no city was fitted to. Give it as --pretrained.")
        if choices.get("train.pretrained"):
            self.read_start(settings)
        if not (recipe := self.recipe(setup)).reads_columns:
            chosen = [INPUTS.key(name) for name, value in setup.settings.of(INPUTS) if value]
            chosen += [ROADS.key("columns")] * bool(setup.settings.of(ROADS).columns)
            names = ", ".join(chosen)
            problem = f"The {recipe.name} recipe reads only attributes and photos, so it cannot obey {names}."
            if any(map(choices.get, chosen)):
                raise GarnerError(f"{problem} Add --recipe {RECIPES[0].name}.")
            if chosen:
                log.warning(problem)

    def check_workers(self, setup: Setup, capacity: Capacity) -> None:
        """Refuse more workers than the machines can ever hold."""
        if not (settings := setup.settings.of(self)).model:
            capacity.trainers(settings.workers)

    def read_model(self, store: str, model: str) -> TrainedModel:
        """Read a model, given the path of its file or the name of a city in the store."""
        if is_model_file(model):
            return read_model_file(require_file(self, "model", located(model)))
        city = existing_city(store, model)
        if (trained := self.finished(city)) is None:
            raise GarnerError(f"{model} has no model yet. Run: garner train {city.options()}")
        city.read_bytes(trained.model[0])  # Reading verifies the checksum.
        return read_model_file(city.uri(trained.model[0].path))

    def read_start(self, settings: TrainSettings) -> TrainedModel | None:
        """Read the model whose network training starts from, if there is one."""
        if settings.start is None:
            return None
        start = read_model_file(require_file(self, "pretrained", located(settings.start)))
        if start.card["recipe"] != PRETRAINED.name:
            raise GarnerError(f"{settings.start} is a model of the {start.card['recipe']} recipe. Give it as --model.")
        return start

    def network_alone(self, city: CityStore) -> bytes:
        """Return the city's network as a model file that other cities can start from."""
        from garner_ray.stages.train.pretrained import network_alone

        return network_alone(self.read_model(city.store, city.name))

    def named(self, city: CityStore, run: str | None) -> Trained:
        """Return the result that is kept under a name, or else the latest."""
        return self.required(city) if run is None else Trained.of(runs.read_run(city.stage(self.name), run))

    def details(self, result: Trained, *, ran: bool) -> Summary | None:
        if not (ran and result.kept_since):
            return None
        text = (
            f"Kept the model of {result.kept_since[:10]} and its scaling, so unchanged roads keep their vectors. "
            "`garner diff` shows what changed, and --retrain makes a new model."
        )
        return Summary({"kept_model_of": result.kept_since}, text)

    def exports(self) -> Exports[Trained]:
        return {"embeddings": lambda city, result: result.with_roads(city)}


TRAIN = Train()
