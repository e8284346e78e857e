"""The output of a kind of input. A kind is a file with a function from a `Run` to a `Computed`, listed in `KINDS`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from garner_ray.arrays import Array
from garner_ray.columns.named import Columns, Form
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, combine


def write_columns(stage: StageStore, kind: str, **forms: Mapping[str, Array]) -> Receipt:
    """Store one shard's columns for a kind of input. Each keyword is a `Form`, and maps column names to values."""
    values = {
        f"{kind}.{name}": np.asarray(column, dtype=np.float64 if form == "place" else np.float32)
        for form, columns in forms.items()
        for name, column in columns.items()
    }
    names = {form: [f"{kind}.{name}" for name in columns] for form, columns in forms.items() if columns}
    return Receipt(tables={"values": [stage.write_table("values", pa.table(values))]}, facts=names)


@dataclass(frozen=True)
class Computed:
    """The columns of one kind of input, and the receipt for their files. It is empty if the city lacks the kind."""

    columns: list[Columns] = field(default_factory=list)
    made: Receipt = field(default_factory=Receipt)

    @classmethod
    def of(cls, kind: str, shards: list[Receipt], counts: Mapping[str, float] | None = None) -> "Computed":
        """Combine the receipts that `write_columns` returned for the shards."""
        whole = combine(shards)
        forms: dict[Form, list[str]] = whole.facts  # type: ignore[assignment]
        files = whole.tables["values"]
        columns = [Columns(kind=kind, form=form, names=names, shards=files) for form, names in forms.items()]
        return cls(columns, Receipt(tables={f"{kind} values": files}, counts=dict(counts or {})))
