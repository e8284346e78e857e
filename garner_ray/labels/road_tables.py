"""Reads a table of several values or vectors for each road, whose rows name roads by their ids, as labels do."""

import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError, first_line
from garner_ray.labels.directions import DIRECTION_COLUMN
from garner_ray.labels.road_keys import ID_COLUMNS, ids_name_roads, join_to_roads, keys_of, position_key
from garner_ray.readers.columns import GEOMETRY, plain_name
from garner_ray.readers.formats import sniff
from garner_ray.readers.geoparquet import EXACT_INTEGERS
from garner_ray.readers.rows import Reading
from garner_ray.readers.tables import read_table
from garner_ray.readers.text_tables import NoHeaderError, frame_as_text
from garner_ray.readers.vectors import split_vectors

NEEDS_IDS = "road_id; or u and v; or osm_way_id"
# What pandas writes for a frame's own index.
_INDEX_COLUMNS = ("unnamed0", "indexlevel0")


def _id_keys(names: Iterable[object]) -> list[tuple[str, ...]]:
    plain = set(map(plain_name, names))
    return [key for key in keys_of(plain) if key != position_key(plain)]


def _arrays_as_frame(path: Path, label: str) -> pd.DataFrame:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return pd.DataFrame({name: list(arrays[name]) for name in arrays.files})
    except (ValueError, OSError, TypeError, zipfile.BadZipFile) as error:
        raise GarnerError(
            f"{label} must hold arrays of numbers or text, each with a row for each road: {first_line(error)}. "
            "Save `road_id` with dtype=str."
        ) from None


def rows_with_ids(path: Path, label: str, encoding: str | None) -> pd.DataFrame | None:
    """Read a whole table, Parquet file or `.npz` file. Return None if no column could name a road."""
    if path.suffix.lower() == ".npz":
        frame = _arrays_as_frame(path, label)
    elif path.is_file() and sniff(path, label) == "parquet":
        try:
            if not _id_keys(pq.read_schema(path).names):
                return None
            frame = pq.read_table(path).to_pandas(ignore_metadata=True, **EXACT_INTEGERS)
        except (pa.ArrowException, OSError) as error:
            raise GarnerError(f"{label} is not a whole Parquet file ({first_line(error)}). Write it again.") from None
    else:
        reading = Reading(label, lambda names: bool(_id_keys(names)), NEEDS_IDS, encoding=encoding, keeps_names=True)
        try:
            frame = read_table(path, reading).as_frame()
        except NoHeaderError:
            return None
    return frame if _id_keys(frame.columns) else None


@dataclass(frozen=True)
class RoadTable:
    """The rows of a user's table, with the roads that each names."""

    columns: pd.DataFrame
    """The columns that are neither ids, shapes nor vectors."""
    vectors: dict[str, Array]
    """A `[rows, width]` matrix for each vector."""
    links: sparse.csr_array
    """`[road, row]`: 1 where the row names the road."""

    @classmethod
    def of(cls, frame: pd.DataFrame, roads: pa.Table, label: str) -> "RoadTable | None":
        """Join a frame to the roads by its ids. Return None if none of them is this city's."""
        attrs = frame.attrs
        frame = pd.DataFrame(frame).rename(columns=str).reset_index(drop=True)
        in_keys = ID_COLUMNS | {name for key in _id_keys(frame.columns) for name in key}
        ids = [name for name in frame if plain_name(name) in in_keys]
        directions = [name for name in frame if DIRECTION_COLUMN.fullmatch(plain_name(name))]
        keys = frame_as_text(frame[ids + directions], Reading(label, lambda names: True, NEEDS_IDS))
        if not ids_name_roads(keys, roads, label):
            return None
        pairs, _ = join_to_roads(keys, roads, label)
        links = sparse.csr_array((np.ones(len(pairs)), (pairs["row"], pairs["entry"])), (len(roads), len(frame)))
        others = [name for name in frame if plain_name(name) in (*GEOMETRY, *_INDEX_COLUMNS)]
        columns, vectors = split_vectors(frame.drop(columns=ids + others), label)
        columns.attrs = attrs
        return cls(columns, vectors, links)

    def by_road(self, values: Array) -> Array:
        """Return each road's mean of the `[rows, width]` values that are known, and NaN where none is."""
        is_known = ~np.isnan(values)
        counts = self.links @ is_known
        return np.asarray(self.links @ np.where(is_known, values, 0) / np.where(counts > 0, counts, np.nan))

    def coverage(self) -> str:
        """Say how many roads the rows name, and how many rows are left out or averaged."""
        rows_of_road = np.diff(self.links.indptr)
        text = f"its rows name {np.count_nonzero(rows_of_road):,} of {len(rows_of_road):,} roads"
        unmatched = self.links.shape[1] - len(np.unique(self.links.indices))
        if unmatched:
            text += f"; {unmatched:,} rows name no road, and are left out"
        if (rows_of_road > 1).any():
            text += f"; {(rows_of_road > 1).sum():,} roads have several rows, and take their mean"
        return text


def no_road_named(label: str) -> GarnerError:
    """Return the error for a table whose ids are not this city's."""
    return GarnerError(
        f"No id in {label} names a road of this city. Use those of `garner export --table roads`: {NEEDS_IDS}."
    )
