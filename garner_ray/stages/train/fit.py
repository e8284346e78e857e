"""One worker's part in a training run: load, resume, train, checkpoint, and store the model."""

import math
import time
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch

from garner_ray.errors import GarnerError
from garner_ray.execution.executor import Report
from garner_ray.recipes.declaration import BASIS_PREFIX, Recipe, Sampler
from garner_ray.recipes.inputs import CityInputs
from garner_ray.recipes.loop import RecipeModel, Trainer
from garner_ray.recipes.settings import DEFAULT_DIM
from garner_ray.stages.train.checkpoints import Checkpoints
from garner_ray.stages.train.model_file import TrainedModel, model_bytes
from garner_ray.stages.train.progress import Monitor, TrainingProgress
from garner_ray.stages.train.settings import TrainSettings
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import FORMAT_VERSION, Receipt, checksum, combine, fingerprint


@dataclass(frozen=True)
class RoundRobinSampler:
    """Draws each batch from the next city in turn."""

    samplers: list[Sampler]
    turns: list[int]
    """The index of each city's sampler, as often as that city has a turn in one round."""

    def __call__(self, step: int, rank: int) -> Any:
        return self.samplers[self.turns[(step + rank) % len(self.turns)]](step, rank)

    @property
    def held_out(self) -> list[Any]:
        """The validation batches of all the cities."""
        return [batch for sampler in self.samplers for batch in sampler.held_out]


@dataclass(frozen=True)
class Job:
    """All that a worker needs to train a model, apart from the data in the store."""

    recipe: Recipe
    inputs: CityInputs
    prepared: Receipt
    settings: TrainSettings
    others: "dict[str, Job]" = field(default_factory=dict)
    """The other cities to train on, by name."""
    start: TrainedModel | None = None
    """The model whose weights training starts from. Without one they are random."""

    @property
    def roads(self) -> int:
        """The number of roads in all the cities that are trained on."""
        return sum(file.rows for city in (self, *self.others.values()) for file in city.inputs.roads)

    @property
    def steps(self) -> int:
        """The most steps to take: the user's setting, or else the recipe's default for cities of this size."""
        if self.settings.steps is not None:
            return self.settings.steps
        assert self.recipe.steps_for is not None
        with_photos = sum(city.inputs.roads_with_photos for city in (self, *self.others.values()))
        return self.recipe.steps_for(self.roads, with_photos)

    def card(self) -> dict[str, Any]:
        """Return the model card's entries on the inputs of all cities. It names an encoder if any has photos."""
        cards = [city.inputs.card() for city in (self, *self.others.values())]
        kinds = sorted({kind for card in cards for kind in card.get("kinds", ())})
        card = next((card for card in cards if card["encoder"]), cards[0])
        return card | {"kinds": kinds} if kinds else card

    def run_id(self) -> str:
        """Return a fingerprint of the run. Any number of workers can resume it, or continue it for more steps."""
        others = [other.inputs for other in self.others.values()]
        settings = self.settings.of_recipe.model_dump(mode="json", exclude={"workers", "steps", "pretrained"})
        if settings["dim"] == DEFAULT_DIM:  # A release that had no such setting left checkpoints to go on from.
            del settings["dim"]
        recipe = f"{self.recipe.name}{self.recipe.code_id or ''}"
        return fingerprint(recipe, self.inputs, others, settings, self.start and checksum(self.start.data))

    def new_model(self) -> RecipeModel:
        """Return the model before its first step. Any random weights follow from the seed."""
        torch.manual_seed(self.settings.seed)
        start = self.start.data if self.start else None
        return self.recipe.load().new_model(self.inputs, self.prepared, self.settings.of_recipe, start)

    def new_sampler(self, city: CityStore, device: torch.device) -> RoundRobinSampler:
        """Return a sampler that draws from this city and the others in turn."""
        settings = self.settings.of_recipe
        samplers = [self.recipe.load().new_sampler(city, self.inputs, self.prepared, settings, device)]
        samplers += [other.new_sampler(CityStore(city.store, name), device) for name, other in self.others.items()]
        turns = np.arange(len(samplers))
        if settings.is_pretraining:  # With equal turns, a long run would overfit the small cities.
            roads = np.array([sum(file.rows for file in job.inputs.roads) for job in (self, *self.others.values())])
            turn_counts = np.ceil(np.sqrt(roads / 500)).astype(int)
            turns = np.random.default_rng(0).permutation(turns.repeat(turn_counts))
        return RoundRobinSampler(samplers, turns.tolist())


def store_model(
    stage: StageStore, job: Job, model: RecipeModel, weights: dict[str, torch.Tensor], *, is_untrained: bool = False
) -> Receipt:
    """Store a model with `weights` as a working file, and return its receipt, whose `model` fact is its card."""
    settings = job.settings
    card: dict[str, Any] = {"format_version": FORMAT_VERSION, "recipe": settings.recipe, "shape": asdict(model.shape)}
    card |= job.card() | {"ablation": settings.ablation, "cities": [stage.city.name, *job.others]}
    card |= job.recipe.card(settings.of_recipe)
    if is_untrained:
        card["is_untrained"] = True
    if not settings.of_recipe.trains and job.start:
        card["network"] = checksum(job.start.data)  # It shows which cities have the very same network.
    tensors = {name: values.detach().numpy() for name, values in weights.items()}
    if "basis" in job.prepared.tables:
        basis = stage.city.read_arrays(job.prepared.file("basis"))
        tensors |= {BASIS_PREFIX + name: values for name, values in basis.items()}
    file = stage.write_bytes("weights", model_bytes(tensors, card), extension="safetensors")
    return Receipt(tables={"model": [file]}, facts={"model": card})


def _new_monitor(job: Job, checkpoints: Checkpoints, step: int) -> Monitor:
    workers = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    start = TrainingProgress(
        recipe=job.recipe.name, workers=workers, step=step, steps=job.steps, loss=0, roads_per_s=0, seconds_left=0
    )
    return Monitor(checkpoints.stage, checkpoints.run, start, min(job.settings.sample_size, job.roads))


def _store_result(job: Job, checkpoints: Checkpoints, trainer: Trainer) -> Receipt:
    stage = checkpoints.stage
    losses = trainer.losses()
    kept_step, best_loss = trainer.best()
    made = store_model(stage, job, trainer.model, trainer.best_weights(), is_untrained=kept_step == 0)
    made.tables |= stage.write_tables(losses=pa.table({"loss": pa.array(losses, pa.float32())}))
    made.counts["steps"] = len(losses)
    if not losses:
        return made
    made.counts |= {"kept_step": kept_step, "best_loss": best_loss}
    return combine([made, checkpoints.save_final(safetensors.torch.save(trainer.state()))])


def fit(job: Job, checkpoints: Checkpoints, rank: int, device: torch.device, report: Report) -> Receipt | None:
    """Train as one worker. Rank 0 stores checkpoints and the model, and returns a receipt; others return None."""
    settings = job.settings
    # Read the checkpoint before the workers first synchronise, so that all of them resume from the same one.
    checkpoint = checkpoints.latest()
    model = job.new_model()
    sampler = job.new_sampler(checkpoints.stage.city, device)
    trainer = Trainer(
        model,
        steps=job.steps,
        learning_rate=settings.learning_rate,
        patience=settings.patience,
        device=device,
        held_out=sampler.held_out,
        decays=settings.of_recipe.is_pretraining,
    )
    if checkpoint:
        trainer.restore(safetensors.torch.load(checkpoint))
    first_step = trainer.step
    monitor = _new_monitor(job, checkpoints, first_step)
    started = saved = time.monotonic()
    for loss in trainer.run(sampler):
        if not math.isfinite(loss):
            raise GarnerError(
                f"The loss is {loss} at step {trainer.step}. Lower train.learning_rate, and check that the image "
                "vectors are of a usual size."
            )
        if rank == 0:
            monitor.add(trainer.losses(monitor.progress.step))
            report(trainer.step, monitor.progress.note)
            if time.monotonic() - saved >= settings.checkpoint_s:
                checkpoints.save(trainer.step, safetensors.torch.save(trainer.state()))
                saved = time.monotonic()
    if rank != 0:
        return None
    seconds = time.monotonic() - started
    monitor.write()
    timing = Receipt(counts={"resumed_from_step": first_step}, facts={"loop_seconds": round(seconds, 3)})
    return combine([_store_result(job, checkpoints, trainer), timing])
