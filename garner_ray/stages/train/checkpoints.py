"""A training run's checkpoints. They are in the store, so they are atomic and checksummed, and outlive the run."""

from contextlib import suppress
from dataclasses import dataclass

from garner_ray.errors import DamagedFileError
from garner_ray.store import files
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt

_UNDER_WAY = "checkpoints"
FINISHED = "finished"


def is_under_way(stage: StageStore) -> bool:
    """Whether the folder holds checkpoints of a run that has not ended."""
    return bool(stage.receipt_keys(_UNDER_WAY))


@dataclass(frozen=True)
class Checkpoints:
    """Saves and finds the checkpoints of one training run."""

    stage: StageStore
    run: str
    """A fingerprint of the data and the settings, leaving out the number of workers and of steps."""
    steps: int
    """The number of steps that this run is to take."""
    continues: bool = True
    """Whether it may start from the end of a shorter run."""

    def _keys(self, group: str, most_steps: int) -> dict[str, int]:
        """Return the step of each checkpoint up to `most_steps`, by its key, earliest first."""
        found = {key: int(key.rpartition("/")[2]) for key in self.stage.receipt_keys(f"{group}/{self.run}")}
        return {key: step for key, step in found.items() if step <= most_steps}

    def _write(self, group: str, table: str, step: int, state: bytes) -> Receipt:
        receipt = Receipt(tables={table: [self.stage.write_bytes(table, state, extension="safetensors")]})
        self.stage.write_receipt(f"{group}/{self.run}/{step:010}", receipt)
        return receipt

    def save(self, step: int, state: bytes) -> None:
        """Store the trainer's state at a step, and remove all but the last two checkpoints."""
        self._write(_UNDER_WAY, "checkpoint", step, state)
        # Keep the previous checkpoint too, in case the newest is damaged.
        self._remove(list(self._keys(_UNDER_WAY, step))[:-2])

    def save_final(self, state: bytes) -> Receipt:
        """Store the state at the end, for a longer run to continue from. The result names it, so `clean` keeps it."""
        return self._write(FINISHED, "final_state", self.steps, state)

    def latest(self) -> bytes | None:
        """Return the furthest state that this run can go on from, if there is one."""
        keys = self._keys(_UNDER_WAY, self.steps)
        if self.continues:
            keys |= self._keys(FINISHED, self.steps - 1)
        for key in sorted(keys, key=keys.__getitem__, reverse=True):
            with suppress(DamagedFileError):
                receipt = self.stage.receipt(key)
                if receipt:
                    return self.stage.city.read_bytes(receipt.files()[0])
        return None

    def clear(self) -> None:
        """Remove the run's intermediate checkpoints. Its final state stays."""
        self._remove(list(self._keys(_UNDER_WAY, self.steps)))

    def _remove(self, keys: list[str]) -> None:
        for key in keys:
            receipt = self.stage.receipt(key)
            self.stage.remove_receipt(key)
            if receipt:
                for file in receipt.files():
                    files.remove(self.stage.city.uri(file.path))
