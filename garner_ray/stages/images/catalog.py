"""The rules for a list of photos: which columns it has, which file a row names, and why a row is unusable."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import h3.api.basic_int as h3
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.geo.cells import cells_at
from garner_ray.readers import columns
from garner_ray.readers.rows import Reading
from garner_ray.readers.tables import read_chunks
from garner_ray.readers.text_tables import refuse_rounded_ids
from garner_ray.stages.images.batches import BATCH_SCHEMA
from garner_ray.stages.images.names import is_made_from_a_photo, point_of, stems
from garner_ray.stages.images.sources import PHOTO_ENDINGS, photo_versions
from garner_ray.store import files
from garner_ray.store.manifest import Receipt

ROW_SCHEMA = BATCH_SCHEMA | {"reason": pa.string()}
"""The columns of a source's rows. `version` changes when the photo's file does, and is null if there is no file."""

NO_HEMISPHERE = "its GPS tags name no hemisphere"
NO_ID = "no id"

_LON_REF = "gpslongituderef"
_LAT_REF = "gpslatituderef"
_ID = columns.PHOTO_ID
_PATH = columns.PHOTO_PATH
_IS_PANORAMA = dict.fromkeys(("true", "1", "yes", "y", "spherical", "equirectangular"), True)
_IS_PANORAMA |= dict.fromkeys(("false", "0", "no", "n", "perspective", "fisheye"), False)


def _is_header(names: Collection[str]) -> bool:
    return all(columns.find(names, spellings) for spellings in (_ID + _PATH, columns.LON, columns.LAT))


def table_reading(uri: str, encoding: str | None) -> Reading:
    """Return how to read a table of photos: which row is its header, and which columns are wanted."""
    wanted = {*_ID, *_PATH, *columns.PANORAMA, *columns.LON, *columns.LAT, _LON_REF, _LAT_REF}
    return Reading(uri, _is_header, "image_id or path, lon and lat", wanted, encoding)


def read_photo_table(uri: str, row_groups: list[int] | None = None, encoding: str | None = None) -> Iterator[pa.Table]:
    """Yield a table of photos in chunks of `ROW_SCHEMA`. Paths are left as the user wrote them."""
    for chunk in read_chunks(uri, table_reading(uri, encoding), row_groups):
        yield photo_rows(chunk, uri)


def photo_rows(text: pa.Table, uri: str) -> pa.Table:
    """Convert a user's table of photos, whose cells are text, to the columns of `ROW_SCHEMA`."""

    def column(spellings: tuple[str, ...]) -> pa.ChunkedArray:
        name = columns.find(text.column_names, spellings)
        return text[name] if name else pa.chunked_array([pa.nulls(len(text), pa.string())])

    def degrees(spellings: tuple[str, ...], side: str) -> Array:
        found = columns.degrees(column(spellings))
        is_negative = pc.match_substring_regex(column((side,)), "^[SW]").fill_null(False).to_numpy()
        return np.where(is_negative, -abs(found), found)

    refuse_rounded_ids(column(_ID), uri)
    paths = column(_PATH)
    if columns.find(text.column_names, _PATH) == "sourcefile":  # So that it equals ExifTool's `FileName`.
        paths = pc.replace_substring_regex(paths, r"^\./", "")
    rows = {
        "image_id": pc.coalesce(column(_ID), paths),
        "path": paths,
        "version": column(("version",)),
        "lon": degrees(columns.LON, _LON_REF),
        "lat": degrees(columns.LAT, _LAT_REF),
        "is_panorama": [_IS_PANORAMA.get(word) for word in pc.utf8_lower(column(columns.PANORAMA)).to_pylist()],
        "reason": column(()),
    }
    return pa.table(rows, pa.schema(ROW_SCHEMA))


def _resolve(path: str, folder: str) -> str:
    written_on_windows = "\\" in path and not Path(folder, path).exists()
    return files.absolute(path.replace("\\", "/") if written_on_windows else path, folder)


def find_by_path(rows: pd.DataFrame, folder: str) -> pd.DataFrame:
    """Resolve the rows' paths from `folder`, and give each row its file's `version`, or null if it is missing."""
    paths = rows["path"].map(lambda path: _resolve(path, folder), na_action="ignore")
    return rows.assign(path=paths, version=paths.map(photo_versions(paths.dropna()).get, na_action="ignore"))


class _ListedFile(NamedTuple):
    stem: str
    path: str
    version: str | None


def _refuse_ambiguous(image_id: str, found: list[_ListedFile]) -> None:
    """Raise an error if two of the files found for a photo's id have the same stem."""
    for stem, count in Counter(file.stem for file in found).items():
        if count > 1:
            paths = sorted(file.path for file in found if file.stem == stem)
            raise GarnerError(
                f"Several files could be the photo {image_id}: {', '.join(paths[:5])}. "
                "Move the others out of the table's folder, or give the table a `path` column."
            )


def find_by_id(rows: pd.DataFrame, listing: pd.DataFrame, folder: str) -> pd.DataFrame:
    """Give each row the listed file named `<id>.<ending>`, or else repeat the row for each file of its views."""
    by_stem: dict[str, list[_ListedFile]] = defaultdict(list)
    by_point: dict[str | None, list[_ListedFile]] = defaultdict(list)
    for file in map(_ListedFile, stems(listing["path"]), listing["path"], listing["version"]):
        *folders, name = file.path.removeprefix(folder).split("/")
        if name.lower().endswith(PHOTO_ENDINGS) and not is_made_from_a_photo(folders):
            by_stem[file.stem].append(file)
            by_point[point_of(file.stem)].append(file)
    by_point.pop(None, None)
    digits = columns.whole_numbers(pa.chunked_array([rows["image_id"].tolist()], pa.string())).to_pylist()
    found: list[Sequence[tuple[Any, ...]]] = []
    for name, plain in zip(rows["image_id"], digits, strict=True):
        matches = by_stem.get(name) or by_stem.get(plain) or by_point.get(name) or by_point.get(plain, [])
        _refuse_ambiguous(name, matches)
        found.append(matches or [(name, None, None)])
    rows = rows.loc[rows.index.repeat([len(views) for views in found])].reset_index(drop=True)
    named = pd.DataFrame([view for views in found for view in views], columns=["image_id", "path", "version"])
    is_view = named["image_id"].map(point_of).notna() & (named["image_id"] != rows["image_id"])
    # The row describes the panorama that the views were cut from. The views themselves are flat.
    rows.loc[is_view & rows["is_panorama"].fillna(False), "is_panorama"] = False
    return rows.assign(**named.astype(listing["path"].dtype))


def reject(rows: pd.DataFrame, which: Any, reason: str) -> None:
    """Set the `reason` of the selected rows, unless they already have one."""
    rows.loc[rows["reason"].isna() & which, "reason"] = reason


def check_rows(rows: pd.DataFrame) -> None:
    """Reject the rows that lack an id or a valid position, and name those without an id after their `line`."""
    lon = rows["lon"].to_numpy()
    lat = rows["lat"].to_numpy()
    reject(rows, rows["image_id"].isna(), NO_ID)
    reject(rows, np.isnan(lon) | np.isnan(lat), "no position")
    reject(rows, (lon == 0) & (lat == 0), "position 0,0")
    reject(rows, ~_is_valid_position(lon, lat), "position out of range")
    unnamed_lines = rows["line"][rows["image_id"].isna()] + 1
    rows["image_id"] = rows["image_id"].fillna("row " + unnamed_lines.astype(str))


def _is_valid_position(lon: Array, lat: Array) -> Array:
    return np.asarray((np.abs(lon) <= 180) & (np.abs(lat) <= 90) & ((lon != 0) | (lat != 0)))


def _is_near(lon: Array, lat: Array, road_area: Collection[int]) -> Array:
    is_near = _is_valid_position(lon, lat)
    if road_area:
        near = [cell for centre in road_area for cell in h3.grid_disk(centre, 1)]
        cells = cells_at(lon=lon[is_near], lat=lat[is_near], resolution=h3.get_resolution(near[0]))
        is_near[is_near] = np.isin(cells, near)
    return is_near


def find_hemispheres(rows: pd.DataFrame, road_area: Collection[int]) -> None:
    """Locate each photo whose tags name no hemisphere, if exactly one choice of signs puts it near the roads."""
    unsure = rows.index[rows["reason"] == NO_HEMISPHERE]
    if len(unsure):
        signs = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
        places = signs[:, None] * rows.loc[unsure, ["lon", "lat"]].abs().to_numpy()  # [signs, photos, 2]
        fits = np.array([_is_near(place[:, 0], place[:, 1], road_area) for place in places])
        is_sure = fits.sum(axis=0) == 1
        rows.loc[unsure[is_sure], ["lon", "lat"]] = places[fits.argmax(axis=0)[is_sure], is_sure]
        rows.loc[unsure[is_sure], "reason"] = None


def count_near(sample: pd.DataFrame, road_area: Collection[int]) -> Receipt:
    """Count the photos near `road_area`, the H3 cells with roads, both as given and with lon and lat swapped."""
    lon = sample["lon"].to_numpy()
    lat = sample["lat"].to_numpy()
    near = int(_is_near(lon, lat, road_area).sum())
    if_swapped = int(_is_near(lat, lon, road_area).sum())
    facts = {"around": f"lon {np.nanmedian(lon):.4f}, lat {np.nanmedian(lat):.4f}"} if if_swapped > near else {}
    return Receipt(counts={"sampled": len(sample), "near": near, "near_if_swapped": if_swapped}, facts=facts)


def looks_swapped(evidence: Receipt) -> bool:
    """Whether the counts of `count_near` show that most photos have their longitude and latitude swapped."""
    counts = evidence.counts
    return bool(counts) and counts["near_if_swapped"] > max(counts["sampled"] / 2, 2 * counts["near"])


def refuse_swapped(evidence: Receipt, label: str) -> None:
    """Raise an error if the counts of `count_near` show that longitude and latitude are swapped."""
    if looks_swapped(evidence):
        raise GarnerError(
            f"Longitude and latitude look swapped in {label}: the photos lie around {evidence.facts['around']}, "
            "where the city is not. Swap the two columns' names."
        )
