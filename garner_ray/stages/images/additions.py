"""Detects that a source has only gained photos since the last result, so that only those need any work.

The last result keeps the source's rows and listing, and a hash of every id and position in them. If no row has
changed or gone, and no new photo has a known id or position, then the new photos cannot affect the old ones.
"""

from dataclasses import replace
from functools import partial
from itertools import takewhile

import numpy as np
import pandas as pd
import pyarrow as pa

from garner_ray.arrays import Array
from garner_ray.execution.executor import Executor
from garner_ray.stages.images import parts
from garner_ray.stages.images.reading import Catalog
from garner_ray.stages.images.sources import is_tar, watched_files_changed
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Manifest, Shards

# One task compares the parts that differ, at 8 bytes a row. An insertion shifts, and so changes, all later parts.
_MOST_PARTS_COMPARED = 128


def _row_hashes(table: pa.Table) -> Array:
    return np.asarray(pd.util.hash_pandas_object(parts.as_frame(table), index=False))


def _added_rows(stage: StageStore, old: Shards, new: Shards) -> Shards | None:
    """Store the rows that a table has gained, each with its `line`, and return their files.

    Return None if it gained more than a part, or if its old rows are not all there in their old order. The order
    matters because the first of two rows with one id is the one that is used.
    """
    same = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False))))
    if len(new) - same > _MOST_PARTS_COMPARED or parts.row_count(new) - parts.row_count(old) > parts.PART_ROWS:
        return None
    expected = np.concatenate([np.empty(0, np.uint64), *map(_row_hashes, stage.city.each_table(old[same:]))])
    known = pd.Index(expected).unique()
    added = []
    line = parts.row_count(new[:same])
    for rows in stage.city.each_table(new[same:]):
        hashes = _row_hashes(rows)
        is_new = known.get_indexer(pd.Index(hashes)) < 0
        added.append(rows.append_column("line", [line + np.arange(len(rows))]).filter(is_new))
        found = hashes[~is_new]
        if sum(map(len, added)) > parts.PART_ROWS or not np.array_equal(found, expected[: len(found)]):
            return None
        expected = expected[len(found) :]
        line += len(rows)
    if len(expected):
        return None
    return [stage.scratch.write_table("added", pa.concat_tables(added))] if any(map(len, added)) else []


def _added_catalog(stage: StageStore, last: Manifest, catalog: Catalog) -> Catalog | None:
    rows = _added_rows(stage, last.tables["source_rows"], catalog.rows)
    listing = _added_rows(stage, last.tables["source_listing"], catalog.listing)
    if rows is None or listing is None:
        return None
    listed = [(file["path"], file["version"]) for table in stage.city.each_table(listing) for file in table.to_pylist()]
    return replace(catalog, rows=rows, listing=listing, tars=[file for file in listed if is_tar(file[0])])


def added_photos(executor: Executor, last: Manifest, catalog: Catalog) -> Catalog | None:
    """Return a catalog of the photos added since the result `last`, or None if anything else may have changed."""
    stage = executor.stage
    is_one_tar = catalog.tars and not catalog.listing
    if is_one_tar or last.facts.get("needs_full_run") or stage.damaged_files(last):
        return None
    watched = last.tables["watched"] if catalog.source.kind == "paths" else []
    if any(executor.call("checking files", partial(watched_files_changed, stage.city), watched, seconds=1)):
        return None
    return executor.call("comparing with the last run", partial(_added_catalog, stage, last), [catalog])[0]


def _shares_a_key(city: CityStore, new: Shards, old: Shards) -> bool:
    return bool(np.isin(city.read_tables(old)["key"], city.read_tables(new)["key"]).any())


def are_unrelated(executor: Executor, last: Manifest, keys: Shards) -> bool:
    """Whether the hashes of ids and positions in `keys` are all absent from the result `last`."""
    old = parts.batched(last.tables["keys"], parts.PART_ROWS * 32)
    return not any(executor.call("looking up ids", partial(_shares_a_key, executor.stage.city, keys), old, seconds=1))
