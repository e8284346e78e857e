"""The list of a city's photos, from a table or a folder: id, path, position, and why a row is unusable."""

import re
from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

import h3.api.basic_int as h3
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from garner_ray.arrays import Array
from garner_ray.cells import cells_at
from garner_ray.errors import GarnerError
from garner_ray.imagery.batches import read_photo
from garner_ray.imagery.pictures import BadPictureError, exif_position
from garner_ray.imagery.sources import MISSING, list_photos, listing_id, photo_version
from garner_ray.store import files
from garner_ray.tables import columns
from garner_ray.tables.read import read_table, refuse_rounded_ids

_ID = ("imageid", "uuid", "id", "panoid", "photoid", "imgid", "key", "objectid")
_PATH = ("path", "imagepath", "filepath", "photopath", "imgpath", "file", "filename", "image", "photo", "uri")
_IS_PANORAMA = dict.fromkeys(("true", "1", "yes", "y", "spherical", "equirectangular"), True) | dict.fromkeys(
    ("false", "0", "no", "n", "perspective", "fisheye"), False
)
_EXIF_BYTES = 1 << 18


def _is_header(names: Collection[str]) -> bool:
    return all(columns.find(names, spellings) for spellings in (_ID + _PATH, columns.LON, columns.LAT))


def read_photo_table(uri: str) -> pd.DataFrame:
    """`image_id`, `path` as it was written, `lon`, `lat` and `is_panorama`, for every row."""
    wanted = {*_ID, *_PATH, *columns.PANORAMA, *columns.LON, *columns.LAT}
    table = read_table(uri, is_header=_is_header, needs="image_id or path, lon and lat", wanted=wanted)
    return _photo_rows(table, uri)


def _photo_rows(table: pa.Table, uri: str) -> pd.DataFrame:
    def column(spellings: tuple[str, ...]) -> pa.ChunkedArray:
        name = columns.find(table.column_names, spellings)
        return table[name] if name else pa.chunked_array([pa.nulls(len(table), pa.string())])

    refuse_rounded_ids(column(_ID), uri)
    return pd.DataFrame(
        {
            "image_id": pc.coalesce(column(_ID), column(_PATH)).to_pandas(),
            "path": column(_PATH).to_pandas(),
            "lon": columns.degrees(column(columns.LON)),
            "lat": columns.degrees(column(columns.LAT)),
            "is_panorama": pc.utf8_lower(column(columns.PANORAMA)).to_pandas().map(_IS_PANORAMA).astype("boolean"),
        }
    )


def _resolve(path: str, folder: str) -> str:
    written_on_windows = "\\" in path and not Path(folder, path).exists()
    return files.absolute(path.replace("\\", "/") if written_on_windows else path, folder)


def _find_by_id(catalog: pd.DataFrame, folder: str, photos: Collection[str]) -> pd.DataFrame:
    """Files named `<id>.<ending>` anywhere below the table, or `<id>_<angle>.<ending>` for a point's views."""
    by_stem: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
    by_point: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
    for name in photos:
        stem = PurePosixPath(name).stem
        by_stem[stem].append((stem, f"{folder}/{name}"))
        if view := re.fullmatch(r"(.+)_(0|90|180|270)", stem):
            by_point[view[1]].append((stem, f"{folder}/{name}"))
    digits = columns.whole_numbers(pa.chunked_array([pa.array(catalog["image_id"], pa.string())])).to_pylist()
    found: list[list[tuple[str, str | None]]] = [
        (by_stem.get(name) or by_stem.get(plain, []))[:1] or by_point.get(name) or by_point.get(plain) or [(name, None)]
        for name, plain in zip(catalog["image_id"], digits, strict=True)
    ]
    catalog = catalog.loc[catalog.index.repeat([len(views) for views in found])].reset_index(drop=True)
    ids, paths = zip(*(view for views in found for view in views), strict=True)
    return catalog.assign(image_id=pd.array(ids, "string"), path=pd.array(paths, "string"))


def _exif_row(path: str) -> tuple[float, float, str | None]:
    try:
        head = files.read(path, limit=_EXIF_BYTES)
        try:
            lon, lat = exif_position(head)
        except BadPictureError:
            lon = lat = np.nan
        if np.isnan(lon) and len(head) == _EXIF_BYTES:  # Some formats keep their EXIF after the pixels.
            lon, lat = exif_position(read_photo(path))
    except BadPictureError as error:
        return np.nan, np.nan, str(error)
    except OSError:
        return np.nan, np.nan, MISSING
    return lon, lat, "no EXIF position" if np.isnan(lon) else None


def _from_folder(folder: str, photos: Collection[str]) -> pd.DataFrame:
    if not photos:
        raise GarnerError(f"{folder} holds no photos. Give a folder of JPEG or PNG files, or a table of them.")
    paths = [f"{folder}/{name}" for name in photos]
    with ThreadPoolExecutor(16) as pool:
        catalog = pd.DataFrame(pool.map(_exif_row, paths), columns=["lon", "lat", "reason"])
    if catalog["lon"].isna().all():
        raise GarnerError(
            f"None of the {len(paths):,} photos in {folder} has an EXIF position. "
            "Give --images the table that holds their ids and positions."
        )
    # Always with the ending, or adding `a.png` would rename `a.jpg`.
    return catalog.assign(image_id=list(photos), path=paths, is_panorama=pd.array([None] * len(paths), "boolean"))


def reject(catalog: pd.DataFrame, rows: Any, reason: str) -> None:
    """A row keeps the first reason that it is given."""
    catalog.loc[catalog["reason"].isna() & rows, "reason"] = reason


def check_rows(catalog: pd.DataFrame, label: str, road_area: Collection[int]) -> pd.DataFrame:
    """Fills in `reason`. `road_area` is the coarse H3 cells that hold roads."""
    catalog = catalog.assign(reason=pd.array(catalog.get("reason", [None] * len(catalog)), "string"))
    lon, lat = catalog["lon"].to_numpy(), catalog["lat"].to_numpy()
    _refuse_swapped(lon, lat, label, road_area)
    reject(catalog, catalog["image_id"].isna(), "no id")
    reject(catalog, np.isnan(lon) | np.isnan(lat), "no position")
    reject(catalog, (lon == 0) & (lat == 0), "position 0,0")
    reject(catalog, ~_on_earth(lon, lat), "position out of range")
    catalog["image_id"] = catalog["image_id"].fillna("row " + (catalog.index + 1).astype(str).to_series(catalog.index))
    return catalog


def reject_repeats(catalog: pd.DataFrame) -> pd.DataFrame:
    catalog = catalog[~catalog.duplicated(["image_id", "path", "lon", "lat"])].copy()
    usable_ids = catalog["image_id"].where(catalog["reason"].isna())
    reject(catalog, usable_ids.duplicated(), "repeated id")
    return catalog


def _on_earth(lon: Array, lat: Array) -> Array:
    valid: Array = (np.abs(lon) <= 180) & (np.abs(lat) <= 90) & ((lon != 0) | (lat != 0))
    return valid


def _count_near(lon: Array, lat: Array, road_area: Collection[int]) -> int:
    valid = _on_earth(lon, lat)
    if not road_area:
        return int(valid.sum())
    near = [cell for centre in road_area for cell in h3.grid_disk(centre, 1)]
    cells = cells_at(lon=lon[valid], lat=lat[valid], resolution=h3.get_resolution(near[0]))
    return int(np.isin(cells, near).sum())


def _refuse_swapped(lon: Array, lat: Array, label: str, road_area: Collection[int]) -> None:
    step = max(1, len(lon) // 10_000)
    lon, lat = lon[::step], lat[::step]
    if _count_near(lat, lon, road_area) > max(len(lon) / 2, 2 * _count_near(lon, lat, road_area)):
        raise GarnerError(
            f"Longitude and latitude look swapped in {label}: the photos lie around lon {np.nanmedian(lon):.4f}, "
            f"lat {np.nanmedian(lat):.4f}, where the city is not. Swap the two columns' names."
        )


def read_catalog(
    source: str, road_area: Collection[int] = (), tar_members: pa.Table | None = None
) -> tuple[pd.DataFrame, dict[str, str]]:
    """The photos, each with the `version` of its file, and the folder that was listed to find them, if any."""
    is_folder = files.is_folder(source)
    folder = source if is_folder else files.parent(source)
    catalog = None if is_folder or tar_members is not None else read_photo_table(source)
    facts = {}
    if tar_members is not None:
        if not len(tar_members):
            raise GarnerError(f"The tars of {source} hold no photos. Each sample needs <key>.jpg and <key>.json.")
        catalog = _photo_rows(tar_members, source).assign(version=tar_members["version"].to_pandas())
        facts = {"listed_folder": folder, "listing_id": listing_id(list_photos(folder))} if is_folder else {}
    elif catalog is None or catalog["path"].isna().all():
        photos = list_photos(folder)
        facts = {"listed_folder": folder, "listing_id": listing_id(photos)}
        catalog = _from_folder(folder, photos) if catalog is None else _find_by_id(catalog, folder, photos)
        versions = {f"{folder}/{name}": f"{found.size}-{found.version}" for name, found in photos.items()}
        catalog["version"] = catalog["path"].map(versions).astype("string")
    else:
        catalog["path"] = catalog["path"].map(lambda path: _resolve(path, folder), na_action="ignore")
        catalog["version"] = catalog["path"].map(photo_version, na_action="ignore").astype("string")
    catalog = check_rows(catalog, source, road_area)
    reject(catalog, catalog["version"].isna(), MISSING)
    return reject_repeats(catalog), facts
