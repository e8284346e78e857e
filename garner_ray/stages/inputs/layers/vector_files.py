"""Reads the shapes and values of a user's vector layer."""

import re
from dataclasses import dataclass
from functools import partial

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.readers import columns
from garner_ray.readers.formats import Bounds, sniff
from garner_ray.readers.layers import read_layer
from garner_ray.readers.numbers import ParsedColumn, decimal_mark
from garner_ray.stages.inputs import Layer
from garner_ray.stages.inputs.layers.own_values import ColumnReader, OwnColumn, column_notes, find_column
from garner_ray.store import datasets

_ID_COLUMN = re.compile(r"(.*[_ ])?(f|g|geo|object|osm)?id\d*|index|shape_+(area|len\w*)", re.IGNORECASE)
_DATE = r"(19|20)[0-9]{2}((0[1-9]|1[0-2])([0-3][0-9])?)?"
# So few different words among numbers are probably codes for unknown, which the user can declare.
_MOST_WORDS_AS_CODES = 3


@dataclass(frozen=True)
class Features:
    """The shapes of a user's vector layer, in WGS 84, and its columns."""

    shapes: Array
    columns: list[OwnColumn]
    """Every column of the file, including those that are left out."""
    notes: list[str]
    """Sentences on what was guessed or left out."""


def _looks_like_ids(column: pd.Series, parsed: ParsedColumn) -> bool:
    """Whether numbers that are written as text have leading zeros, are all dates, or all have the same long length."""
    text = column[~np.isnan(parsed.values)].astype("string").str.strip()
    is_long = text.str.fullmatch("[0-9]{9,}").all() and text.str.len().nunique() == 1
    return bool(text.str.fullmatch("0[0-9]+").any() or text.str.fullmatch(_DATE).all() or is_long)


def _by_default(name: str, column: pd.Series, reader: ColumnReader, *, is_table: bool) -> OwnColumn:
    """Read a column if it holds measurements or flags. Otherwise say why it is left out."""
    left_out = partial(OwnColumn, name, "left out")
    if _ID_COLUMN.fullmatch(name):
        return left_out(remark="an id")
    is_number = pd.api.types.is_any_real_numeric_dtype(column)
    if columns.plain_name(name) in (*columns.LON, *columns.LAT) and (is_table or not is_number):
        return left_out(remark="a coordinate")
    if pd.api.types.is_bool_dtype(column):
        return reader.classes(name)
    if is_number:
        return reader.numbers(name, reader.parse(name))
    if pd.api.types.infer_dtype(column).startswith(("bytes", "date", "time", "unknown")):
        return left_out(remark="neither numbers nor text")
    parsed = reader.parse(name)
    if not parsed.count and parsed.words and {word.lower() for word in parsed.words} <= {"true", "false"}:
        return reader.classes(name)
    if parsed.count <= parsed.words.total():
        return left_out(remark="text" if parsed.words else "no known value")
    if columns.is_identifier(name) or _looks_like_ids(column, parsed):
        return left_out(remark="looks like ids, codes or dates")
    has_lists = any(re.search("[][;|]", word) for word in parsed.words)  # As OSM and OSMnx write several values.
    if has_lists or len(parsed.words) > _MOST_WORDS_AS_CODES:
        return left_out(remark=f"numbers, and also text such as {next(iter(parsed.words))!r}")
    return reader.numbers(name, parsed)


def read_columns(frame: pd.DataFrame, layer: Layer) -> list[OwnColumn]:
    """Read the columns that the layer names, or else those that hold measurements. The others are marked left out."""
    reader = ColumnReader(frame, layer.file, layer.name, layer.codes, decimal_mark(frame))
    if layer.columns is not None:
        chosen = dict.fromkeys(find_column(name, frame, layer.file) for name in layer.columns)
        others = [OwnColumn(name, "left out", remark="not chosen") for name in frame if name not in chosen]
        return [*map(reader.read, chosen), *others]
    return [_by_default(name, column, reader, is_table="is_table" in frame.attrs) for name, column in frame.items()]


def _read_near(layer: Layer, bounds: Bounds | None) -> gpd.GeoDataFrame:
    setting = f'`{layer.name} = {{ file = "…", layer = "NAME" }}` under [inputs.layers] in a --config file'
    with datasets.local_copy(layer.file) as path:
        if (layer.layer or layer.encoding) and path.is_file() and sniff(path, layer.file) == "parquet":
            raise GarnerError(f"{layer.file} is Parquet: one layer, in UTF-8. Leave out `layer` and `encoding`.")
        read = partial(
            read_layer, path, label=layer.file, shape=None, layer=layer.layer, setting=setting, encoding=layer.encoding
        )
        whole = read(bounds=bounds)
        if bounds is None:
            return whole[~(whole.geometry.isna() | whole.is_empty)]
        frame = whole[whole.intersects(shapely.box(*bounds))]
        west, south, east, north = bounds
        if west < 0 and (frame.empty or east >= 0):  # The file's longitudes may run from 0 to 360.
            box = (west + 360, south, east + 360, north)
            turned = read(bounds=box)
            turned = turned[turned.intersects(shapely.box(*box))]
            if len(turned):
                turned = turned.set_geometry(turned.translate(xoff=-360))
                frame = pd.concat([frame, turned]) if len(frame) else turned
    frame.attrs = whole.attrs
    return frame


def features_of(layer: Layer, bounds: Bounds | None) -> Features:
    """Read the features that intersect `bounds`, or all of them, and decide what each column holds."""
    if layer.classes is not None:
        raise GarnerError(f"`classes` is for rasters, and {layer.file} is none. Name its columns of text in `columns`.")
    frame = _read_near(layer, bounds)
    if frame.empty:
        raise GarnerError(
            f"Nothing of {layer.file} lies near the roads. Check its CRS, that it is of this place, and that its "
            "longitudes and latitudes are not swapped."
        )
    attributes = pd.DataFrame(frame).drop(columns=frame.geometry.name).rename(columns=str).reset_index(drop=True)
    attributes.attrs = frame.attrs
    read = read_columns(attributes, layer)
    notes = [*frame.attrs.get("notes", ()), *column_notes(read, layer.name)]
    unplaced = frame.attrs.get("rows_without_a_shape")
    if unplaced:
        notes.append(f"{layer.name}: {unplaced:,} rows are left out, whose position is empty, 0,0 or out of range")
    unsure = [f"{one.name} ({one.remark})" for one in read if one.remark.startswith(("looks", "numbers"))]
    if unsure:
        notes.append(f"{layer.name}: leaving out {', '.join(unsure)}. Name a column in `columns` to use it")
    return Features(shapely.force_2d(frame.geometry.to_numpy()), read, notes)
