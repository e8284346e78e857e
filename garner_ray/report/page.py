"""Renders the report's page. Users' text reaches it only escaped, or as JSON that the script sets as text."""

import base64
import hashlib
import warnings
import zlib
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import PurePosixPath
from typing import Any

import jinja2
import numpy as np
import shapely
from scipy.cluster.vq import kmeans2, vq

from garner_ray.arrays import Array, unit_rows
from garner_ray.geo.lines import local_plane, street_numbers
from garner_ray.results.embedded import EmbeddedCity
from garner_ray.results.export import ending_of
from garner_ray.stages.evaluate import EVALUATE, TITLES
from garner_ray.stages.fetch import FETCH
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.images import IMAGES
from garner_ray.stages.roads import ROADS
from garner_ray.store import files
from garner_ray.version import __version__

CLUSTERS = 8
_COLOUR_LEVELS = 6
_VECTOR_BYTES = 8 << 20
_MIN_COMPONENTS = 16
_SAMPLE_ROWS = 20_000
_BATCH_ROWS = 2048
# Quantising by this step moves a cosine by about 0.001. Most components then take few values, and compress well.
_FINEST_STEP = 0.004
_TOLERANCE_M = 1

_CURVE_POINTS = 300
_OSM_CREDIT = "Roads © OpenStreetMap contributors, under the Open Database Licence (openstreetmap.org/copyright)."


def _base64(values: Array, dtype: str) -> str:
    return base64.b64encode(np.ascontiguousarray(values, dtype=dtype).tobytes()).decode()


def _components(vectors: Array, rows: Array) -> tuple[Array, float]:
    """Return as many principal components of the unit vectors as fit in the page, and their share of the variance.

    Among unit vectors the nearest has the highest cosine, and the components keep distances.
    """

    def runs(some: Array) -> Iterator[Array]:
        return (unit_rows(vectors[run]) for run in np.array_split(some, -(-len(some) // _BATCH_ROWS)))

    mean = sum(run.sum(axis=0) for run in runs(rows)) / np.float32(len(rows))
    sample = ((run - mean).astype(np.float64) for run in runs(rows[:: -(-len(rows) // _SAMPLE_ROWS)]))
    variances, directions = np.linalg.eigh(np.asarray(sum(run.T @ run for run in sample)))
    count = max(_MIN_COMPONENTS, _VECTOR_BYTES // len(rows))
    share = variances[::-1][:count].sum() / variances.sum() if variances.sum() > 0 else 1
    kept = directions[:, ::-1][:, :count].astype(np.float32)
    return np.concatenate([((run - mean) @ kept).astype(np.float16) for run in runs(rows)]), float(share)


def _quantised(components: Array) -> tuple[str, list[float]]:
    """Quantise to int8, one component after another. Return that deflated in base64, and each component's step."""
    steps = [round(max(float(np.abs(values).max()) / 126, _FINEST_STEP), 5) for values in components.T]
    whole = np.round(components.astype("f4") / np.array(steps, "f4")).astype("i1").T.tobytes()
    # These bytes have no repeats to find, and looking for some would lengthen their codes.
    packer = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
    return base64.b64encode(packer.compress(whole) + packer.flush()).decode(), steps


def _clusters(components: Array) -> Array:
    """Return each street's k-means cluster. Clusters are numbered from the largest down."""
    points = components[:, :32].astype(np.float32)
    sample = points[:: -(-len(points) // _SAMPLE_ROWS)]
    with warnings.catch_warnings(action="ignore"):  # An empty cluster does no harm.
        centres, _ = kmeans2(sample, min(CLUSTERS, len(np.unique(sample, axis=0))), 20, minit="++", seed=0)
    clusters = vq(points, centres)[0]
    return np.asarray(np.argsort(np.argsort(-np.bincount(clusters), kind="stable"))[clusters])


def _colours(components: Array) -> Array:
    """Return each street's colour code, whose three digits are the binned ranks of its first three components."""
    ranks = np.column_stack([np.searchsorted(np.sort(values), values) for values in components[:, :3].T])
    return np.asarray((ranks * _COLOUR_LEVELS // len(components)) @ _COLOUR_LEVELS ** np.arange(3))


def _phrase_fifths(city: EmbeddedCity, rows: Array) -> dict[str, str]:
    """Return, by phrase, the fifth of the scores that each street is in, from 1 up, or 0 if it has no photo."""
    scores = {} if city.inputs is None else city.inputs.filter(regex=r"^phrases\.").iloc[rows]
    return {
        name.removeprefix("phrases.").replace("_", " "): _base64(np.ceil(5 * values.rank(pct=True)).fillna(0), "u1")
        for name, values in scores.items()
    }


def map_data(city: EmbeddedCity) -> dict[str, Any]:
    rows = np.unique(street_numbers(city.lines), return_index=True)[1]
    flat = shapely.transform(city.lines[rows], local_plane(city.lines), interleaved=False)
    points, owners = shapely.get_coordinates(shapely.simplify(flat, _TOLERANCE_M), return_index=True)
    components, variance_share = _components(city.vectors, rows)
    deflated, steps = _quantised(components)
    photos = np.zeros(len(city.lines))
    if city.has_photos:
        photographed, counts = city.pooled("photos")
        photos[photographed] = counts.to_numpy()
    roads = city.table.take(rows)
    return {
        "ids": roads["road_id"].to_pylist(),
        "names": roads["name"].fill_null("").to_pylist(),
        "classes": roads["highway"].fill_null("").to_pylist(),
        "points": _base64(points, "<f4"),
        "starts": _base64(np.searchsorted(owners, np.arange(len(rows) + 1)), "<u4"),
        "colours": _base64(_colours(components), "u1"),
        "colourLevels": _COLOUR_LEVELS,
        "clusters": _base64(_clusters(components), "u1"),
        "photos": _base64(photos[rows], "<u4"),
        "phrases": _phrase_fifths(city, rows),
        "components": deflated,
        "steps": steps,
        "varianceShare": variance_share,
    }


def _loss_curve(city: EmbeddedCity) -> dict[str, Any] | None:
    """Return the loss curve as SVG points in a 100 by 100 box, averaged over runs of steps, or None without one."""
    losses = np.concatenate([[], *(city.store.read_table(f)["loss"] for f in city.trained.losses)])
    if len(losses) < 2:
        return None
    means = np.array([run.mean() for run in np.array_split(losses, min(len(losses), _CURVE_POINTS))])
    heights = 100 * (means.max() - means) / max(np.ptp(means), 1e-12)
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(np.linspace(0, 100, len(means)), heights, strict=True))
    return {"points": points, "highest": means.max(), "lowest": means.min(), "steps": len(losses)}


def _evaluation(city: EmbeddedCity) -> dict[str, Any] | None:
    """Return each task's score rows or why it was skipped, or None unless these very embeddings were evaluated."""
    if (evaluation := EVALUATE.of_embeddings(city.store, city.trained.content_id)) is None:
        return None
    return {TITLES[task]: facts.get("skipped") or evaluation.rows(task) for task, facts in evaluation.tasks.items()}


def _credits(city: EmbeddedCity) -> list[str]:
    chosen, roads, fetched, credits = city.settings, ROADS.finished(city.store), FETCH.finished(city.store), []
    if roads and roads.segments_outside_the_network is not None:
        credits.append("Roads from the Overture Maps Foundation.")
    if len(city.table["osm_way_ids"].combine_chunks().flatten()):
        credits.append(_OSM_CREDIT)
    elif source := chosen.of(ROADS).source:
        credits.append(f"Roads from {PurePosixPath(source).name}.")
    if city.has_photos and chosen.of(FETCH).source and fetched:
        credits.append(f"Photos by the contributors of {fetched.service}, under {', '.join(fetched.licences)}.")
    elif city.has_photos and (source := chosen.of(GRAPHS).road_vectors or chosen.of(IMAGES).source):
        credits.append(f"Images from {PurePosixPath(source).name}.")
    return credits


def write_report(city: EmbeddedCity, out: str, more_credits: Sequence[str] = ()) -> None:
    ending_of(out, (".html", ".htm"))
    folder = resources.files("garner_ray.report")
    template, script, style = ((folder / name).read_text("utf-8") for name in ("page.html", "map.js", "page.css"))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = environment.from_string(template).render(
        name=city.store.name,
        roads=len(city.table),
        model=city.trained.card,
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
