"""Samples a raster layer along each road and around it."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from pyproj import Geod, Transformer

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError, first_line
from garner_ray.execution.tasks import task
from garner_ray.geo.lines import measure, road_lines
from garner_ray.geo.nearby import points_along, to_lon_lat
from garner_ray.stages.inputs import Layer
from garner_ray.stages.inputs.kind import write_columns
from garner_ray.stages.inputs.points import RADII_M
from garner_ray.store import files, sidecars
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, StoredFile

MAX_BANDS = 16
_WINDOW_PIXELS = 1024
_POINTS_AROUND, _GOLDEN_ANGLE = 24, 137.508


def is_raster(uri: str) -> bool:
    return not files.is_folder(uri) and sidecars.is_raster(uri, files.read(uri, limit=sidecars.HEAD_BYTES))


def _sample(raster: Any, bands: dict[str, int], lon: Array, lat: Array) -> pd.DataFrame:
    """Return each band's value at each point. It reads by window, as rasterio's `sample` makes a call per point."""
    to_raster, numbers = Transformer.from_crs(4326, raster.crs, always_xy=True), list(bands.values())
    column, row = np.floor(~raster.transform * to_raster.transform(lon, lat))
    inside = np.flatnonzero((row >= 0) & (row < raster.height) & (column >= 0) & (column < raster.width))
    values, row, column = np.full((len(lon), len(bands)), np.nan), row[inside].astype(int), column[inside].astype(int)
    for points in pd.Series(inside).groupby([row // _WINDOW_PIXELS, column // _WINDOW_PIXELS]).indices.values():
        rows, columns = row[points], column[points]
        window = (rows.min(), rows.max() + 1), (columns.min(), columns.max() + 1)
        pixels = raster.read(numbers, window=window, masked=True)[:, rows - rows.min(), columns - columns.min()]
        values[inside[points]] = pixels.astype(float).filled(np.nan).T
    values[np.isinf(values)] = np.nan
    indices = np.subtract(numbers, 1)
    return pd.DataFrame(values * np.take(raster.scales, indices) + np.take(raster.offsets, indices), columns=[*bands])


def _bands(raster: Any, layer: Layer) -> dict[str, int]:
    bands = {f"band{number}": number for number in raster.indexes}
    if not raster.crs:
        raise GarnerError(f"{layer.file} has no CRS. Assign its true one, as in `gdal_edit -a_srs EPSG:27700 FILE`.")
    if layer.layer or not set(layer.columns or ()) <= set(bands):
        raise GarnerError(f"{layer.file} is a raster: it has no layers, and its columns are {', '.join(bands)}.")
    if len(bands := {name: bands[name] for name in layer.columns or bands}) > MAX_BANDS:
        raise GarnerError(f"{layer.file} has {len(bands):,} bands, and the limit is {MAX_BANDS}. Name some as columns.")
    return bands


@task("write_raster")
def write_raster(stage: StageStore, roads: StoredFile, *, layer: Layer, source_id: str) -> Receipt:
    import rasterio

    lines = road_lines(stage.city.read_table(roads, ["geometry"]))
    (points, owners, _), (_, lon, lat) = points_along(lines, 15, most=64), measure(lines)
    try:
        with (
            files.local_copy(layer.file) as path,
            warnings.catch_warnings(action="ignore"),
            rasterio.open(path) as raster,
        ):
            bands, road, area = _bands(raster, layer), dict[str, Array](), dict[str, Array]()
            along = _sample(raster, bands, *to_lon_lat(points).T)
            for name in bands:
                values = along[name].groupby(owners)
                road |= {name: values.mean().to_numpy(), f"{name}_range": (values.max() - values.min()).to_numpy()}
            # Points on a golden-angle spiral cover a disc evenly.
            owners, turns = np.divmod(np.arange(len(lines) * _POINTS_AROUND), _POINTS_AROUND)
            for radius in RADII_M:
                distance_m = radius * np.sqrt((turns + 0.5) / _POINTS_AROUND)
                around = Geod(ellps="WGS84").fwd(lon[owners], lat[owners], turns * _GOLDEN_ANGLE, distance_m)[:2]
                means = _sample(raster, bands, *around).groupby(owners).mean()
                area |= {f"{name}_mean_{radius}m": column.to_numpy() for name, column in means.items()}
    except rasterio.errors.RasterioError as error:
        raise GarnerError(f"Cannot read {layer.file} as a raster: {first_line(error)} Save it as a GeoTIFF.") from None
    made = write_columns(stage, layer.name, road=road, area=area)
    return made.model_copy(update={"counts": {"shards_on_pixels": int(along.notna().to_numpy().any())}})
