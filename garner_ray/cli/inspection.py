"""`garner inspect`: shows how a map, photos or labels would be read, without starting Ray or storing a city."""

from argparse import Namespace
from collections.abc import Collection
from itertools import islice
from pathlib import Path

from garner_ray.cli.parser import choices_of, store_of, stored_city
from garner_ray.cli.unread import refuse_unread_by_inspect
from garner_ray.errors import GarnerError
from garner_ray.pipeline import config
from garner_ray.printing import Summary
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.stages.images import IMAGES, embedding_column, list_photos
from garner_ray.stages.roads import ROADS
from garner_ray.store import files
from garner_ray.tables import columns
from garner_ray.tables.formats import is_osm, sniff
from garner_ray.tables.read import is_layer, local_chunks
from garner_ray.tables.rows import Reading

_GEOMETRY_COLUMNS = {"wkt", "geometry", "geom", "thegeom", "wkbgeometry", "shape"}


def _geometry_types(path: Path, uri: str) -> str:
    from garner_ray.tables.layers import scan_layer

    try:
        first = next(scan_layer(path, label=uri, shape="LineString", layer=None, is_wanted=lambda _: False))
    except (GarnerError, StopIteration):
        return "LineString"  # Let the map reader report the error.
    return " ".join(first.geom_type.dropna().unique())


def _kind_of_table(names: Collection[str], uri: str) -> str:
    has_position = columns.find(names, columns.LON) and columns.find(names, columns.LAT)
    if has_position and (columns.find(names, columns.PHOTO_ID + columns.PHOTO_PATH) or embedding_column(uri)):
        return "photos"
    return "map" if _GEOMETRY_COLUMNS & set(names) and not has_position else "labels"


def _detect_kind(uri: str, encoding: str | None) -> str:
    if files.is_folder(uri):
        return "photos" if any(islice(list_photos(uri), 1)) else "map"
    if uri.lower().endswith(".tar"):
        return "photos"
    with files.local_copy(uri) as path:
        if is_osm(file_format := sniff(path, uri)) or file_format == "graphml":
            return "map"
        if is_layer(path, uri):
            if "Point" not in (shapes := _geometry_types(path, uri)) or "LineString" in shapes:
                return "map" if "LineString" in shapes else "labels"
        elif file_format == "zip" and not uri.lower().endswith((".xlsx", ".xlsm")):
            return "map"
        # Decimal commas make the separator ambiguous, so choose the one that gives known column names.
        reading = Reading(uri, lambda names: _kind_of_table(names, uri) != "labels", "names", encoding=encoding)
        try:
            return _kind_of_table(next(local_chunks(path, reading)).column_names, uri)
        except GarnerError:
            return "labels"  # Let the label reader report the error.


def _preview_labels(uri: str, arguments: Namespace, encoding: str | None) -> Summary:
    from garner_ray.probes.label_files import describe_labels, read_labels
    from garner_ray.probes.labels import FUNCTION_COLUMNS, SPEED_COLUMNS

    spellings = [columns.plain_name(arguments.column)] if arguments.column else [*SPEED_COLUMNS, *FUNCTION_COLUMNS]
    by, column = describe_labels(uri, spellings, encoding)
    data: dict[str, object] = {"by": by, "column": column}
    lines = [f"Took roads from {by}; values from {column}"]
    if arguments.city:
        roads = (city := stored_city(arguments)).read_tables(ROADS.required(city).roads)
        labels = read_labels(uri, roads, spellings, encoding)
        data |= {"roads": labels.values.index.nunique(), "unmatched": labels.unmatched}
        lines.append(f"{data['roads']:,} of {len(roads):,} roads get a label; {labels.unmatched:,} rows fit no road")
        lines.append("The commonest values: " + ", ".join(labels.values.value_counts().index[:8]))
    return Summary(data, "\n".join(lines if arguments.city else [*lines, "Add --city to see which roads they fit"]))


def inspect(arguments: Namespace) -> Summary:
    if not files.exists(uri := files.absolute(arguments.file)):
        raise GarnerError(f"{uri} does not exist. Check the path.")
    choices = choices_of(arguments)
    settings = config.resolve(choices | {ROADS.key("source"): uri})
    encoding = settings.of(IMAGES).encoding or settings.of(EVALUATE).encoding or settings.of(ROADS).encoding
    kind = arguments.kind or ("labels" if arguments.column else _detect_kind(uri, encoding))
    refuse_unread_by_inspect(arguments, kind)
    if kind == "map":
        found = ROADS.preview(store_of(arguments), settings.of(ROADS))
    elif kind == "photos":
        found = IMAGES.preview(uri, settings.of(IMAGES))
    else:
        found = _preview_labels(uri, arguments, encoding)
    hint = "" if arguments.kind else " (if that is wrong, add --as map, photos or labels)"
    return Summary({"kind": kind} | found.data, f"Read as {kind}{hint}\n{found.text}")
