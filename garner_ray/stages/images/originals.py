"""Finds the file of a photo that was encoded, so that it can be shown."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from garner_ray.stages.images import Images
from garner_ray.stages.images.batches import read_photo
from garner_ray.stages.images.cache import PhotoCache, encoder_group, photos_of
from garner_ray.store import files
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import checksum
from garner_ray.store.moved_files import counterpart, folders_above
from garner_ray.vision.pictures import BadPictureError

# How many of the folders above a photo's old path are tried as the place where its source was.
_FOLDERS_TRIED = 4


class Originals:
    """Reads the files of some of a result's photos."""

    def __init__(self, stage: StageStore, images: Images, image_ids: Collection[str], sources: Collection[str]) -> None:
        """`sources` are the places where the folder or the table of the photos may be now."""
        is_wanted = pc.field("image_id").isin(pa.array(image_ids, pa.string()))
        places = pa.concat_tables(shard.filter(is_wanted) for shard in stage.city.each_table(images.places))
        vector_of = {row["image_id"]: (images.vectors[row["shard"]], row["row"]) for row in places.to_pylist()}
        self._paths: dict[str, list[str]] = defaultdict(list)
        self._encoded: dict[str, tuple[str, bool | None]] = {}
        for record in reversed(PhotoCache(stage, encoder_group(images.encoder_id)).records()):
            vectors = record.file("vectors") if "vectors" in record.tables else None
            for photo in stage.city.read_table(photos_of(record)).filter(is_wanted).to_pylist():
                if photo["path"]:
                    self._paths[photo["image_id"]].append(photo["path"])
                # An id may have named other photos before or since, and only one of them gave this result's vector.
                if vector_of.get(photo["image_id"]) == (vectors, photo["row"]):
                    self._encoded[photo["image_id"]] = photo["checksum"], photo["is_panorama"]
        self._folders = [source if files.is_folder(source) else files.parent(source) for source in sources]

    def read(self, image_id: str) -> tuple[bytes, bool | None] | None:
        """Return the bytes that were encoded and the table's `is_pano`, or None if no file has those bytes."""
        if image_id not in self._encoded:
            return None
        encoded_checksum, is_panorama = self._encoded[image_id]
        paths = self._paths[image_id]
        guesses = [(path, then) for path in paths for then in folders_above(path)[:_FOLDERS_TRIED]]
        moved = [counterpart(path, then, now) for now in self._folders for path, then in guesses]
        for path in dict.fromkeys([*paths, *moved]):
            with suppress(BadPictureError):
                data = read_photo(path)
                if checksum(data) == encoded_checksum:
                    return data, is_panorama
        return None
