"""Shows how far training is: in the log, to `garner status` through the store, and in TensorBoard."""

import time
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from statistics import fmean

from pydantic import BaseModel

from garner_ray.store import files
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt
from garner_ray.store.tensorboard import events_file

_SMOOTHED_STEPS = 50
_STORE_EVERY_S = 5
# An older record is of a run that was killed.
_EXPIRES_AFTER_S = 300
_KEY = f"progress/{0:010}"


class TrainingProgress(BaseModel):
    """How far a training run is, and how fast it goes."""

    recipe: str
    workers: int
    step: int
    steps: int
    loss: float
    """The mean over the last steps."""
    roads_per_s: float
    seconds_left: float

    @property
    def note(self) -> str:
        """The loss, the speed and the time left, as one line for a progress display."""
        left = timedelta(seconds=round(self.seconds_left))
        return f"loss {self.loss:.4f}, {self.roads_per_s:,.0f} roads a second, {left} left"


def tensorboard_folder(stage: StageStore) -> str:
    """Return the path of the folder that holds the stage's TensorBoard logs."""
    return stage.city.uri(f"{stage.name}/tensorboard")


def stored_progress(stage: StageStore) -> TrainingProgress | None:
    """Return the progress of the training that is under way in the stage, if any."""
    receipt = stage.scratch.receipt(_KEY)
    if receipt is None or time.time() - receipt.facts["written_at"] > _EXPIRES_AFTER_S:
        return None
    return TrainingProgress.model_validate(receipt.facts)


def forget_progress(stage: StageStore) -> None:
    """Remove the stored progress, so that `status` no longer shows training as under way."""
    stage.scratch.remove_receipt(_KEY)


class Monitor:
    """Follows the losses on the first worker, and writes them to the store every few seconds."""

    def __init__(self, stage: StageStore, run: str, start: TrainingProgress, sample_size: int) -> None:
        self._stage = stage
        self._run = run
        self._start = start
        self._roads_per_step = sample_size * start.workers
        self._recent: deque[float] = deque(maxlen=_SMOOTHED_STEPS)
        self._unwritten: list[float] = []
        self._started_at = time.monotonic()
        self._written_at = -float("inf")
        self.progress = start

    def add(self, losses: Sequence[float]) -> None:
        """Note the losses of the steps since the last call."""
        if not losses:
            return
        self._recent.extend(losses)
        self._unwritten.extend(losses)
        step = self.progress.step + len(losses)
        steps_per_s = (step - self._start.step) / (time.monotonic() - self._started_at)
        measured = {
            "step": step,
            "loss": fmean(self._recent),
            "roads_per_s": round(steps_per_s * self._roads_per_step, 1),
            "seconds_left": round((self._start.steps - step) / steps_per_s, 1),
        }
        self.progress = self._start.model_copy(update=measured)
        if time.monotonic() - self._written_at >= _STORE_EVERY_S:
            self.write()

    def write(self) -> None:
        """Store the new losses for TensorBoard, and the progress for `status`."""
        if not self._unwritten:
            return
        first = self.progress.step - len(self._unwritten) + 1
        # A file on S3 cannot grow, so each write is a new one. TensorBoard reads a folder's files in order of name.
        uri = f"{tensorboard_folder(self._stage)}/{self._run}/events.out.tfevents.{first:010}"
        files.write(uri, events_file(self._unwritten, first_step=first))
        facts = self.progress.model_dump() | {"written_at": time.time()}
        self._stage.scratch.write_receipt(_KEY, Receipt(facts=facts))
        self._unwritten = []
        self._written_at = time.monotonic()
