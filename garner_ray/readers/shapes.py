"""The names under which other packages import the readers of shapes and traces."""

from pathlib import Path

import geopandas as gpd

from garner_ray.readers import tables
from garner_ray.readers.traces import as_traces as as_traces

as_shapes = tables.read_shapes


def read_shapes(path: Path, uri: str) -> gpd.GeoDataFrame:
    """Read shapes of any kind from the file `uri`."""
    return tables.read_shapes(uri)
