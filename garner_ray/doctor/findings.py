"""The results of the checks, and their formatting as text and as JSON."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from garner_ray.errors import GarnerError, find_garner_error


@dataclass(frozen=True)
class Passed:
    """The result of a check that passes. A check that fails raises a `GarnerError` with the cause and the fix."""

    detail: str
    figures: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Finding:
    """The outcome of one check in one place, such as a node or a GPU."""

    check: str
    where: str
    state: Literal["ok", "failed", "skipped"]
    detail: str
    figures: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.state:8}{self.check:11}{self.where}: {self.detail}"


def failure(check: str, where: str, error: BaseException, fix: str) -> Finding:
    """Return a failed finding for `error`. `fix` is appended unless it is a `GarnerError`, which names its own."""
    ours = find_garner_error(error)
    if ours:
        return Finding(check, where, "failed", " ".join(str(ours).split()))
    # Ray wraps a worker's error, and NCCL gives its cause in the last line.
    error = next(iter((getattr(error, "worker_failures", None) or {}).values()), error)
    error = getattr(error, "cause", None) or error
    text = " ".join(str(error).split())
    text = text if len(text) <= 500 else f"{text[:200]} … {text[-300:]}"
    return Finding(check, where, "failed", f"{type(error).__name__}: {text.rstrip('.')}. {fix}")


def attempt(check: str, where: str, run: Callable[[], Passed], fix: str) -> Finding:
    """Run a check and return its finding. An error becomes a failed finding, with `fix` as its advice."""
    try:
        passed = run()
    except Exception as error:  # One run should show every fault, whatever library raises it.
        return failure(check, where, error, fix)
    return Finding(check, where, "ok", passed.detail, passed.figures)


def _photos_per_s(findings: Sequence[Finding]) -> float | None:
    rates = [finding.figures["photos_per_s"] for finding in findings if "photos_per_s" in finding.figures]
    return round(sum(rates), 1) if rates else None


def as_json(findings: Sequence[Finding]) -> dict[str, Any]:
    """Return the findings, and the encoders' total speed, for `--json`."""
    return {"photos_per_s": _photos_per_s(findings), "checks": [asdict(finding) for finding in findings]}


def as_text(findings: Sequence[Finding]) -> str:
    """Return a line for each finding, and a last line that counts them."""
    states = [finding.state for finding in findings]
    rate = _photos_per_s(findings)
    counts = f"{states.count('ok')} checks passed, {states.count('failed')} failed, {states.count('skipped')} skipped."
    speed = f" The encoders take {rate:,.1f} photos a second in all, once they are decoded." if rate else ""
    return "\n".join([*map(str, findings), counts + speed])


def require_healthy(findings: Sequence[Finding]) -> None:
    """Raise an error that lists all the findings if any check failed."""
    if any(finding.state == "failed" for finding in findings):
        # The failures come last, since the end of a job's log is what Ray shows.
        ordered = sorted(findings, key=lambda finding: finding.state == "failed")
        raise GarnerError(f"These machines are not ready for a run.\n{as_text(ordered)}")
