"""Works on all the runs of a city, so it gives no warning if the latest is out of date."""

from typing import Any

import pandas as pd

from garner_ray.analysis.embedded import EmbeddedCity
from garner_ray.analysis.run_table import manifests, write_tensorboard
from garner_ray.api.city import City
from garner_ray.pipeline.named_runs import remove_named_run
from garner_ray.store.city import CityStore

__all__ = ["compare_runs", "remove_named_run", "write_tensorboard"]


def compare_runs(city: CityStore, labels: str | None, **options: Any) -> pd.DataFrame:
    """Return a row for each of the city's runs, scored on any `labels`, as `City.runs` does."""
    any_run, *_ = next(iter(manifests(city)))  # A city that was only swept has no latest result.
    return City(EmbeddedCity(city, run=any_run)).runs(labels, **options)
