"""Reads a layer that gives its values by `road_id`, way or junctions, in place of by position."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.labels.road_keys import position_key
from garner_ray.labels.road_tables import RoadTable, no_road_named, rows_with_ids
from garner_ray.readers.columns import GEOMETRY, find, plain_name
from garner_ray.readers.layers import scan_layer
from garner_ray.readers.sources import is_layer, local_file
from garner_ray.stages.inputs import ALL_COLUMNS, Layer
from garner_ray.stages.inputs.layers.own_values import column_notes, find_column, model_columns
from garner_ray.stages.inputs.layers.vector_files import read_columns


@dataclass(frozen=True)
class RoadValues:
    """A layer's values for each road of a city, with NaN for those that are unknown."""

    columns: dict[str, Array]
    vectors: dict[str, Array]
    notes: list[str]


def _is_road_id(name: str) -> bool:
    return plain_name(name) == "roadid"


def _read_rows(layer: Layer) -> pd.DataFrame | None:
    """Return the layer's rows if it has ids. A GIS file may cover a country, so only its first rows are tested."""
    with local_file(layer.file) as (path, label):
        if path.suffix.lower() != ".npz" and is_layer(path, label):
            first = None
            with suppress(GarnerError):  # Reading it as shapes gives the better message.
                batches = scan_layer(
                    path, label=label, shape=None, layer=layer.layer, encoding=layer.encoding, is_wanted=_is_road_id
                )
                first = next(batches, None)
            if layer.layer or first is None or not any(map(_is_road_id, first)):
                return None
        return rows_with_ids(path, label, layer.encoding)


def _table_by_road(layer: Layer, read_roads: Callable[[], pa.Table]) -> RoadTable | None:
    rows = _read_rows(layer)
    if rows is None:
        return None
    names = {plain_name(name): name for name in rows}
    has_places = bool(position_key(names) or find(names, GEOMETRY))
    # Crashes or cycle lanes may carry a road's ids too, and their places still say more.
    if has_places and not ("roadid" in names and rows[names["roadid"]].is_unique):
        return None
    table = RoadTable.of(rows, read_roads(), layer.file)
    if table is None and not has_places:
        raise no_road_named(layer.file)
    return table


def _without_codes(vectors: Array, codes: tuple[str, ...]) -> Array:
    numbers = pd.to_numeric(pd.Series(codes, dtype=object), errors="coerce").dropna().to_numpy(float)
    return np.where(np.isin(vectors, numbers), np.nan, vectors)


def read_by_road(layer: Layer, read_roads: Callable[[], pa.Table]) -> RoadValues | None:
    """Return the layer's values for each road, or None if it is to be read as shapes."""
    table = _table_by_road(layer, read_roads)
    if table is None:
        return None
    if layer.classes is not None:
        raise GarnerError(f"`classes` is for rasters, and {layer.file} is none. Name its columns of text in `columns`.")
    chosen = None
    if layer.columns is not None:
        chosen = [find_column(name, [*table.columns, *table.vectors], layer.file) for name in layer.columns]
        table = replace(table, vectors={name: rows for name, rows in table.vectors.items() if name in chosen})
        chosen = [name for name in chosen if name not in table.vectors]
    codes = {name: some for name, some in layer.codes.items() if name not in table.vectors}
    frame = table.columns.copy()
    frame.attrs["is_table"] = True
    read = read_columns(frame, layer.model_copy(update={"columns": chosen, "unknown": codes}))
    columns = {name: table.by_road(values[:, None])[:, 0] for name, values in model_columns(read, layer.file).items()}
    vectors = {
        name: table.by_road(_without_codes(rows, layer.codes.get(ALL_COLUMNS, ()) + layer.codes.get(name, ())))
        for name, rows in table.vectors.items()
    }
    left_out = ", ".join(f"{one.name} ({one.remark})" for one in read if not one.values)
    if not (columns or vectors):
        raise GarnerError(
            f"{layer.file} has no column of numbers or vectors beside its ids{left_out and ': ' + left_out}. "
            "Name a column of text in the layer's `columns` to read it as classes."
        )
    taken = [*columns, *(f"{name} (a vector of {rows.shape[1]:,})" for name, rows in vectors.items())]
    notes = [f"{layer.name}: taking {', '.join(taken)}; {table.coverage()}", *column_notes(read, layer.name)]
    if left_out:
        notes.append(f"{layer.name}: leaving out {left_out}. Name a column in `columns` to use it")
    return RoadValues(columns, vectors, notes)
