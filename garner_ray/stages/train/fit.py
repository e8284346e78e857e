"""One worker's part in a training run: load, resume, train, checkpoint, and store the model."""

import json
import math
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch

from garner_ray.errors import DamagedFileError, GarnerError
from garner_ray.execution.executor import Report
from garner_ray.recipes.declaration import BASIS_PREFIX, Recipe, Sampler
from garner_ray.recipes.inputs import CityInputs, Sampling
from garner_ray.recipes.loop import RecipeModel, Trainer
from garner_ray.recipes.parts import with_weights
from garner_ray.stages.train import TrainSettings
from garner_ray.stages.train.model_file import CARD_KEY, TrainedModel
from garner_ray.store import files
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import FORMAT_VERSION, Receipt, checksum, combine, fingerprint


@dataclass(frozen=True)
class Checkpoints:
    """A training run's checkpoints. They are in the store, so they are atomic and checksummed, and outlive the run."""

    stage: StageStore
    run: str
    """A fingerprint of the data and the settings, leaving out the number of workers."""

    def _keys(self) -> list[str]:
        return list(self.stage.receipt_keys(f"checkpoints/{self.run}"))

    def save(self, step: int, state: bytes) -> None:
        file = self.stage.write_bytes("checkpoint", state, extension="safetensors")
        receipt = Receipt(tables={"checkpoint": [file]}, counts={"step": step})
        self.stage.write_receipt(f"checkpoints/{self.run}/{step:010}", receipt)
        # Keep the previous checkpoint too, in case the newest is damaged.
        self._remove(self._keys()[:-2])

    def latest(self) -> bytes | None:
        for key in reversed(self._keys()):
            with suppress(DamagedFileError):
                if receipt := self.stage.receipt(key):
                    return self.stage.city.read_bytes(receipt.file("checkpoint"))
        return None

    def clear(self) -> None:
        self._remove(self._keys())

    def _remove(self, keys: list[str]) -> None:
        for key in keys:
            receipt = self.stage.receipt(key)
            self.stage.remove_receipt(key)
            for file in receipt.files() if receipt else []:
                files.remove(self.stage.city.uri(file.path))


def model_bytes(weights: dict[str, torch.Tensor], basis: bytes | None, card: dict[str, Any]) -> bytes:
    """Return a model file: the weights, the card, and the fitted preprocessing (`basis`) that the weights need."""
    fitted = {BASIS_PREFIX + name: value for name, value in safetensors.torch.load(basis).items()} if basis else {}
    return safetensors.torch.save(weights | fitted, metadata={CARD_KEY: json.dumps(card, sort_keys=True)})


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
        return [batch for sampler in self.samplers for batch in sampler.held_out]


@dataclass(frozen=True)
class Job:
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
        return sum(file.rows for city in (self, *self.others.values()) for file in city.inputs.roads)

    @property
    def steps(self) -> int:
        if self.settings.steps is not None:
            return self.settings.steps
        assert self.recipe.steps_for is not None
        return self.recipe.steps_for(self.roads)

    def card(self) -> dict[str, Any]:
        """Return the model card's entries on the inputs of all cities. It names an encoder if any has photos."""
        cards = [city.inputs.card() for city in (self, *self.others.values())]
        kinds = sorted({kind for card in cards for kind in card.get("kinds", ())})
        return max(cards, key=lambda card: bool(card["encoder"])) | ({"kinds": kinds} if kinds else {})

    def run_id(self) -> str:
        """Return a fingerprint of the run. It ignores the number of workers, so any number can resume it."""
        others, start = [other.inputs for other in self.others.values()], self.start and checksum(self.start.data)
        settings = self.settings.model_dump(exclude={"workers", "checkpoint_s", "pretrained", "retrain"})
        return fingerprint(self.inputs, others, settings, start)

    def new_model(self) -> RecipeModel:
        torch.manual_seed(self.settings.seed)
        model = self.recipe.load().new_model(self.inputs, self.prepared)
        return with_weights(model, self.start.data).train() if self.start else model

    def new_sampler(self, city: CityStore, device: torch.device) -> RoundRobinSampler:
        settings = self.settings
        negative_degree = settings.negative_degree if settings.ablation == "none" else 0
        sampling = Sampling(settings.sample_size, settings.seed, negative_degree)
        samplers = [self.recipe.load().new_sampler(city, self.inputs, self.prepared, sampling, device)]
        samplers += [other.new_sampler(CityStore(city.store, name), device) for name, other in self.others.items()]
        turns = np.arange(len(samplers))
        if settings.from_scratch:  # With equal turns, a long run would learn the small cities by heart.
            roads = np.array([sum(file.rows for file in job.inputs.roads) for job in (self, *self.others.values())])
            turns = np.random.default_rng(0).permutation(turns.repeat(np.ceil(np.sqrt(roads / 500)).astype(int)))
        return RoundRobinSampler(samplers, turns.tolist())


def store_model(stage: StageStore, job: Job, model: RecipeModel, weights: dict[str, torch.Tensor]) -> Receipt:
    """Store a model file with `weights`, and return its receipt, whose `model` fact is the model's card."""
    settings = job.settings
    card: dict[str, Any] = {"format_version": FORMAT_VERSION, "recipe": settings.recipe, "shape": asdict(model.shape)}
    card |= job.card() | {"ablation": settings.ablation, "cities": [stage.city.name, *job.others]}
    if not settings.trains and job.start:
        card["network"] = checksum(job.start.data)  # It shows which cities have the very same network.
    basis = stage.city.read_bytes(job.prepared.file("basis")) if "basis" in job.prepared.tables else None
    file = stage.write_bytes("model", model_bytes(weights, basis, card), extension="safetensors")
    return Receipt(tables={"model": [file]}, facts={"model": card})


def fit(job: Job, checkpoints: Checkpoints, rank: int, device: torch.device, report: Report) -> Receipt | None:
    """Train as one worker. Rank 0 stores checkpoints and the model, and returns a receipt; others return None."""
    stage, settings, is_leader = checkpoints.stage, job.settings, rank == 0
    # Read the checkpoint before the workers first synchronise, so that all of them resume from the same one.
    checkpoint = checkpoints.latest()
    model, sampler = job.new_model(), job.new_sampler(stage.city, device)
    trainer = Trainer(
        model,
        steps=job.steps,
        learning_rate=settings.learning_rate,
        patience=settings.patience,
        device=device,
        held_out=sampler.held_out,
    )
    if checkpoint:
        trainer.restore(safetensors.torch.load(checkpoint))
    first_step = trainer.step
    started = saved = time.monotonic()
    for loss in trainer.run(sampler):
        if not math.isfinite(loss):
            raise GarnerError(
                f"The loss is {loss} at step {trainer.step}. Lower train.learning_rate, and check that the image "
                "vectors are of a usual size."
            )
        if is_leader:
            report(trainer.step, f"loss {loss:.4f}")
            if time.monotonic() - saved >= settings.checkpoint_s:
                checkpoints.save(trainer.step, safetensors.torch.save(trainer.state()))
                saved = time.monotonic()
    if not is_leader:
        return None
    seconds = time.monotonic() - started

    losses = trainer.losses()
    tables = stage.write_tables(losses=pa.table({"loss": pa.array(losses, pa.float32())}))
    counts: dict[str, float] = {"steps": len(losses), "resumed_from_step": first_step}
    if losses:
        counts |= zip(("best_step", "best_loss"), trainer.best(), strict=True)
    trained = Receipt(tables=tables, counts=counts, facts={"loop_seconds": round(seconds, 3)})
    return combine([store_model(stage, job, model, trainer.best_weights()), trained])
