"""Compares two versions of a city: which roads came, went and changed, and whose vectors moved, and why."""

import logging

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from garner_ray.analysis.comparability import compare
from garner_ray.analysis.embedded import EmbeddedCity
from garner_ray.analysis.traits import Traits, named_inputs
from garner_ray.arrays import Array, unit_rows
from garner_ray.geo.line_matching import shares_along

log = logging.getLogger(__name__)

CHANGES = ("removed", "added", "changed", "split", "joined", "new id", "unchanged")
_ATTRIBUTES = ("name", "highway", "oneway", "lanes", "maxspeed_kph", "bridge", "tunnel", "junction", "access")
_REDRAWN_M = 1
_MIN_OVERLAP_SHARE = 0.5
# An input has moved if it changed by this many standard deviations.
_MIN_MOVE = 0.1
_UNMOVED_COSINE = 0.9995
_BATCH_ROADS = 8192


def _identities(city: EmbeddedCity, side: str) -> pd.DataFrame:
    """Return each road's `id` and `line` as WKB, and its row in a column with the name `side`."""
    return pd.DataFrame({side: range(len(city.table)), "id": city.roads["road_id"], "line": shapely.to_wkb(city.lines)})


def _overlapping(new_rows: Array, new_lines: Array, old_rows: Array, old_lines: Array) -> pd.DataFrame:
    """Pair the rows `new` and `old` of lines of which one lies mostly on the other, with the new one's `share`."""
    of_new = shares_along(new_lines, old_lines)
    of_old = shares_along(old_lines, new_lines).swaplevel()
    shares = pd.concat([of_new, of_old], axis=1).fillna(0)
    shares = shares[shares.max(axis=1) >= _MIN_OVERLAP_SHARE]
    new = new_rows[shares.index.get_level_values(0).to_numpy(int)]
    old = old_rows[shares.index.get_level_values(1).to_numpy(int)]
    return pd.DataFrame({"new": new, "old": old, "share": shares.iloc[:, 0].to_numpy()})


def _pairs(now: EmbeddedCity, then: EmbeddedCity, earlier_lines: Array) -> pd.DataFrame:
    """Pair the rows `new` and `old` of roads that lie on each other, with the `share` of the new one that does.

    A road without a partner has -1 on the other side.
    """
    new = _identities(now, "new")
    old = _identities(then, "old")
    found = []
    for key in (["id", "line"], ["line"]):
        identical = new.drop_duplicates(key).merge(old.drop_duplicates(key), on=key)
        found.append(identical[["new", "old"]].assign(share=1.0))
        new = new[~new["new"].isin(identical["new"])]
        old = old[~old["old"].isin(identical["old"])]
    if len(new) and len(old):
        new_rows = new["new"].to_numpy()
        old_rows = old["old"].to_numpy()
        overlapping = _overlapping(new_rows, now.flat_lines[new_rows], old_rows, earlier_lines[old_rows])
        found.append(overlapping)
        new = new[~new["new"].isin(overlapping["new"])]
        old = old[~old["old"].isin(overlapping["old"])]
    # What is left was redrawn further off if it kept its id, and otherwise came or went.
    found.append(new.merge(old, on="id", how="outer")[["new", "old"]].assign(share=0.0))
    return pd.concat(found, ignore_index=True).fillna(-1).astype({"new": int, "old": int})


def _with_both_sides(pairs: pd.DataFrame) -> pd.DataFrame:
    return pairs[(pairs["new"] >= 0) & (pairs["old"] >= 0)]


def _as_text(values: pd.Series) -> Array:
    return np.asarray(values.astype("string").str.removesuffix(".0").fillna("none").to_numpy(object))


def _edits(now: EmbeddedCity, then: EmbeddedCity, pairs: pd.DataFrame, is_redrawn: Array) -> pd.Series:
    """Return the attributes that differ within each pair, as text."""
    texts = pd.Series(np.where(is_redrawn, "; line redrawn", ""), dtype=object)
    for name in _ATTRIBUTES:
        after = _as_text(now.roads[name].take(pairs["new"]))
        before = _as_text(then.roads[name].take(pairs["old"]))
        # A joined road merges the values of its parts, and has changed only if it has none of theirs.
        differs = pd.Series(after != before).groupby(pairs["new"].to_numpy()).transform("all").to_numpy()
        texts[differs] += f"; {name}: " + before[differs] + " → " + after[differs]
    return texts.str.removeprefix("; ")


def _movement(now: EmbeddedCity, then: EmbeddedCity, pairs: pd.DataFrame, *, is_comparable: bool) -> pd.DataFrame:
    """Return each pair's `cosine`, how far its inputs moved in standard deviations, and the inputs that moved most."""
    inputs = named_inputs(then)
    before = Traits(inputs[inputs.columns.intersection(named_inputs(now).columns)])
    after = Traits(named_inputs(now), before)
    parts = []
    for batch in np.array_split(pairs[["new", "old"]].to_numpy(), len(pairs) // _BATCH_ROADS + 1):
        new, old = batch.T
        cosine = np.full(len(new), np.nan)
        if is_comparable:
            cosine = (unit_rows(now.vectors[new]) * unit_rows(then.vectors[old])).sum(axis=1).clip(-1, 1).astype(float)
        moves = np.abs(np.nan_to_num(after.scaled(new)) - np.nan_to_num(before.scaled(old)))
        texts = [""] * len(new)
        for pair in np.flatnonzero(moves.max(axis=1, initial=0) > _MIN_MOVE):
            moved = before.strongest(moves[pair], 3, _MIN_MOVE)
            was = before.values[old[pair]]
            now_is = after.values[new[pair]]
            texts[pair] = "; ".join(before.change_text(trait, was[trait], now_is[trait], "→") for trait in moved)
        shift = np.linalg.norm(moves, axis=1)
        parts.append(pd.DataFrame({"cosine": cosine, "input_shift": shift, "inputs_moved": texts}))
    return pd.concat(parts).set_axis(pairs.index)


def _why_no_cosine(now: EmbeddedCity, then: EmbeddedCity) -> str | None:
    """Return why a cosine would not measure how far a road has moved between two runs, or None if it would."""
    comparison = compare(now.vector_space, then.vector_space, same_place=True)
    if comparison.differences:
        return f"The inputs have changed across the city, so there is no cosine: {comparison.differences_text}."
    if not comparison.has_same_model:
        return "The two runs have different models, so there is no cosine."
    return None


def _classify(now: EmbeddedCity, then: EmbeddedCity, pairs: pd.DataFrame, earlier_lines: Array) -> pd.DataFrame:
    """Return each pair's `road_id` and `earlier_road_id`, its kind of `change`, its `share` and its `edits`."""
    both = _with_both_sides(pairs)
    is_joined = both["new"].duplicated(keep=False).to_numpy()
    is_split = both["old"].duplicated(keep=False).to_numpy()
    new_lines = now.flat_lines[both["new"]]
    old_lines = earlier_lines[both["old"]]
    is_redrawn = ~(is_joined | is_split | shapely.equals_exact(new_lines, old_lines))
    is_redrawn[is_redrawn] = shapely.hausdorff_distance(new_lines[is_redrawn], old_lines[is_redrawn]) > _REDRAWN_M
    edits = _edits(now, then, both, is_redrawn).set_axis(both.index)

    new_ids = now.roads["road_id"].reindex(pairs["new"]).to_numpy(object, na_value=None)
    old_ids = then.roads["road_id"].reindex(pairs["old"]).to_numpy(object, na_value=None)
    # The first kind that applies is taken.
    kinds = {
        "changed": edits != "",
        "split": is_split,
        "joined": is_joined,
        "new id": new_ids[both.index] != old_ids[both.index],
    }
    change = pd.Series(np.where(pairs["new"] < 0, "removed", "added"), dtype=object)
    change[both.index] = np.select(list(kinds.values()), list(kinds), "unchanged")
    found = pd.DataFrame({"road_id": new_ids, "earlier_road_id": old_ids, "change": change, "share": pairs["share"]})
    return found.assign(edits=edits)


def changes(now: EmbeddedCity, then: EmbeddedCity) -> gpd.GeoDataFrame:
    """Return a row for each pair of a road and an earlier road that it continues, and for each road without one."""
    earlier_lines = shapely.transform(then.lines, now.plane, interleaved=False)
    pairs = _pairs(now, then, earlier_lines)
    reason = _why_no_cosine(now, then)
    if reason:
        log.warning(f"{reason} Roads are ranked by their inputs")
    movement = _movement(now, then, _with_both_sides(pairs), is_comparable=reason is None)
    found = _classify(now, then, pairs, earlier_lines).join(movement)

    # A road that has gone is described as it was.
    shown = pd.concat([city.roads[["name", "highway", "length_m", "geometry"]] for city in (now, then)])
    shown = shown.take(np.where(pairs["new"] < 0, len(now.table) + pairs["old"], pairs["new"])).reset_index(drop=True)
    found = gpd.GeoDataFrame(pd.concat([found, shown], axis=1)).assign(rank=found["change"].map(CHANGES.index))
    found = found.sort_values(["rank", "cosine", "input_shift", "length_m"], ascending=[True, True, False, False])
    found = found.drop(columns="rank").reset_index(drop=True)
    found.attrs["no_cosine_because"] = reason
    return found


def count_changes(found: pd.DataFrame) -> dict[str, int]:
    """Return the number of roads with each kind of change. A road that was joined from several counts once."""
    ids = found["road_id"].fillna(found["earlier_road_id"])
    return {change: ids[found["change"] == change].nunique() for change in CHANGES}


def changed_streets(found: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each kind of change to each named street, or road without a name. Longer ones come first."""
    edited = found.assign(road_id=found["road_id"].fillna(found["earlier_road_id"]))
    edited = edited[edited["change"] != "unchanged"].drop_duplicates(["road_id", "change"])
    edited = edited.assign(order=edited["change"].map(CHANGES.index), street=edited["name"].fillna(edited["road_id"]))
    firsts = {name: (name, "first") for name in ("change", "name", "road_id", "edits")}
    streets = edited.groupby(["order", "street"]).agg(**firsts, roads=("change", "size"), length_m=("length_m", "sum"))
    return streets.sort_values(["order", "length_m"], ascending=[True, False]).reset_index(drop=True)


def moved_streets(found: pd.DataFrame) -> pd.DataFrame:
    """Return the road of each street whose vector moved most, furthest first. Those that hardly moved are left out."""
    kept = found.dropna(subset="input_shift")
    moved = kept[(kept["cosine"] < _UNMOVED_COSINE) | (kept["inputs_moved"] != "")]
    moved = moved.sort_values(["cosine", "input_shift"], ascending=[True, False])
    return moved[~moved["name"].fillna(moved["road_id"]).duplicated()]


def counts_text(counts: dict[str, int]) -> str:
    """Return the result of `count_changes` as text, such as `3 added, 1,200 unchanged`."""
    return ", ".join(f"{count:,} {change}" for change, count in counts.items() if count)
