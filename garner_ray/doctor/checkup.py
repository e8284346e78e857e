"""Connects to the machines, and runs every check with the settings that a city's run would have."""

from garner_ray.doctor.findings import Finding, require_healthy
from garner_ray.execution.ray.connection import connect
from garner_ray.pipeline import config
from garner_ray.settings import Choices
from garner_ray.stages.train import TRAIN
from garner_ray.store.city import existing_city


def check_machines(store: str, city: str | None, choices: Choices) -> list[Finding]:
    """Return the findings of all checks, or raise an error that lists them if one fails. `city` lends its settings."""
    remembered = config.remembered(existing_city(store, city)) if city else {}
    # Ignore the city's remembered number of workers, which would start all of its GPUs.
    settings = config.resolve(remembered | {TRAIN.key("workers"): None} | choices)
    with connect():
        from garner_ray.doctor.cluster import examine

        findings = examine(store, settings)
    require_healthy(findings)
    return findings
