"""Fills in the report's page. Users' text reaches it only escaped, or as JSON that the script sets as text."""

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources
from pathlib import PurePosixPath
from typing import Any

import jinja2
import numpy as np

from garner_ray import __version__, config
from garner_ray.evaluation.presentation import TITLES, task_rows
from garner_ray.report.streets import map_data
from garner_ray.results.embedded import EmbeddedCity
from garner_ray.results.writers import ending_of
from garner_ray.store import files

_CURVE_POINTS = 300
_OSM_CREDIT = "Roads © OpenStreetMap contributors, under the Open Database Licence (openstreetmap.org/copyright)."


def _loss_curve(city: EmbeddedCity) -> dict[str, Any] | None:
    """Points in a box of 100 by 100. Where there are many steps, each point is the mean of a run of them."""
    losses = np.concatenate([[], *(city.store.read_table(f)["loss"] for f in city.manifest.tables.get("losses", []))])
    if len(losses) < 2:
        return None
    means = np.array([run.mean() for run in np.array_split(losses, min(len(losses), _CURVE_POINTS))])
    heights = 100 * (means.max() - means) / max(np.ptp(means), 1e-12)
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(np.linspace(0, 100, len(means)), heights, strict=True))
    return {"points": points, "highest": means.max(), "lowest": means.min(), "steps": len(losses)}


def _evaluation(city: EmbeddedCity) -> dict[str, Any] | None:
    """For each task its rows, or why it was skipped. None unless these very embeddings were evaluated."""
    manifest = city.store.stage("evaluate").manifest()
    if manifest is None or manifest.inputs["train result"] != city.manifest.content_id():
        return None
    return {
        TITLES[task]: facts.get("skipped")
        or task_rows([row for row in manifest.facts["results"] if row["task"] == task])
        for task, facts in manifest.facts["tasks"].items()
    }


def _credits(city: EmbeddedCity) -> list[str]:
    chosen, roads = config.resolve(config.remembered(city.store)), city.store.stage("roads").manifest()
    credits = []
    if roads and "segments_outside_the_network" in roads.counts:
        credits.append("Roads from the Overture Maps Foundation.")
    if len(city.table["osm_way_ids"].combine_chunks().flatten()):
        credits.append(_OSM_CREDIT)
    elif chosen.roads.source:
        credits.append(f"Roads from {PurePosixPath(chosen.roads.source).name}.")
    fetched = city.store.stage("fetch").manifest()
    if city.has_photos and chosen.fetch.source and fetched:
        licences = ", ".join(fetched.facts["licences"])
        credits.append(f"Photos by the contributors of {fetched.facts['service']}, under {licences}.")
    elif city.has_photos and (source := chosen.graphs.road_vectors or chosen.images.source):
        credits.append(f"Images from {PurePosixPath(source).name}.")
    return credits


def write_report(city: EmbeddedCity, out: str, more_credits: Sequence[str] = ()) -> None:
    ending_of(out, (".html", ".htm"))
    template, script, style = (
        resources.files("garner_ray.report").joinpath(name).read_text("utf-8")
        for name in ("page.html", "map.js", "page.css")
    )
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = environment.from_string(template).render(
        name=city.store.name,
        roads=len(city.table),
        model=city.manifest.facts["model"],
        has_photos=city.has_photos,
        data=map_data(city),
        loss=_loss_curve(city),
        evaluation=_evaluation(city),
        credits=[*_credits(city), *more_credits],
        version=__version__,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=style,
    )
    files.write(out, page.encode())
