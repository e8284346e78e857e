"""Lists a city's runs side by side, and writes their losses for TensorBoard."""

from pathlib import Path
from typing import Any

import pandas as pd

from garner_ray.analysis.predict.calibration import BLEND
from garner_ray.analysis.predict.members import EMBEDDING
from garner_ray.analysis.predict.prediction import Predicted
from garner_ray.errors import GarnerError
from garner_ray.probes.metrics import HEADLINE_METRICS
from garner_ray.stages.train import TRAIN, Trained
from garner_ray.store import files, runs
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Manifest
from garner_ray.store.tensorboard import events_file

# TensorBoard reads any file with `tfevents` in its name. With a fixed name, writing again replaces it.
_EVENTS_FILE = "events.out.tfevents.garner"


def manifests(city: CityStore) -> dict[tuple[str, ...], Manifest]:
    """Return each of the city's results once, under all its names, oldest first."""
    found = runs.distinct_runs(city.stage(TRAIN.name))
    if not found:
        TRAIN.required(city)
    return dict(sorted(found.items(), key=lambda run: run[1].finished_at))


def _differing_keys(settings: list[dict[str, Any]]) -> list[str]:
    """Return the settings that have several values among the runs, but for the recipe, which has its own column."""
    values: dict[str, set[str]] = {}
    for of_run in settings:
        for key, value in of_run.items():
            values.setdefault(key, set()).add(str(value))
    return [key for key, distinct in values.items() if len(distinct) > 1 and key != TRAIN.key("recipe")]


def run_table(city: CityStore) -> pd.DataFrame:
    """Return a row for each result. `also` has its other names, and `settings` those in which the runs differ."""
    found = manifests(city)
    settings = {names: manifest.facts.get("settings", {}) for names, manifest in found.items()}
    differing = _differing_keys(list(settings.values()))
    rows = []
    for names, manifest in found.items():
        trained = Trained.of(manifest)
        shown = [key for key in differing if settings[names].get(key) not in (None, [])]
        row = {
            "run": names[0],
            "also": ", ".join(names[1:]),
            "finished_at": manifest.finished_at,
            "recipe": trained.card["recipe"],
            "roads": sum(file.rows for file in trained.roads),
            "steps": sum(file.rows for file in trained.losses),
            "best_loss": manifest.counts.get("best_loss"),
            "model": Path(trained.model[0].path).stem.removeprefix("model-")[:8],
            "settings": ", ".join(f"{key}={settings[names][key]}" for key in shown),
        }
        rows.append(row)
    return pd.DataFrame(rows).astype({"best_loss": float})


def held_out_scores(predicted: Predicted) -> dict[str, Any]:
    """Return the scores of `predict` and of a ridge on the embedding across the widest gap, without their margin."""
    table = predicted.comparison
    metric = HEADLINE_METRICS[predicted.kind]
    if table.empty:
        return {}
    widest = table[table["gap"] == table["gap"].iloc[0]].set_index("method")
    scores = (widest[metric] - widest["margin"]).to_dict()
    return {
        "metric": metric,
        "held_out": widest["gap"].iloc[0],
        "predict": scores[BLEND],
        "ridge": scores.get(EMBEDDING),
    }


def write_tensorboard(city: CityStore, folder: str) -> list[str]:
    """Write each run's losses to `<folder>/<city>/<run>`, and return the names of the runs that have any."""
    stored = {names[0]: Trained.of(run).losses for names, run in manifests(city).items()}
    trained = {name: shards for name, shards in stored.items() if any(file.rows for file in shards)}
    if not trained:
        raise GarnerError(f"No run of {city.name} has trained, so there are no losses. --steps N trains one.")
    for name, shards in trained.items():
        losses = runs.store_of_run(city.stage(TRAIN.name), name).read_tables(shards)["loss"].to_pylist()
        files.write(f"{folder}/{city.name}/{name}/{_EVENTS_FILE}", events_file(losses))
    return list(trained)
