"""Reads a layer with GDAL, from a GeoPackage, a Shapefile, GeoJSON or any other vector format that it knows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import ftfy
import geopandas as gpd
import pandas as pd
import pyarrow as pa
import pyogrio

from garner_ray.errors import GarnerError, did_you_mean
from garner_ray.readers.archives import datasets
from garner_ray.readers.formats import Bounds, Shape
from garner_ray.readers.geometry import as_geodataframe, projected_bounds, with_geometry
from garner_ray.readers.geoparquet import BATCH_ROWS, EXACT_INTEGERS
from garner_ray.readers.rows import ENCODING_ADVICE
from garner_ray.readers.sources import gdal_opens, sidecar

_UNDECLARED_ENCODING = (".csv", ".tsv", ".mif", ".tab")
_GEOMETRY_IN_TEXT = {"GEOM_POSSIBLE_NAMES": "wkt,geometry,geom,the_geom,shape,wkb_geometry", "KEEP_GEOM_COLUMNS": "NO"}


@dataclass(frozen=True)
class GdalLayer:
    """One layer of a vector dataset."""

    source: str
    """GDAL's path for the dataset, which may lie in an archive."""
    options: dict[str, Any]
    """The keyword arguments with which pyogrio opens the layer."""
    label: str
    encoding: str | None
    prj: Path | None
    """The `.prj` file that gives the CRS of a layer whose shapes are in its cells."""

    def read(self, bounds: Bounds | None) -> pd.DataFrame:
        """Return the features in the file's CRS and order: all, or at least those that meet `bounds`, in degrees."""
        frame = self._within(bounds) if bounds else self._frame()
        return with_geometry(frame, self.label, self.prj)

    def batches(self, is_wanted: Callable[[str], bool]) -> Iterator[gpd.GeoDataFrame]:
        """Yield every feature in batches, in the file's CRS, with at least the wanted columns."""
        info = self._info(self.encoding or "ISO-8859-1")
        if self.encoding or not info["geometry_type"] or info["driver"] == "CSV":  # Arrow needs UTF-8 and shapes.
            yield as_geodataframe(with_geometry(self._frame(), self.label))
            return
        wanted = list(filter(is_wanted, self._info()["fields"]))
        done = 0
        options = self.options | {"columns": wanted, "batch_size": BATCH_ROWS}
        try:
            with pyogrio.open_arrow(self.source, **options, use_pyarrow=True) as (meta, reader):
                for batch in reader:
                    batch.validate(full=True)
                    frame = batch.to_pandas(**EXACT_INTEGERS)
                    wkb = frame.pop(meta["geometry_name"] or "wkb_geometry")
                    yield gpd.GeoDataFrame(frame, geometry=gpd.GeoSeries.from_wkb(wkb, crs=meta["crs"]))
                    done += len(batch)
        except (RuntimeError, ValueError):  # The layer has curves, or text that is not UTF-8.
            yield self._frame(skip_features=done)

    def _info(self, encoding: str | None = None) -> Any:
        return pyogrio.read_info(self.source, **self.options, encoding=encoding)

    def _within(self, bounds: Bounds) -> pd.DataFrame:
        info = self._info("ISO-8859-1")  # No name of a column is needed here, and Latin-1 decodes any.
        box = projected_bounds(bounds, info["crs"]) if info["geometry_type"] else None
        if box is None:
            return self._frame()
        if info["driver"] == "FlatGeobuf":
            # Through Arrow, GDAL 3.12 returns blank rows when no feature of a FlatGeobuf lies in the box.
            ids, _ = pyogrio.read_bounds(self.source, **self.options, bbox=box, max_features=1)
            if not len(ids):
                return gpd.GeoDataFrame(geometry=[])
        if info["driver"] == "GPKG":
            # A GeoPackage returns features in the order of its spatial index, so restore the file's order.
            return self._frame(bbox=box, fid_as_index=True).sort_index().reset_index(drop=True)
        return self._frame(bbox=box)

    def _guess_encoding(self, **selection: Any) -> str:
        """Return the encoding that ftfy guesses for a layer that does not declare one, and UTF-8 for any other."""
        ending = Path(self.source.lower()).suffix
        is_bare_shapefile = ending == ".shp" and pyogrio.read_info(self.source)["encoding"] != "UTF-8"
        if not (is_bare_shapefile or ending in _UNDECLARED_ENCODING):
            return "utf-8"
        # Latin-1 maps each byte to one character, so encoding the text again gives the stored bytes.
        meta, _, _, stored = pyogrio.raw.read(self.source, **self.options, encoding="ISO-8859-1", **selection)
        cells = chain(meta["fields"], *(column for column in stored if column.dtype == object))
        _, encoding = ftfy.guess_bytes("\n".join(map(str, cells)).encode("latin-1") + b"\n")
        return encoding.removeprefix("sloppy-")

    def _frame(self, **selection: Any) -> pd.DataFrame:
        """Read the selected features. Arrow is faster and keeps long ids exact, but needs UTF-8 and no curves."""
        read = partial(pyogrio.read_dataframe, self.source, **self.options, **selection)
        used = self.encoding or self._guess_encoding(**selection)
        if self.encoding or not used.startswith("utf-8"):
            frame = read(encoding=used)
            note = f"{self.label} is read as {used}. If that is wrong, {ENCODING_ADVICE}."
            frame.attrs["notes"] = [] if self.encoding else [note]
            return frame
        try:
            frame = read(use_arrow=True, arrow_to_pandas_kwargs=EXACT_INTEGERS)
        except NotImplementedError:
            return read()
        for _, column in frame.select_dtypes("string").items():
            pa.array(column).validate(full=True)
        return frame


def choose_layer(
    path: Path, *, label: str, shape: Shape, layer: str | None, setting: str, encoding: str | None
) -> GdalLayer:
    """Return the named layer, or else the only one with this `shape`. `setting` is the option that names a layer."""
    sources = datasets(path, label)
    if path.suffix.lower() == ".gpkg":  # It may hold a raster alone.
        gdal_opens(path, label)
    found = [(source, str(name), kind or "") for source in sources for name, kind in pyogrio.list_layers(source)]
    # Folders of an archive may hold layers of one name.
    is_repeated = len({name for _, name, _ in found}) < len(found)
    layers = {}
    for source, name, kind in found:
        key = f"{Path(source).parent.name}/{name}" if is_repeated else name
        layers[key] = (source, name, kind)
    if layer is not None and layer not in layers:
        raise GarnerError(f"{label} has no layer {layer!r}. {did_you_mean(layer, layers)}")
    fitting = [name for name, (_, _, kind) in layers.items() if kind and (shape or "") in kind] or list(layers)
    if layer is None and (len(fitting) != 1 or len(layers) < len(found)):
        fix = f"Choose one with {setting}." if setting else "Save the right one as a file of its own."
        raise GarnerError(f"{label} has {len(fitting)} layers that could be meant: {', '.join(fitting)}. {fix}")
    source, name, _ = layers[layer or fitting[0]]
    options = {"layer": name}
    if source.lower().endswith((".csv", ".tsv")):
        options |= _GEOMETRY_IN_TEXT
    return GdalLayer(source, options, label=label, encoding=encoding, prj=sidecar(path, ".prj"))
