"""The training loop, on one process or under DistributedDataParallel. It knows nothing of Ray or the store."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from garner_ray.devices import keep_freed_memory, training_dtype

T = TypeVar("T")

# One core takes longer to draw a batch of the paper's recipe than a GPU takes to train on it.
_PREFETCH_THREADS = 3

# Reading the loss makes the host wait for the GPU, so it is read only this often.
STEPS_BETWEEN_LOSS_READS = 10
STEPS_BETWEEN_VALIDATIONS = 50


@dataclass(frozen=True, kw_only=True)
class OptimiserSettings:
    """The choices of the optimiser that belong to a model, and not to the user's settings."""

    weight_decay: float
    """AdamW's decoupled weight decay. 0 gives plain Adam."""
    learning_rate_scales: Mapping[str, float]
    """Factors on the learning rate, by the name of a top-level submodule or parameter. The others have 1."""


class RecipeModel(nn.Module, ABC):
    """A model that `Trainer` can train. Its `forward` takes a batch and returns the loss."""

    shape: Any
    """A dataclass of the model's dimensions, which the model file records."""
    is_users = False
    """Whether it is a user's model, which may leave parameters unused and draw from torch's random generator."""

    @abstractmethod
    def optimiser_settings(self) -> OptimiserSettings:
        """Return the weight decay and the learning rate factors that suit this model."""


def prefetched(draw: Callable[[int], T], steps: range, count: int, device: torch.device) -> Generator[T, None, None]:
    """Yield `draw(step)` for each step in order, prefetching up to `count`. An error is raised at its own step."""
    # Several draws run at once, so each must depend on its step alone.
    if not count:
        yield from map(draw, steps)
        return
    # A new thread starts on GPU 0, where pinning memory would give every worker of a node a context.
    gpu = torch.cuda.current_device() if device.type == "cuda" else -1
    pool = ThreadPoolExecutor(_PREFETCH_THREADS, "sampler", initializer=torch.cuda.set_device, initargs=(gpu,))
    try:
        pending = deque(pool.submit(draw, step) for step in steps[:count])
        for step in steps[count:]:
            pending.append(pool.submit(draw, step))
            yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class _AllReducedLoss(nn.Module):
    """Wraps a model so that DDP averages the loss in the same all-reduce as the gradients."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.carrier = nn.Parameter(torch.zeros(()))  # It stays 0, and its gradient is the loss.

    def forward(self, batch: Any) -> Tensor:
        loss: Tensor = self.model(batch)
        return loss + self.carrier * loss.detach()


def _new_optimiser(wrapped: _AllReducedLoss, settings: OptimiserSettings, learning_rate: float) -> Optimizer:
    """Return Adam or AdamW, with one group of parameters for each learning rate."""
    model = wrapped.model
    scales = settings.learning_rate_scales
    unknown = scales.keys() - {name.partition(".")[0] for name, _ in model.named_parameters()}
    if unknown:
        raise ValueError(f"learning_rate_scales names {sorted(unknown)}, which {type(model).__name__} lacks")
    by_rate: dict[float, list[Tensor]] = {0.0: [wrapped.carrier]}
    for name, value in model.named_parameters():
        rate = learning_rate * scales.get(name.partition(".")[0], 1)
        by_rate.setdefault(rate, []).append(value)
    groups = [{"params": values, "lr": rate} for rate, values in by_rate.items()]
    adam = torch.optim.AdamW if settings.weight_decay else torch.optim.Adam
    return adam(groups, lr=learning_rate, weight_decay=settings.weight_decay, fused=True)


class Trainer:
    """Trains a model by Adam with early stopping, and keeps the weights that gave the lowest loss.

    Given `held_out` batches, it goes by their loss. With `decays`, the learning rate falls to 0 over the last half of
    the steps. Otherwise no step depends on their number, so a longer run can continue from a shorter one's `state`.
    """

    def __init__(
        self,
        model: RecipeModel,
        *,
        steps: int,
        learning_rate: float,
        patience: int,
        device: torch.device,
        dtype: torch.dtype | None = None,
        held_out: Sequence[Any] = (),
        decays: bool = False,
    ) -> None:
        keep_freed_memory()
        # A confident critic's gradients are denormal numbers, which a CPU multiplies slowly.
        torch.set_flush_denormal(True)
        self.model = model
        self.steps = steps
        self.step = 0
        self._held_out = held_out
        self._patience = patience
        self._device = device
        self._dtype = dtype or training_dtype(device)
        self._decays = decays
        self._seed = torch.initial_seed()
        self._wrapped = _AllReducedLoss(model).to(device)
        self._module: nn.Module = self._wrapped
        self._rank = 0
        if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
            self._rank = torch.distributed.get_rank()
            self._module = DistributedDataParallel(
                self._wrapped,
                broadcast_buffers=False,
                bucket_cap_mb=1024,
                gradient_as_bucket_view=True,
                find_unused_parameters=model.is_users,
            )
        self._optimiser = _new_optimiser(self._wrapped, model.optimiser_settings(), learning_rate)
        self._rates = [group["lr"] for group in self._optimiser.param_groups]
        self._scaler = GradScaler(device.type, enabled=self._dtype == torch.float16)
        self._losses = torch.full((steps,), torch.nan, device=device)
        self._best_loss = torch.tensor(torch.inf, device=device)
        self._best_step = torch.tensor(0, device=device)
        self._best = {name: value.clone() for name, value in model.state_dict().items()}
        self._state_at_end: dict[str, Tensor] | None = None

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32)

    def take_step(self, batch: Any) -> None:
        """Take one optimiser step. It reads nothing back from the device, so the host never waits for a GPU."""
        decay = min(1, 2 - 2 * self.step / self.steps) if self._decays else 1
        for group, rate in zip(self._optimiser.param_groups, self._rates, strict=True):
            group["lr"] = rate * decay
        self._optimiser.zero_grad()
        if self.model.is_users:  # Dropout then differs between workers, and is the same in a resumed run.
            torch.manual_seed(hash((self._seed, self.step, self._rank)))
        with self._autocast():
            loss = self._module(batch)
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimiser)
        assert self._wrapped.carrier.grad is not None
        self._record(self._wrapped.carrier.grad)
        self._scaler.step(self._optimiser)
        self._scaler.update()
        self.step += 1

    @torch.no_grad()
    def _record(self, loss: Tensor) -> None:
        self._losses[self.step].copy_(loss)
        if not self._held_out:
            # The host notices a few steps late that the patience has run out. Those steps must not count.
            self._keep_if_best(loss, is_eligible=self.step - self._best_step <= self._patience)

    @torch.no_grad()
    def _validate(self) -> None:
        with self._autocast():
            loss = torch.stack([self.model(batch) for batch in self._held_out]).mean()
        if self._module is not self._wrapped:
            torch.distributed.broadcast(loss, 0)  # GPUs round differently, and all must stop at one step.
        self._keep_if_best(loss, is_eligible=True)

    @torch.no_grad()
    def _keep_if_best(self, loss: Tensor, is_eligible: Tensor | bool) -> None:
        improved = (loss < self._best_loss) & is_eligible
        self._best_loss = torch.where(improved, loss, self._best_loss)
        self._best_step = torch.where(improved, self.step, self._best_step)
        for name, value in self.model.state_dict().items():
            torch.where(improved, value, self._best[name], out=self._best[name])

    def _last_step(self) -> int:
        return min(self.steps, int(self._best_step) + self._patience + 1)

    def run(self, sampler: Callable[[int, int], Any], *, prefetch: bool | None = None) -> Iterator[float]:
        """Train to the end, and yield the latest loss every few steps."""
        # By default only a GPU prefetches batches: on a CPU the step needs the cores that the sampler would take.
        if prefetch is None:
            prefetch = self._device.type != "cpu"
        ahead = STEPS_BETWEEN_LOSS_READS if prefetch else 0
        steps = range(self.step, self.steps)
        with closing(prefetched(lambda step: sampler(step, self._rank), steps, ahead, self._device)) as batches:
            while self.step < self._last_step():
                for batch in islice(batches, STEPS_BETWEEN_LOSS_READS - self.step % STEPS_BETWEEN_LOSS_READS):
                    self.take_step(batch)
                if self._held_out and self.step % STEPS_BETWEEN_VALIDATIONS == 0:
                    self._validate()
                yield float(self._losses[self.step - 1])
        self._state_at_end = self.state()
        # This comes after the state is saved, since a longer run that continues from it would not validate here.
        if self._held_out and self.step % STEPS_BETWEEN_VALIDATIONS:
            self._validate()

    def losses(self, first: int = 0) -> list[float]:
        """Return the loss of each step so far, from the step with the index `first`."""
        return self._losses[first : min(self.step, self._last_step())].tolist()

    def best(self) -> tuple[int, float]:
        """Return the step at which the kept weights were saved, and their loss. At step 0 they are untrained."""
        return int(self._best_step), float(self._best_loss)

    def best_weights(self) -> dict[str, Tensor]:
        """Return the weights that gave the lowest loss, on the CPU, as a `state_dict`."""
        return {name: value.cpu() for name, value in self._best.items()}

    def state(self) -> dict[str, Tensor]:
        """Return a checkpoint of all that the remaining steps depend on. The sampler has no state but the step."""
        if self._state_at_end:
            return self._state_at_end
        state = {"losses": self._losses[: self.step], "best_loss": self._best_loss, "best_step": self._best_step}
        state |= {f"best/{name}": value for name, value in self._best.items()}
        state |= {f"model/{name}": value for name, value in self.model.state_dict().items()}
        for number, moments in self._optimiser.state_dict()["state"].items():
            state |= {f"adam/{number}/{name}": value for name, value in moments.items()}
        state |= {f"scaler/{name}": torch.tensor(value) for name, value in self._scaler.state_dict().items()}
        return {name: value.detach().cpu().clone() for name, value in state.items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        """Continue from a checkpoint that `state` returned."""

        def with_prefix(prefix: str) -> dict[str, Tensor]:
            found = {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
            return {name: value.to(self._device, copy=True) for name, value in found.items()}

        self.step = len(state["losses"])
        self._losses[: self.step] = state["losses"]
        self._best_loss = state["best_loss"].to(self._device)
        self._best_step = state["best_step"].to(self._device)
        self._best = with_prefix("best/")
        self.model.load_state_dict(with_prefix("model/"))
        numbers = {int(name.partition("/")[0]) for name in with_prefix("adam/")}
        moments = {number: with_prefix(f"adam/{number}/") for number in numbers}
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": moments})
        scaler = with_prefix("scaler/")
        if scaler:
            self._scaler.load_state_dict({name: value.item() for name, value in scaler.items()})
