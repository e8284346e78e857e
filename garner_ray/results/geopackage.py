"""Adds a layer to a GeoPackage that may hold a user's own layers."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from garner_ray.errors import GarnerError
from garner_ray.store import files

OUR_DESCRIPTION = "Written by garner-ray"


def _descriptions(path: Path) -> dict[str, str]:
    """Return every layer's description by its lower-case name, rasters included, or {} if it is no GeoPackage."""
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
            return dict(database.execute("SELECT lower(table_name), description FROM gpkg_contents"))
    except sqlite3.DatabaseError:
        return {}


def copy_other_layers(out: str, layer: str, path: Path) -> None:
    """Copy the existing `out` to `path` if it has layers besides `layer`, so that writing `layer` keeps them."""
    if not files.info(out):
        return
    if any(map(files.info, (f"{out}-wal", f"{out}-journal"))):
        raise GarnerError(f"{out} is open in another program, such as QGIS. Close it, or give --out another file.")
    with files.local_copy(out) as existing:
        layers = _descriptions(existing)
        if not layers.keys() - {layer}:
            return
        if layers.get(layer, OUR_DESCRIPTION) != OUR_DESCRIPTION:
            raise GarnerError(
                f"{out} already has a layer {layer!r} that garner-ray did not write. Rename or remove that layer, or "
                "give --out another file."
            )
        shutil.copy(existing, path)
