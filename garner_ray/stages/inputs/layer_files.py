"""Reads the shapes and values of a user's vector layer."""

import re

import pandas as pd
import shapely

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError, did_you_mean
from garner_ray.stages.inputs import Layer
from garner_ray.stages.inputs.road_columns import as_numbers
from garner_ray.store import files
from garner_ray.tables.layers import read_layer

_ID_COLUMN = re.compile(r"(.*[_ ])?(f|g|geo|object|osm)?id\d*|index|shape_(area|len\w*)", re.IGNORECASE)


def _chosen_columns(frame: pd.DataFrame, layer: Layer) -> pd.DataFrame:
    if layer.columns is None:
        return frame[[name for name in frame.select_dtypes(["number", "bool"]) if not _ID_COLUMN.fullmatch(str(name))]]
    for name in set(layer.columns) - set(frame):
        raise GarnerError(f"{layer.file} has no column {name!r}. {did_you_mean(name, map(str, frame))}")
    return frame[list(layer.columns)]


def read_features(layer: Layer, bounds: tuple[float, float, float, float] | None) -> tuple[Array, dict[str, Array]]:
    """Return the shapes within `bounds`, in degrees, and each chosen column as numbers. An unknown value is NaN."""
    setting = f'`{layer.name} = {{ file = "…", layer = "NAME" }}` under [inputs.layers] in a --config file'
    with files.local_copy(layer.file) as path:
        frame = read_layer(path, label=layer.file, shape=None, layer=layer.layer, setting=setting, bounds=bounds)
    frame = frame[frame.intersects(shapely.box(*bounds))] if bounds else frame[frame.geometry.notna()]
    if frame.empty:
        raise GarnerError(f"Nothing of {layer.file} lies near the roads. Check its CRS, and that it is of this place.")
    values = as_numbers(_chosen_columns(pd.DataFrame(frame).drop(columns=frame.geometry.name), layer), layer.file)
    return shapely.force_2d(frame.geometry.to_numpy()), values
