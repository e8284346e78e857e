"""Places a raster on the Earth, and reads its pixels at given longitudes and latitudes."""

import math
from typing import Any

import numpy as np
import pandas as pd
from pyproj import CRS, Transformer
from pyproj.exceptions import ProjError

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.stages.inputs.rasters.opening import has_grid

_WINDOW_PIXELS = 1024


def _is_transposed(raster: Any) -> bool:
    """Whether a NetCDF variable has longitude along its rows, as NASA's IMERG does. GDAL takes those for latitudes."""
    import rasterio

    marks = {"units": ("degrees_east", "degree_east"), "standard_name": ("longitude",)}
    tags = raster.tags().items() if raster.driver == "netCDF" else ()
    for name in {key.partition("#")[0] for key, value in tags if value in marks.get(key.partition("#")[2], ())}:
        try:
            with rasterio.open(f'NETCDF:"{raster.files[0]}":{name}') as axis:
                middle = axis.read(1).mean() if axis.shape == (1, raster.height) else math.nan
        except OSError:
            continue
        x, y = raster.transform * (raster.width / 2, raster.height / 2)
        if abs(math.remainder(middle - y, 360)) < min(abs(math.remainder(middle - x, 360)), raster.res[1]):
            return True
    return False


class PixelReader:
    """Reads some bands of a raster as they are stored, before their scale and offset. A masked pixel is NaN."""

    def __init__(self, raster: Any, bands: list[int], label: str) -> None:
        import rasterio

        self.raster = raster
        self.bands = bands
        transform = raster.transform
        if not has_grid(raster):
            raise GarnerError(
                f"{label} has no CRS and regular grid that place its pixels on the Earth. Put its world file or header "
                "beside it, or make a GeoTIFF of it with `gdalwarp -t_srs EPSG:4326`."
            )
        if _is_transposed(raster):
            transform = rasterio.Affine.permutation() * transform
        x, y = transform * (np.array([0, 1, 0, 1]) * raster.width, np.array([0, 0, 1, 1]) * raster.height)
        # The centres of a world's outermost pixels may lie on the poles, and so their edges beyond.
        slack = max(raster.res)
        fits_degrees = np.abs(x).max() <= 360 + slack and np.abs(y).max() <= 90 + slack
        looks_geographic = fits_degrees and (slack < 1 or np.ptp(x) >= 360 or raster.driver == "netCDF")
        if not (raster.crs or looks_geographic):
            raise GarnerError(f"{label} has no CRS. Assign its true one, as in `gdal_edit -a_srs EPSG:27700 FILE`.")
        try:
            crs = CRS(raster.crs.to_wkt(version="WKT2_2019") if raster.crs else 4326)
            self._to_crs = Transformer.from_crs(4326, crs, always_xy=True)
        except ProjError:
            raise GarnerError(f"The CRS of {label} is not tied to the Earth. Assign its true CRS.") from None
        self._to_pixels = ~transform
        self._west = x.min()
        self._full_turn = round(math.tau / crs.axis_info[0].unit_conversion_factor, 6) if crs.is_geographic else None

    def locate(self, lon: Array, lat: Array) -> tuple[Array, Array, Array]:
        """Return the indices of the points that lie on the raster, and their rows and columns."""
        x, y = self._to_crs.transform(lon, lat)
        if self._full_turn:  # The raster's longitudes may run from 0 to 360, or across the 180th meridian.
            x = x - np.floor((x - self._west) / self._full_turn) * self._full_turn
        column, row = np.floor(self._to_pixels * (x, y))
        inside = np.flatnonzero((row >= 0) & (row < self.raster.height) & (column >= 0) & (column < self.raster.width))
        return inside, row[inside].astype(int), column[inside].astype(int)

    def _window(self, rows: tuple[int, int], columns: tuple[int, int]) -> Any:
        return self.raster.read(self.bands, window=(rows, columns), masked=True)

    def at(self, rows: Array, columns: Array) -> Array:
        """Return `[bands, pixels]` values. It reads by window, as rasterio's `sample` makes a call for each point."""
        values = np.empty((len(self.bands), len(rows)))
        by_window = pd.Series(rows).groupby([rows // _WINDOW_PIXELS, columns // _WINDOW_PIXELS])
        for some in by_window.indices.values():
            row = rows[some]
            column = columns[some]
            window = self._window((row.min(), row.max() + 1), (column.min(), column.max() + 1))
            values[:, some] = window[:, row - row.min(), column - column.min()].astype(float).filled(np.nan)
        return values

    def around(self, row: int, column: int, reach: int) -> Array:
        """Return the `[bands, pixels]` values within `reach` rows and columns of a pixel."""
        rows = max(row - reach, 0), min(row + reach, self.raster.height)
        columns = max(column - reach, 0), min(column + reach, self.raster.width)
        return np.asarray(self._window(rows, columns).astype(float).filled(np.nan).reshape(len(self.bands), -1))
