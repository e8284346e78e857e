"""Shows how the first photos of a table, a folder or a tar would be read."""

from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa

from garner_ray.errors import GarnerError
from garner_ray.printing import Summary, markdown_table
from garner_ray.readers import columns
from garner_ray.readers.tables import read_chunks
from garner_ray.stages.images import catalog, parts
from garner_ray.stages.images.geotags import geotagged
from garner_ray.stages.images.sources import LISTING_SCHEMA, MISSING, embedding_column, is_tar, list_photos
from garner_ray.stages.images.tars import tar_members
from garner_ray.store import files

_ROWS_READ = 200
_ROWS_SHOWN = 5
_FIELDS = {
    "id": columns.PHOTO_ID,
    "path": columns.PHOTO_PATH,
    "lon": columns.LON,
    "lat": columns.LAT,
    "panorama": columns.PANORAMA,
}


def _of_tar(uri: str) -> tuple[pd.DataFrame, str]:
    rows = catalog.photo_rows(tar_members(uri, "")[:_ROWS_READ], uri)
    return parts.as_frame(rows), f"Took positions from the JSON files in {uri}"


def _of_folder(folder: str) -> tuple[pd.DataFrame, str]:
    listed = [{"path": path, "version": version} for path, version in islice(list_photos(folder), _ROWS_READ)]
    tar = next((file["path"] for file in listed if is_tar(file["path"])), None)
    if tar:
        return _of_tar(tar)
    return parts.as_frame(geotagged(listed, folder)), "Took positions from EXIF and XMP"


def _of_table(uri: str, encoding: str | None) -> tuple[pd.DataFrame, str]:
    text = next(read_chunks(uri, catalog.table_reading(uri, encoding)))[:_ROWS_READ]
    folder = files.parent(uri)
    taken = {field: columns.find(text.column_names, spellings) for field, spellings in _FIELDS.items()}
    rows = parts.as_frame(catalog.photo_rows(text, uri))
    vectors = embedding_column(uri)
    if vectors:
        rows = rows.assign(version="")
        taken = taken | {"path": None, "vectors": vectors}
    elif rows["path"].count():
        rows = catalog.find_by_path(rows, folder)
    else:
        listed = [{"path": path, "version": version} for path, version in list_photos(folder)]
        rows = catalog.find_by_id(rows, parts.as_frame(pa.Table.from_pylist(listed, pa.schema(LISTING_SCHEMA))), folder)
    return rows, "Took " + "; ".join(f"{field} from {name}" for field, name in taken.items() if name)


def preview_photos(uri: str, encoding: str | None) -> Summary:
    """Summarise the first photos of a source: which columns are taken, and which photos would be rejected."""
    if files.is_folder(uri):
        rows, note = _of_folder(uri)
    elif is_tar(uri):
        rows, note = _of_tar(uri)
    else:
        rows, note = _of_table(uri, encoding)
    if rows.empty:
        raise GarnerError(f"{uri} holds no photos. If it is a map, add --as map.")
    rows["line"] = np.arange(len(rows))
    catalog.check_rows(rows)
    catalog.reject(rows, rows["version"].isna(), MISSING)
    shown = rows[["image_id", "lon", "lat", "path", "reason"]].round(7).astype(object)
    shown = shown.where(shown.notna(), None)
    reasons = rows["reason"].value_counts().to_dict()
    usable = int(rows["reason"].isna().sum())
    cells = [["" if cell is None else str(cell) for cell in row] for row in shown[:_ROWS_SHOWN].to_numpy()]
    lines = [
        f"Of the first {len(rows):,} photos, {usable:,} have a file or a vector, and a position",
        *(f"{count:,} rejected: {reason}" for reason, count in reasons.items()),
        note,
        markdown_table([list(shown), *cells]),
    ]
    data = {"usable": usable, "rejected": reasons, "notes": [note], "photos": shown.to_dict("records")}
    return Summary(data, "\n".join(lines))
