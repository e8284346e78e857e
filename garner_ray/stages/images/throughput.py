"""Measures the encoders' throughput, and what they waited for."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from garner_ray.vision.gpu_failures import ADVICE

CAUSES = {"reading": "reading photos", "decoding": "decoding", "handover": "Ray to hand a batch over"}


def split_wait(idle_since: float, now: float, batch: dict[str, Any]) -> dict[str, float]:
    """Split an encoder's wait for `batch` by cause: reading and decoding until it was ready, and then handover."""
    waited = now - idle_since
    for_pixels = min(waited, max(0, batch["decoded_at"] - idle_since))
    reading = for_pixels * batch["reading_s"] / max(batch["reading_s"] + batch["decoding_s"], 1e-9)
    return {"reading": reading, "decoding": for_pixels - reading, "handover": waited - for_pixels}


@dataclass
class Throughput:
    """The encoders' timings, summed over batches. Each counts from its first batch, which leaves out start-up time."""

    photos: int = 0
    started_at: float = float("inf")
    ended_at: float = 0
    seconds: Counter[str] = field(default_factory=Counter)
    batches_by_encoder: Counter[str] = field(default_factory=Counter)
    undecoded: Counter[str] = field(default_factory=Counter)
    """How many JPEGs the GPUs were given and did not decode, by cause."""

    def add(self, batch: dict[str, Any]) -> None:
        """Count the timings of one encoded batch."""
        self.photos += batch["count"]
        self.started_at = min(self.started_at, batch["started_at"])
        self.ended_at = max(self.ended_at, batch["ended_at"])
        self.seconds.update({cause: batch[cause] for cause in CAUSES}, busy=batch["ended_at"] - batch["started_at"])
        self.batches_by_encoder[batch["encoder"]] += 1
        self.undecoded += Counter({cause: batch.get(f"undecoded_{cause}", 0) for cause in ADVICE})

    def summary(self) -> dict[str, Any]:
        """Return the speed, and the share of time spent waiting for each cause, for the stage's manifest."""
        seconds = max(self.ended_at - self.started_at, 1e-9)
        return {
            "photos_per_s": round(self.photos / seconds, 1),
            "seconds": round(seconds, 3),
            "busy_s": round(self.seconds["busy"], 3),
            "encoders": len(self.batches_by_encoder),
            "batches": self.batches_by_encoder.total(),
            "undecoded_by_gpus": dict(self.undecoded),
            "waited_for": {cause: round(self.seconds[cause] / max(self.seconds.total(), 1e-9), 4) for cause in CAUSES},
        }


def describe_throughput(summary: dict[str, Any]) -> str:
    """Put the result of `Throughput.summary` into words."""
    shares = summary["waited_for"]
    causes = ", ".join(f"{shares[cause]:.0%} for {words}" for cause, words in CAUSES.items() if shares[cause] >= 0.005)
    waited = f"the encoders waited {sum(shares.values()):.0%} of the time"
    speed = summary["photos_per_s"]
    lines = [f"{speed:,.{int(speed < 10)}f} photos a second; {waited}" + (f": {causes}" if causes else "")]
    for cause, count in summary.get("undecoded_by_gpus", {}).items():
        lines.append(f"{count:,} JPEGs went from a GPU back to its slower CPU, since {ADVICE[cause]}")
    return "\n".join(lines)
