"""Renders the report's page. Users' text reaches it only escaped, or as JSON that the script sets as text."""

import base64
import hashlib
import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2
import numpy as np
import shapely

from garner_ray.analysis.embedded import EmbeddedCity
from garner_ray.analysis.provenance import credits_of
from garner_ray.analysis.search.similar_roads import SAME_PLACE_M
from garner_ray.analysis.street_types import street_types
from garner_ray.analysis.traits import MAX_DEVIATIONS, NOTABLE, Traits, named_inputs
from garner_ray.errors import GarnerError, did_you_mean
from garner_ray.report import views
from garner_ray.report.columns import Column
from garner_ray.report.packing import pack_json, pack_steps
from garner_ray.report.photos import packed_photos
from garner_ray.report.vectors import packed_components, principal_components
from garner_ray.report.views import View
from garner_ray.stages.evaluate import EVALUATE, title_of
from garner_ray.stages.images import IMAGES
from garner_ray.version import __version__

log = logging.getLogger(__name__)

# Columns that were not asked for are added until the page's data reaches this size, which e-mail still carries.
_DATA_BYTES = 22_000_000
_LEAST_COLUMN_BYTES = 2_000_000
_UNITS_PER_DEGREE = 1_000_000
_TOLERANCE_DEGREES = 5e-6
_CURVE_POINTS = 300
_OSM_TILES = "https://tile.openstreetmap.org/{z}/{x}/{y}.png"
_SCRIPTS = ("data.js", "lookalikes.js", "legend.js", "card.js", "map.js", "draft.js", "finding.js", "start.js")


@dataclass(frozen=True)
class PageOptions:
    """A user's choices for a page."""

    colour_by: Sequence[str] = ()
    """The keys of columns that the page must have. The first colours the map when it opens."""
    credits: Sequence[str] = ()
    """Sentences to add to the credits of the run's own sources."""
    own_photos: bool = False
    """Whether to show the user's own photos too, and not only those fetched from a public service."""
    photos_mb: float = 5
    """The room for thumbnails, in megabytes."""
    base_map: str | None = None
    """The address of raster tiles, with `{z}`, `{x}` and `{y}`. By default those of OpenStreetMap."""


def _tile_host(url: str) -> str:
    """Return the scheme and host of a base map's address, or raise an error if it is no address of tiles."""
    found = re.match(r"https?://[A-Za-z0-9.-]+(:\d+)?(?=/)", url)
    if not (found and all(part in url for part in ("{z}", "{x}", "{y}"))):
        raise GarnerError(f"--base-map {url} is no address of raster tiles. Write it as {_OSM_TILES}")
    return found[0]


def check_options(city: EmbeddedCity, options: PageOptions) -> None:
    """Raise an error if an option is invalid, or could have no effect on this city's page."""
    _tile_host(options.base_map or _OSM_TILES)
    if not 0 <= options.photos_mb <= 200:
        raise GarnerError(f"--photos-mb is {options.photos_mb:g}. It must be from 0 to 200.")
    images = city.trained.earlier(IMAGES)
    if options.own_photos and not (city.trained.matches and images and images.source and options.photos_mb):
        raise GarnerError(
            f"--own-photos has no effect: {city.store.name} has no photo files, or they have no room. Leave it out."
        )


def _packed_lines(lines: Any, middle_lon: float) -> dict[str, str]:
    """Pack the simplified lines' `lon` and `lat` as integers, and the index at which each line `starts`."""
    points, owners = shapely.get_coordinates(shapely.simplify(lines, _TOLERANCE_DEGREES), return_index=True)
    # A city on the antimeridian is drawn in one piece, with longitudes past 180.
    points[:, 0] = (points[:, 0] - middle_lon + 180) % 360 - 180 + middle_lon
    lon, lat = (pack_steps(np.round(values * _UNITS_PER_DEGREE)) for values in points.T)
    return {"lon": lon, "lat": lat, "starts": pack_steps(np.searchsorted(owners, np.arange(len(lines) + 1)))}


def _input_columns(city: EmbeddedCity, traits: Traits) -> Iterator[Column]:
    """Yield the inputs that vary. One of each family comes before any second, and the user's own before ours."""
    inputs = named_inputs(city)
    seen = dict[str, int]()
    ranked = []
    for trait, (name, words) in enumerate(zip(traits.names, traits.wordings, strict=True)):
        if inputs[name].nunique(dropna=False) > 1:
            seen[words.family] = seen.get(words.family, 0) + 1
            turn = 0 if name.endswith(("_200m", "_300m", "_time")) or words.family == name else seen[words.family]
            is_ours = name.startswith(("structure.", "surroundings."))
            ranked.append((not traits.is_plain[trait], turn, is_ours, trait))
    for *_, trait in sorted(ranked):
        name = traits.names[trait]
        yield views.input_column(name, inputs[name], is_flag=traits.is_flag[trait])


def _chosen_keys(names: Sequence[str], columns: Sequence[Column]) -> list[str]:
    """Return the keys of the named columns. An input may be named without its kind, and a phrase with spaces."""
    keys = {column.key.partition(".")[2]: column.key for column in columns[::-1] if column.group}
    keys |= {column.key: column.key for column in columns if column.group}
    for name in names:
        if not (name in keys or name.replace(" ", "_") in keys):
            raise GarnerError(
                f"--colour-by {name} names nothing that the map can show. {did_you_mean(name, keys.values())}"
            )
    return [keys.get(name) or keys[name.replace(" ", "_")] for name in names]


def _packed_within(columns: Sequence[Column], room_bytes: int) -> list[dict[str, Any]]:
    """Pack the columns in their order, up to the first for which there is no room."""
    found = []
    for column in columns:
        packed = column.packed()
        room_bytes -= len(json.dumps(packed))
        if room_bytes < 0:
            break
        found.append(packed)
    return found


def map_data(city: EmbeddedCity, view: View, options: PageOptions) -> dict[str, Any]:
    """Return all that the page's script reads: the roads' lines, vectors, photos and columns, packed for JSON."""
    traits = Traits(named_inputs(city))
    components, variance_share = principal_components(city.vectors)
    first_roads = np.unique(city.streets, return_index=True)[1]
    middle_lon = shapely.get_coordinates(city.lines[0])[0, 0]
    data: dict[str, Any] = {
        "ids": pack_json(city.roads["road_id"].tolist()),
        "streets": pack_steps(city.streets),
        "lines": _packed_lines(city.lines[first_roads], middle_lon),
        "removed": _packed_lines(np.array(view.removed), middle_lon) if len(view.removed) else None,
        "photos": packed_photos(city, int(options.photos_mb * 1e6), own_photos=options.own_photos),
        "varianceShare": variance_share,
        "rules": {"samePlaceM": SAME_PLACE_M, "notable": NOTABLE, "maxDeviations": MAX_DEVIATIONS},
        "tiles": options.base_map or _OSM_TILES,
        **packed_components(components),
    }
    has_types = any(column.key == "type" for column in view.columns) or len(first_roads) < 2
    needed = list(view.columns)
    if not has_types:
        needed += views.of_types(street_types([city]), city).columns
    needed += [views.embedding_column(components, traits), *views.road_columns(city)]
    taken = {column.key for column in needed}
    further = list(_input_columns(city, traits))
    # A column that only came with the user's map may hold anything, such as owners' phone numbers.
    on_request = list(views.own_columns(city, taken)) if options.colour_by else []
    chosen = _chosen_keys(options.colour_by, [*needed, *on_request, *further])
    asked_for = [column for column in (*on_request, *further) if column.key in chosen]
    packed = [column.packed() for column in (*needed, *asked_for)]
    room = max(_DATA_BYTES - len(json.dumps([data, packed])), _LEAST_COLUMN_BYTES)
    further = [column for column in further if column.key not in chosen]
    fitting = _packed_within(further, room)
    packed += fitting
    left_out = further[len(fitting) :]
    if left_out:
        example = left_out[0].key
        log.info(f"{len(left_out)} columns, such as {example}, are left out to keep the page small. See --colour-by")
    keys = {column["key"] for column in packed}
    data["traits"] = [
        traits.for_page(trait) for trait, name in enumerate(traits.names) if name in keys and traits.is_plain[trait]
    ]
    first = chosen[0] if chosen else packed[0]["key"]
    return data | {"columns": packed, "first": first, "leftOut": len(left_out)}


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
    evaluation = EVALUATE.of_embeddings(city.store, city.trained.content_id, city.run)
    if evaluation is None:
        return None
    return {title_of(task): facts.get("skipped") or evaluation.rows(task) for task, facts in evaluation.tasks.items()}


def render_page(city: EmbeddedCity, view: View, options: PageOptions) -> str:
    """Return the whole HTML page of a view of the city, with its scripts, styles and data inside it."""
    check_options(city, options)

    def text(name: str) -> str:
        return (resources.files("garner_ray.report") / name).read_text("utf-8")

    # The library names a file for debuggers, which is not in the page.
    scripts = [text("maplibre/maplibre-gl.js").partition("//# sourceMappingURL")[0], "\n".join(map(text, _SCRIPTS))]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string(text("page.html")).render(
        name=city.store.name,
        run=city.run,
        roads=len(city.table),
        view=view,
        model=city.trained.card,
        data=map_data(city, view, options),
        loss=_loss_curve(city),
        evaluation=_evaluation(city),
        credits=[*credits_of(city.store, city.trained.roads, city.trained.made_from), *options.credits],
        version=__version__,
        tile_host=_tile_host(options.base_map or _OSM_TILES),
        scripts=scripts,
        script_hashes=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
        style=text("maplibre/maplibre-gl.css") + text("page.css"),
        library_licence=text("maplibre/LICENSE.txt"),
    )
