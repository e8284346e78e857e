"""The output of a kind of input. A kind is a file with a function from a `Run` to a `Computed`, listed in `KINDS`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import get_args

import numpy as np
import pyarrow as pa

from garner_ray.arrays import Array, vector_column
from garner_ray.columns.named import Columns, Form
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, combine

_VECTORS = " vectors"
"""Ends the name of a table of vectors, and of the fact that gives their width."""


def write_columns(stage: StageStore, kind: str, **forms: Mapping[str, Array]) -> Receipt:
    """Store one shard's columns for a kind of input. Each keyword is a `Form`, and maps column names to values."""
    values = {
        f"{kind}.{name}": np.asarray(column, dtype=np.float64 if form == "place" else np.float32)
        for form, columns in forms.items()
        for name, column in columns.items()
    }
    names = {form: [f"{kind}.{name}" for name in columns] for form, columns in forms.items() if columns}
    return Receipt(tables={"values": [stage.write_table("values", pa.table(values))]}, facts=names)


def write_vectors(stage: StageStore, kind: str, vectors: Mapping[str, Array]) -> Receipt:
    """Store one shard's `[roads, width]` vectors, by name. A road whose values are all NaN has none."""
    made = Receipt()
    for name, matrix in vectors.items():
        rows = np.flatnonzero(~np.isnan(matrix).all(axis=1))
        table = pa.table({"row": rows, "embedding": vector_column(matrix[rows])})
        made.tables[f"{kind}.{name}{_VECTORS}"] = [stage.write_table("vectors", table)]
        made.facts[f"{kind}.{name}{_VECTORS}"] = matrix.shape[1]
    return made


@dataclass(frozen=True)
class Computed:
    """The columns of one kind of input, and the receipt for their files. It is empty if the city lacks the kind."""

    columns: list[Columns] = field(default_factory=list)
    made: Receipt = field(default_factory=Receipt)

    @classmethod
    def of(cls, kind: str, shards: list[Receipt], counts: Mapping[str, float] | None = None) -> "Computed":
        """Combine the receipts that `write_columns` and `write_vectors` returned for the shards."""
        whole = combine(shards)
        columns = []
        tables = {}
        for form in get_args(Form):
            if form in whole.facts:
                tables[f"{kind} values"] = whole.tables["values"]
                columns.append(Columns(kind=kind, form=form, names=whole.facts[form], shards=whole.tables["values"]))
        for table, files in whole.tables.items():
            if table.endswith(_VECTORS):
                tables[table] = files
                names = [f"{table.removesuffix(_VECTORS)}[{place}]" for place in range(whole.facts[table])]
                columns.append(Columns(kind=kind, form="vector", names=names, shards=files))
        return cls(columns, Receipt(tables=tables, counts=dict(counts or {})))
