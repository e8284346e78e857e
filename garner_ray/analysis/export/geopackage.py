"""Adds a layer to a GeoPackage that may hold a user's own layers."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from garner_ray.errors import GarnerError
from garner_ray.store import datasets, files

OUR_DESCRIPTION = "Written by garner-ray"


def _is_misnamed_copy(database: sqlite3.Connection, name: str, columns: list[str]) -> bool:
    """Whether a layer of ours holds the same kind of result, under one of its columns' names, as one release wrote."""
    stored = [column for (column,) in database.execute("SELECT name FROM pragma_table_info(?)", [name])]
    attributes = [column for column in stored if column not in ("fid", "geom")]
    leading = [column for column in columns if column != "geometry"][:2]
    return name in ("geometry", *map(str.lower, attributes)) and attributes[:2] == leading


def _descriptions(path: Path, columns: list[str]) -> dict[str, str]:
    """Return every layer's description by its lower-case name, rasters included, or {} if it is no GeoPackage.

    A misnamed copy of the result with these `columns` is left out, so that it is replaced too.
    """
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
            layers = database.execute("SELECT lower(table_name), description FROM gpkg_contents").fetchall()
            return {
                name: description
                for name, description in layers
                if description != OUR_DESCRIPTION or not _is_misnamed_copy(database, name, columns)
            }
    except sqlite3.DatabaseError:
        return {}


def copy_other_layers(out: str, layer: str, columns: list[str], path: Path) -> None:
    """Copy the existing `out` to `path` if it has layers besides `layer`, so that writing `layer` keeps them."""
    if not files.info(out):
        return
    if any(map(files.info, (f"{out}-wal", f"{out}-journal"))):
        raise GarnerError(f"{out} is open in another program, such as QGIS. Close it, or give --out another file.")
    with datasets.local_copy(out) as existing:
        layers = _descriptions(existing, columns)
        if not layers.keys() - {layer}:
            return
        if layers.get(layer, OUR_DESCRIPTION) != OUR_DESCRIPTION:
            raise GarnerError(
                f"{out} already has a layer {layer!r} that garner-ray did not write. Rename or remove that layer, or "
                "give --out another file."
            )
        shutil.copy(existing, path)
