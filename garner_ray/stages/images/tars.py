"""Reads WebDataset shards. A photo is read from its offset in the tar, so nothing is ever unpacked."""

import json
import re
import tarfile
from collections import defaultdict
from collections.abc import Collection

import pandas as pd
import pyarrow as pa

from garner_ray.errors import GarnerError, first_line
from garner_ray.execution.tasks import task
from garner_ray.readers import columns
from garner_ray.readers.text_tables import cell_text
from garner_ray.stages.images.names import is_made_from_a_photo
from garner_ray.stages.images.sources import PHOTO_ENDINGS
from garner_ray.store import files
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt

_MAX_JSON_BYTES = 1 << 20
_FIELDS = {"lon": columns.LON, "lat": columns.LAT, "ispano": columns.PANORAMA}
_Fields = dict[str, str | None]


def member_span(path: str) -> tuple[str, int, int] | None:
    """Return the tar, offset and size that a path of the form `<tar>#bytes=<offset>+<size>` names, or else None."""
    found = re.fullmatch(r"(?is)(.+\.tar)#bytes=([0-9]+)\+([0-9]+)", path)
    return (found[1], int(found[2]), int(found[3])) if found else None


def _fields(text: bytes) -> _Fields:
    try:
        record = {columns.plain_name(name): value for name, value in json.loads(text).items()}
    except (ValueError, AttributeError, RecursionError):
        return {}
    return {field: cell_text(record.get(columns.find(record, names) or "")) for field, names in _FIELDS.items()}


def _key(name: str) -> str:
    return re.sub(r"\.[^/]*$", "", name)


def _shared_fields(described: dict[str, _Fields], samples: dict[str, dict[str, str]]) -> dict[str, _Fields]:
    """Return each sample's shared fields by key: those of `<key>.json`, or of a file such as `<key>.meta.json`."""
    views = {name.rpartition(".")[0] for sample in samples.values() for name in sample}
    shared = {_key(stem): fields for stem, fields in described.items() if stem not in views and fields.get("lon")}
    return shared | {stem: fields for stem, fields in described.items() if stem in samples and fields.get("lon")}


def _photos_of(sample: dict[str, str], uri: str) -> dict[str, str]:
    """Return a sample's pictures without its depth maps and masks. Raise an error if their formats differ."""
    photos = {name: path for name, path in sample.items() if not is_made_from_a_photo(name.split(".")[1:-1])}
    if len({name.rpartition(".")[2].lower() for name in photos}) > 1:
        raise GarnerError(
            f"In {uri}, it is not clear which of {', '.join(sorted(photos)[:5])} are photos, since their formats "
            "differ. Write the tars with the photos alone, or name the others as in <key>.mask.png."
        )
    return photos


def tar_members(uri: str, version: str) -> pa.Table:
    """Return a row for each photo in a tar. A sample's files share a key, which is their name up to its first dot."""
    samples: dict[str, dict[str, str]] = defaultdict(dict)
    described: dict[str, _Fields] = {}
    try:
        with files.open_seekable(uri) as file, tarfile.open(fileobj=file, mode="r:") as tar:
            for member in tar:
                name = member.name.removeprefix("./")
                if not member.isreg() or "/._" in f"/{name}":
                    continue
                if name.lower().endswith(PHOTO_ENDINGS):
                    samples[_key(name)][name] = f"{uri}#bytes={member.offset_data}+{member.size}"
                elif name.endswith(".json") and member.size <= _MAX_JSON_BYTES:
                    text = tar.extractfile(member)
                    assert text is not None
                    described[name.removesuffix(".json")] = _fields(text.read())
    except (tarfile.TarError, OSError) as error:
        raise GarnerError(
            f"{uri} is not a whole, uncompressed tar ({first_line(error)}). Copy or write it again."
        ) from None
    rows = []
    of_key = _shared_fields(described, samples)
    for key, sample in samples.items():
        # Names such as `51.5_-0.1.jpg` share a key by chance, and each has a JSON file of its own.
        photos = _photos_of(sample, uri) if key in of_key else sample
        for name, path in photos.items():
            stem = name.rpartition(".")[0]
            own = described.get(stem, {})
            fields = own if own.get("lon") else of_key.get(key, {})
            rows.append(fields | {"imageid": stem, "path": path, "version": version})
    return pa.Table.from_pylist(rows, pa.schema(dict.fromkeys(["imageid", "path", "version", *_FIELDS], pa.string())))


@task("index_tar")
def index_tar(stage: StageStore, shard: tuple[str, str]) -> Receipt:
    """Store the table of a tar's photos. `shard` is the tar's path and version."""
    return Receipt(tables=stage.write_tables(members=tar_members(*shard)))


def tell_tars_apart(photos: pd.DataFrame, encoded: pd.DataFrame, folder: str, tars: Collection[str]) -> pd.Series:
    """Return ids that are unique across tars: the key in the first tar that has it, and `<key>@<tar>` in others."""
    columns = ["image_id", "path", "lon", "lat"]
    first = pd.concat([encoded.loc[encoded["path"].str.startswith(f"{folder}/"), columns], photos[columns]])
    first = first.drop_duplicates("image_id").set_index("image_id").loc[photos["image_id"]].set_axis(photos.index)
    own, theirs = (rows["path"].str.replace(r"#bytes=[0-9+]+$", "", regex=True) for rows in (photos, first))
    is_renamed = ~theirs.isin(tars) & (first["lon"] == photos["lon"]) & (first["lat"] == photos["lat"])
    qualified_ids = photos["image_id"] + "@" + own.str[len(folder) + 1 :]
    return photos["image_id"].where((own == theirs) | is_renamed, qualified_ids)
