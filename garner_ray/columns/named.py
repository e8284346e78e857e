"""A model's inputs for each road, as named columns in tables that are sharded as the roads are."""

import re
from typing import Literal

import numpy as np
from pydantic import BaseModel

from garner_ray.arrays import Array, vector_matrix
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Shards

Form = Literal["road", "area", "vector", "place", "label"]
"""What columns hold: numbers about the `road` itself or about its `area`, a learnt `vector`, lon and lat (`place`), or
numbers that describe the road but that no model is given as inputs (`label`)."""


class Columns(BaseModel, frozen=True):
    """A group of input columns in one table. A `vector` table has `row` and `embedding`, for roads that have one."""

    kind: str
    form: Form
    names: list[str]
    """The column names. Each starts with the kind of input, as in `structure.dead_end`."""
    shards: Shards

    @property
    def is_photos(self) -> bool:
        """Whether the columns are the mean vector of each road's photos."""
        return self.form == "vector" and self.kind == "photos"

    def read(self, city: CityStore, shard: int, roads: int) -> Array:
        """Return a shard's values as a `[roads, names]` matrix, with NaN where a value is unknown."""
        if self.form != "vector":
            table = city.read_table(self.shards[shard], self.names)
            return np.column_stack([column.to_numpy() for column in table.columns])
        values = np.full((roads, len(self.names)), np.nan, dtype=np.float32)
        table = city.read_table(self.shards[shard], ["row", "embedding"])
        if len(table):
            values[table["row"].to_numpy()] = vector_matrix(table["embedding"])
        return values


def vector_name(column: str) -> str | None:
    """Return the vector that a column's name marks it as a value of: `photos` for `photos.e3`, `a.b` for `a.b[3]`."""
    found = re.fullmatch(r"(photos)\.e\d+|(.+)\[\d+\]", column)
    return found and (found[1] or found[2])


def matches_name(column: str, name: str) -> bool:
    """Whether the column's name, with or without its kind, starts with `name` and has a word boundary after it."""
    return bool(re.match(rf"([^.]+\.)?{re.escape(name)}($|[._=\[])", column))


def leaks_road_class(column: str) -> bool:
    """Whether the column is derived from road classes, and so would leak them where they are withheld."""
    words = ("main_roads", "highways", "_kph", "_5min", "_time")
    return column.startswith("structure.") and any(word in column for word in words)
