"""One worker's part in a training run: load, resume, train, checkpoint, and store the model."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch

from garner_ray.errors import GarnerError
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import FORMAT_VERSION, Receipt, fingerprint
from garner_ray.training.checkpoints import Checkpoints
from garner_ray.training.inputs import CityInputs
from garner_ray.training.loop import Trainer
from garner_ray.training.model_file import model_bytes
from garner_ray.training.recipe import recipe_named
from garner_ray.training.settings import TrainSettings


@dataclass(frozen=True)
class Job:
    inputs: CityInputs
    prepared: Receipt
    settings: TrainSettings
    others: "dict[str, Job]" = field(default_factory=dict)
    """The other cities to train on, by name."""

    def run_id(self) -> str:
        """The same with any number of workers, so that they share checkpoints."""
        others = [other.inputs for other in self.others.values()]
        return fingerprint(self.inputs, others, self.settings.model_dump(exclude={"workers", "checkpoint_s"}))

    def new_model(self) -> Any:
        torch.manual_seed(self.settings.seed)
        return recipe_named(self.settings.recipe).new_model(self.inputs)

    def new_sampler(self, city: CityStore, device: torch.device) -> Callable[[int, int], Any]:
        """A batch is of one city. Cities take turns, so each counts the same whatever its size."""
        recipe = recipe_named(self.settings.recipe)
        samplers = [recipe.new_sampler(city, self.inputs, self.prepared, self.settings, device)]
        samplers += [other.new_sampler(CityStore(city.store, name), device) for name, other in self.others.items()]
        return lambda step, rank: samplers[(step + rank) % len(samplers)](step, rank)


def fit(
    job: Job,
    checkpoints: Checkpoints,
    *,
    device: torch.device,
    into: StageStore | None = None,
    is_leader: bool = True,
    report: Callable[[int, float], object] = lambda step, loss: None,
) -> Receipt | None:
    """All workers hold the same state, so the leader alone stores it: `into`, or beside the checkpoints."""
    stage, inputs, settings = into or checkpoints.stage, job.inputs, job.settings
    # Read before the workers first wait for each other, so that all of them get the same one.
    checkpoint = checkpoints.latest()
    model, sampler = job.new_model(), job.new_sampler(stage.city, device)
    trainer = Trainer(
        model,
        steps=settings.steps,
        learning_rate=settings.learning_rate,
        patience=settings.patience,
        device=device,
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
            report(trainer.step, loss)
            if time.monotonic() - saved >= settings.checkpoint_s:
                checkpoints.save(trainer.step, safetensors.torch.save(trainer.state()))
                saved = time.monotonic()
    if not is_leader:
        return None
    seconds = time.monotonic() - started

    losses = trainer.losses()
    card: dict[str, Any] = {"format_version": FORMAT_VERSION, "recipe": settings.recipe, "shape": asdict(model.shape)}
    card |= inputs.card() | {"ablation": settings.ablation, "cities": [stage.city.name, *job.others]}
    tables = stage.write_tables(losses=pa.table({"loss": pa.array(losses, pa.float32())}))
    basis = stage.city.read_bytes(job.prepared.file("basis")) if "basis" in job.prepared.tables else None
    data = model_bytes(trainer.best_weights(), basis, card)
    tables["model"] = [stage.write_bytes("model", data, extension="safetensors")]
    counts: dict[str, float] = {"steps": len(losses), "resumed_from_step": first_step}
    if losses:
        counts |= {"best_step": int(np.nanargmin(losses)) + 1, "best_loss": float(np.nanmin(losses))}
    return Receipt(tables=tables, counts=counts, facts={"model": card, "loop_seconds": round(seconds, 3)})
