"""compute-inputs: runs each kind of input, and leaves out what the user withholds."""

import logging
from collections.abc import Callable
from functools import partial

import pyarrow as pa

from garner_ray.columns.named import Columns, leaks_road_class, matches_name, vector_name
from garner_ray.errors import GarnerError, did_you_mean
from garner_ray.stages.declaration import Run
from garner_ray.stages.inputs import INPUTS
from garner_ray.stages.inputs.computed import Computed
from garner_ray.stages.inputs.kinds import (
    attributes,
    layers,
    photos,
    phrases,
    position,
    road_columns,
    structure,
    surroundings,
)
from garner_ray.store.manifest import Receipt, combine

log = logging.getLogger(__name__)

KINDS: dict[str, Callable[[Run], Computed]] = {
    "attributes": attributes.compute,
    "structure": structure.compute,
    "surroundings": surroundings.compute,
    "columns": road_columns.compute,
    "photos": photos.compute,
    "phrases": phrases.compute,
    "position": position.compute,
}


def _withhold(run: Run, parts: list[Columns], kinds: list[str]) -> tuple[list[Columns], list[str]]:
    """Apply `--without`. Return the columns that remain, and the names of the withheld kinds and columns."""
    without = run.settings.of(INPUTS).without
    names = [name for part in parts for name in part.names]
    # A withheld kind is not computed, so its column names cannot be checked. Accept those that the last run did.
    last = run.executor.stage.manifest()
    accepted = last.inputs.get("without", []) if last and set(kinds) & set(without) else []
    for name in without:
        if name not in (*kinds, *accepted) and not any(matches_name(column, name) for column in names):
            known = dict.fromkeys([*kinds, *(column.partition(".")[2].partition("=")[0] for column in names)])
            raise GarnerError(f"--without {name} names no input of {run.city.name}. {did_you_mean(name, known)}")
    withheld = {column for column in names if any(matches_name(column, name) for name in without)}
    if "attributes" in without or any(matches_name(column, "attributes.highway") for column in withheld):
        withheld |= set(filter(leaks_road_class, names))
    kept = []
    for part in parts:
        left = [name for name in part.names if name not in withheld]
        if part.form in ("vector", "place") and 0 < len(left) < len(part.names):
            whole = vector_name(part.names[0]) or part.kind
            raise GarnerError(f"{whole} can only be withheld whole. Use --without {whole}.")
        if left:
            kept.append(part.model_copy(update={"names": left}))
    if not any(part.form in ("road", "vector") for part in kept):
        raise GarnerError("--without leaves nothing that describes the road itself. Keep its attributes or structure.")
    return kept, [*(kind for kind in kinds if kind in without), *sorted(withheld)]


def compute_inputs(run: Run) -> Receipt:
    """Compute every kind of input and every layer, and return the columns that are not withheld."""
    settings = run.settings.of(INPUTS)
    kinds = KINDS | {layer.name: partial(layers.compute, layer) for layer in settings.layers}
    computed = [compute(run) for kind, compute in kinds.items() if kind not in settings.without]
    parts, withheld = _withhold(run, [part for found in computed for part in found.columns], list(kinds))
    names = [name for part in parts for name in part.names]
    sizes = {part.kind: sum(len(other.names) for other in parts if other.kind == part.kind) for part in parts}
    log.info("Columns: " + ", ".join(f"{kind} {size:,}" for kind, size in sizes.items()))
    # Store the names as a table too, since later stages notice only changes to a result's tables.
    tables = run.executor.stage.write_tables(names=pa.table({"name": names}))
    facts = {"columns": [part.model_dump() for part in parts], "withheld": withheld}
    whole = Receipt(tables=tables, counts={"columns": len(names), "kinds": len(sizes)}, facts=facts)
    return combine([*(found.made for found in computed), whole])
