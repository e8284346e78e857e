"""Reads what `--cities` names: a folder of maps, or a table with a row for each city."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath

from garner_ray.errors import GarnerError
from garner_ray.pipeline import config
from garner_ray.pipeline.unused import unused_settings
from garner_ray.readers.columns import plain_name
from garner_ray.settings import RUNTIME, Choices
from garner_ray.stages.declaration import AnyStage
from garner_ray.stages.fetch import FETCH
from garner_ray.stages.images import IMAGES
from garner_ray.stages.roads import ROADS
from garner_ray.store import datasets, files
from garner_ray.store.city import CityStore

log = logging.getLogger(__name__)

MAX_CITIES = 10_000
Listed = dict[str, Choices | GarnerError]
"""Each city's own choices by its name, or what is wrong with its row."""

_MAP_ENDING = re.compile(
    r"(\.osm)?\.(pbf|osm|xml|graphml|gpkg|shp|gdb|geojson|geojsonl|json|fgb|kml|kmz|parquet|geoparquet|zip)(\.gz|\.bz2)?$",
    re.IGNORECASE,
)
_NAME_COLUMNS = ("city", "name", "cityname")
_SIDES = ("west", "south", "east", "north")
_SETTING_OF_COLUMN = {
    **dict.fromkeys(("roads", "map"), ROADS.key("source")),
    **dict.fromkeys(("bbox", "box"), ROADS.key("bbox")),
    **dict.fromkeys(("images", "photos"), IMAGES.key("source")),
    "place": ROADS.key("place"),
    "boundary": ROADS.key("boundary"),
    "network": ROADS.key("network"),
    "source": FETCH.key("source"),
}
_NEEDS = "name, and one of place, bbox, boundary and map"


def _city_name(text: str) -> str:
    """Return a name that can name a folder. One that is fit for that stays as it is."""
    return re.sub(r"[^\w.-]+", "-", unicodedata.normalize("NFC", text)).strip("-.")[:64]


def _by_name(entries: Collection[tuple[str, str, Choices | GarnerError]], where: str) -> Listed:
    """Key the entries, each a name, its origin and its choices, by name. No two may have the same folder."""
    if not 0 < len(entries) <= MAX_CITIES:
        raise GarnerError(f"--cities {where} has {len(entries):,} cities, and takes from 1 to {MAX_CITIES:,}.")
    origins: dict[str, str] = {}
    for name, origin, _ in entries:
        if not name:
            raise GarnerError(f"In --cities {where}, {origin} gives no name for its city. Give it one.")
        other = origins.setdefault(name.casefold(), origin)
        if other != origin:
            raise GarnerError(f"In --cities {where}, {other} and {origin} would both be the city {name}. Rename one.")
    return {name: choices for name, _, choices in entries}


def _maps_in(folder: str, store: str) -> Iterator[tuple[str, str]]:
    """Yield each map's city and path. A subfolder with one map names its city, and in any other each map does."""
    paths = []
    for path, _ in files.scan(folder):
        if not (re.search(r"(^|/)(\.|__MACOSX/)", path) or f"{folder}/{path}".startswith(f"{store}/")):
            paths.append(re.sub(r"(?i)(\.gdb)/.*", r"\1", path))
    maps = list(dict.fromkeys(filter(_MAP_ENDING.search, paths)))
    parts = {part.removeprefix(f"{folder}/") for path in maps for part in datasets.companions(f"{folder}/{path}")}
    others = [path for path in paths if path not in parts and not _MAP_ENDING.search(path)]
    if others:
        log.warning(f"Left out {len(others):,} files of {folder} that are no maps, such as {', '.join(others[:3])}")
    by_folder = defaultdict(list)
    for path in maps:
        by_folder[PurePosixPath(path).parent.name].append(path)
    for name, inside in by_folder.items():
        for path in inside:
            yield name if name and len(inside) == 1 else _MAP_ENDING.sub("", PurePosixPath(path).name), path


def _from_folder(folder: str, store: str) -> Listed:
    maps = _maps_in(folder, store)
    return _by_name(
        [(_city_name(name), path, {ROADS.key("source"): f"{folder}/{path}"}) for name, path in maps], folder
    )


def _setting_of(column: str) -> str | None:
    name = column.strip().lower()
    is_dotted = "." in name and name.partition(".")[0] in {known.partition(".")[0] for known in config.options()}
    return name if is_dotted else _SETTING_OF_COLUMN.get(plain_name(column))


def _is_header(names: Collection[str]) -> bool:
    return any(name in _SETTING_OF_COLUMN or name in _NAME_COLUMNS for name in names)


def _row_choices(cells: dict[str, str], sides: list[str], folder: str) -> Choices | GarnerError:
    choices: Choices = {setting: text for column, text in cells.items() if (setting := _setting_of(column))}
    box = [cells[side].replace(",", ".") for side in sides if side in cells]
    if box:
        choices[ROADS.key("bbox")] = ",".join(box)
    try:
        return config.checked(choices, folder=folder)
    except GarnerError as error:
        return error


def _from_table(uri: str) -> Listed:
    from garner_ray.readers.rows import Reading
    from garner_ray.readers.tables import read_table
    from garner_ray.readers.text_tables import cell_text

    frame = read_table(uri, Reading(uri, _is_header, _NEEDS, keeps_names=True)).as_frame().rename(columns=str)
    by_plain_name = {plain_name(column): column for column in frame}
    name_column = next((by_plain_name[name] for name in _NAME_COLUMNS if name in by_plain_name), "")
    sides = [by_plain_name[side] for side in _SIDES if side in by_plain_name]
    settings = [setting for setting in map(_setting_of, frame) if setting]
    if sides:
        settings.append(ROADS.key("bbox"))
    for setting in settings:
        if settings.count(setting) > 1:
            raise GarnerError(f"Several columns of {uri} give {setting}. Keep one.")
        if setting.startswith(RUNTIME.key("")):
            raise GarnerError(f"{setting} is for the whole command, and not for a row of {uri}. Give it with --set.")
    unused = [column for column in frame if not _setting_of(column) and column not in (name_column, *sides)]
    if unused:
        log.warning(f"These columns of {uri} are not used: {', '.join(unused)}")
    entries = []
    for number, row in enumerate(frame.astype(object).where(frame.notna(), None).to_dict("records"), start=1):
        texts = {column: (cell_text(cell) or "").strip() for column, cell in row.items() if column not in unused}
        cells = {column: text for column, text in texts.items() if text}
        if cells:
            choices = _row_choices(cells, sides, files.parent(uri))
            of_place = ROADS.city_name({ROADS.key("place"): cells.get(by_plain_name.get("place", ""))})
            of_map = PurePosixPath(next((cells[one] for one in cells if _setting_of(one) == ROADS.key("source")), ""))
            name = cells.get(name_column) or of_place or _MAP_ENDING.sub("", of_map.name)
            entries.append((_city_name(name), f"row {number}", choices))
    return _by_name(entries, uri)


def read_cities(location: str, store: str) -> Listed:
    """Return the cities of a folder of maps, or of a table. A table's paths start from its own folder."""
    uri = files.absolute(location)
    if not files.exists(uri):
        raise GarnerError(f"--cities {location} does not exist. Give a folder of maps, or a table.")
    return _from_folder(uri, store) if files.is_folder(uri) else _from_table(uri)


def _remembered(city: CityStore) -> Choices:
    try:
        return config.remembered(city)
    except GarnerError:  # Running the city reports that.
        return {}


def _settles_photos(choices: Choices) -> bool:
    """Whether the choices name photos, or say to do without."""
    names = IMAGES.key("source"), IMAGES.key("enabled"), FETCH.key("source")
    return any(choices.get(name) is not None for name in names)


def _idle(choices: Choices, remembered: Choices, last: AnyStage) -> set[str]:
    """Return the names of the choices that would have no effect."""
    try:
        found = unused_settings(config.resolve(remembered | choices), last, choices)
    except GarnerError:  # Running the city reports that.
        return set()
    return {name for names, _, _ in found for name in names}


def with_shared(own: dict[CityStore, Choices], shared: Choices, last: AnyStage) -> dict[CityStore, Choices]:
    """Return each city's choices together with the command's.

    1. A setting is given by the list or by the command, and not by both.
    2. A city with no photos is built from its roads alone.
    3. A choice of the command, such as the encoder, applies to the cities that it has an effect on, if there are any.
    """
    joined = {}
    for city, choices in own.items():
        given = {name: value for name, value in choices.items() if value is not None}
        for name, value in given.items():
            if shared.get(name) not in (None, value):
                raise GarnerError(f"{config.display_name(name)} is also given by --cities, for {city.name}. Give one.")
        joined[city] = choices | shared | given
    remembered = {city: _remembered(city) for city in joined}
    without_photos = [city for city, choices in joined.items() if not _settles_photos(remembered[city] | choices)]
    if without_photos and last is not ROADS:
        log.info(f"{len(without_photos):,} of {len(joined):,} cities have no photos, and are built from roads alone")
        for city in without_photos:
            joined[city][IMAGES.key("enabled")] = False
    idle = {city: _idle(choices, remembered[city], last) & set(shared) for city, choices in joined.items()}
    idle_everywhere = set.intersection(*idle.values()) if idle else set()
    return {
        city: {name: value for name, value in choices.items() if name not in idle[city] - idle_everywhere}
        for city, choices in joined.items()
    }
