"""Finds the roads that carry one label between them, so that no split has that label on both of its sides."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from garner_ray.arrays import Array
from garner_ray.graphs.matrices import connected_components

# Labels that each share a road with the next form a chain. One that holds more than this share of the roads is cut.
_MAX_CHAIN_SHARE = 0.2
# Among fewer distinct numbers than this, equal ones say nothing of where they came from.
_MIN_DISTINCT_NUMBERS = 10
# A patch is a sample of an area, and not one label on all of it, if this share of the roads within it have none.
_MAX_HOLE_SHARE = 0.1


def _linked(count: int, members: Array, keys: Array) -> Array:
    """Return a component for each of `count` things. `members[i]` is linked with all others that have `keys[i]`."""
    numbers = count + pd.factorize(keys)[0]
    return connected_components(numbers.max(initial=count) + 1, members, numbers)[:count]


def road_ways(way_ids: pa.ChunkedArray, segments: Array, stand_ins: Array) -> Array:
    """Return an id for each road that is shared along an OSM way. A road without one goes by its `stand_ins` id."""
    ids = way_ids.combine_chunks()
    owners = pc.list_parent_indices(ids).to_numpy()
    ways = pc.list_flatten(ids).to_numpy(zero_copy_only=False)
    bare = np.setdiff1d(np.arange(len(segments)), owners)
    way_numbers = np.unique(ways, return_inverse=True)[1]
    keys = np.concatenate([way_numbers, -1 - stand_ins[bare]])
    return np.asarray(_linked(len(segments), segments[np.append(owners, bare)], keys)[segments])


def streets_in_districts(names: Array, segments: Array, districts: Array) -> Array:
    """Return an id for each road that a named street shares within one district. `names` is -1 where there is none."""
    streets = np.where(names < 0, -1 - segments, names)
    return np.asarray(pd.MultiIndex.from_arrays([streets, districts]).factorize()[0])


def keep_together(groups: Array, *levels: Array) -> Array:
    """Move each unit of rows, whole, to the group that holds most of it. `levels` of units are applied in order."""
    for units in levels:
        pairs = pd.DataFrame({"unit": units, "group": groups})
        largest = pairs.groupby(["unit", "group"]).size().sort_values(ascending=False, kind="stable").reset_index()
        groups = pairs["unit"].map(largest.drop_duplicates("unit").set_index("unit")["group"]).to_numpy()
    return groups


def _by_entry(segments: Array, entries: pd.Series, rows: Array) -> Array:
    """Return an id for each of the `rows` that the roads of one entry of the user's table share."""
    entries = entries[entries.index.isin(rows)]
    of_entry = segments[entries.index]
    units = _linked(len(segments), of_entry, entries.to_numpy())[segments[rows]]
    is_too_long = np.bincount(units)[units] > _MAX_CHAIN_SHARE * len(rows)
    first_entries = pd.Series(pd.factorize(entries)[0]).groupby(of_entry).first().reindex(segments[rows])
    return np.where(is_too_long & first_entries.notna(), -1 - first_entries.fillna(0).to_numpy(np.int64), units)


def _patches(lines: Array, ways: Array, names: Array, numbers: pd.Series) -> Array:
    """Return, for each labelled road, the id of its number if that covers one whole patch of several ways, or -1.

    Such a number was measured once, for a street or a census tract, and then copied to its roads.
    """
    rows = numbers.index.to_numpy()
    values = pd.factorize(numbers)[0]
    if values.max() + 1 < _MIN_DISTINCT_NUMBERS:
        return np.full(len(rows), -1)
    ends = np.concatenate([shapely.get_coordinates(shapely.get_point(lines, end)) for end in (0, -1)])
    junctions = pd.factorize(ends[:, 0] + 1j * ends[:, 1])[0].reshape(2, -1)
    is_labelled = np.isin(np.arange(len(lines)), rows)
    # The parts of a street need not touch, so its name links them, unless some of it has no label.
    on_whole_street = np.flatnonzero((names[rows] >= 0) & ~np.isin(names[rows], names[~is_labelled]))
    members = np.concatenate([np.arange(len(rows)), np.arange(len(rows)), on_whole_street])
    places = np.concatenate([*junctions[:, rows], -1 - names[rows[on_whole_street]]])
    components = _linked(len(rows), members, places * (values.max() + 1) + values[members])
    spread = pd.DataFrame({"component": components, "way": ways[rows]}).groupby(values).nunique()
    sizes = np.bincount(values)
    at_junction = pd.DataFrame({"junction": junctions[:, rows].ravel(), "value": np.tile(values, 2)}).drop_duplicates()
    unlabelled = pd.DataFrame(junctions[:, ~is_labelled].T, columns=["junction", "end"])
    holes = unlabelled.merge(at_junction).merge(at_junction.rename(columns={"junction": "end"}))
    is_whole = np.bincount(holes["value"], minlength=len(sizes)) <= _MAX_HOLE_SHARE * sizes
    is_patch = (spread["component"] == 1) & (spread["way"] > 1) & is_whole & (sizes <= _MAX_CHAIN_SHARE * len(rows))
    return np.where(is_patch.to_numpy()[values], values, -1)


def label_units(
    lines: Array, segments: Array, ways: Array, names: Array, given: pd.Series, entries: pd.Series | None
) -> Array:
    """Return an id for each labelled road that is shared by the roads which carry one label.

    `given` has the labels by row. `entries` has, by row too, the rows of the user's table that they came from. The
    arrays have a value for every road of the map. Roads carry one label if they are:
    1. the two directions of a street;
    2. labelled by one row of the table, such as a way id, a line or a polygon;
    3. all the roads with some number, and together one whole patch of the map.
    """
    rows = given.index.to_numpy(np.int64)
    units = segments[rows] if entries is None else _by_entry(segments, entries, rows)
    units = pd.factorize(units)[0]
    if not pd.api.types.is_float_dtype(given):
        return np.asarray(units)
    patches = _patches(lines, ways, names, given)
    return np.asarray(_linked(len(rows), units[patches >= 0], patches[patches >= 0])[units])
