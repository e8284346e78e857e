"""Finds the file of a photo that was encoded, so that it can be shown."""

from collections.abc import Collection

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from garner_ray.stages.images import Images
from garner_ray.stages.images.batches import read_photo
from garner_ray.stages.images.cache import PhotoCache, encoder_group, photos_of
from garner_ray.store import files
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import checksum
from garner_ray.vision.pictures import BadPictureError

# A photo that has moved with its source is looked for this many folders below that.
_MAX_DEPTH = 5


class Originals:
    def __init__(self, stage: StageStore, images: Images, image_ids: Collection[str], source: str | None) -> None:
        """`source` is where the city's folder or table of photos is now."""
        wanted, found = pa.array(image_ids, pa.string()), []
        for record in PhotoCache(stage, encoder_group(images.encoder_id)).records():
            photos = stage.city.read_table(photos_of(record), ["image_id", "path", "checksum", "is_panorama"])
            is_in_use = any(file in images.vectors for file in record.tables.get("vectors", []))
            found.append(photos.filter(pc.is_in(photos["image_id"], wanted)).to_pandas().assign(is_in_use=is_in_use))
        self._known = (
            pd.concat(found[::-1]).set_index("image_id").sort_index(kind="stable") if found else pd.DataFrame()
        )
        self._folder = source and (source if files.is_folder(source) else files.parent(source))

    def read(self, image_id: str) -> tuple[bytes, bool | None] | None:
        """Return the bytes that were encoded and the table's `is_pano`, or None if no file has those bytes."""
        if image_id not in self._known.index:
            return None
        known = self._known.loc[[image_id]].dropna(subset="path")
        used, parts = known[known["is_in_use"]], [path.split("/") for path in known["path"]]
        moved = [
            "/".join([self._folder, *one[-depth:]]) for one in parts for depth in range(1, _MAX_DEPTH) if self._folder
        ]
        for path in dict.fromkeys([*known["path"], *moved]):
            try:
                data = read_photo(path)
            except BadPictureError:
                continue
            if len(same := used[used["checksum"] == checksum(data)]):
                return data, None if pd.isna(flag := same["is_panorama"].iloc[0]) else bool(flag)
        return None
