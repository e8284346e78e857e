"""Finds the stored vectors that an earlier revision of the encoding got wrong, so that they are made again.

Revision 1 took every picture of 2:1 for a panorama, and pooled some `transformers` models wrongly.
"""

from contextlib import suppress

import pyarrow as pa

from garner_ray.execution.tasks import task
from garner_ray.stages.images.batches import PHOTO_SCHEMA, read_photo
from garner_ray.store.city import StageStore
from garner_ray.store.files import in_threads
from garner_ray.store.manifest import Receipt, StoredFile
from garner_ray.vision.panoramas import is_two_to_one
from garner_ray.vision.pictures import BadPictureError, is_flat_two_to_one, open_picture

_HEADER_BYTES = 1 << 16


def _is_misread(path: str) -> bool:
    """Whether a file is a flat photo of 2:1. One that cannot be read is not, and so keeps its vector."""
    with suppress(BadPictureError):
        size = open_picture(read_photo(path, limit=_HEADER_BYTES)).size
        if not is_two_to_one((max(size), min(size))):
            return False
    with suppress(BadPictureError):
        return is_flat_two_to_one(read_photo(path))
    return False


@task("review_photos")
def review_photos(stage: StageStore, unreviewed: StoredFile) -> Receipt:
    """Record for each photo whether it `is_misread`: a flat photo that was cut into views like a panorama."""
    photos = stage.city.read_table(unreviewed).to_pydict()
    photos["is_misread"] = in_threads(_is_misread, photos["path"])
    photos |= {name: [None] * unreviewed.rows for name in PHOTO_SCHEMA if name not in photos}
    schema = pa.schema(PHOTO_SCHEMA | {"is_misread": pa.bool_()})
    return Receipt(tables=stage.write_tables(checked=pa.table(photos, schema)))


@task("review_encoder")
def review_encoder(_: StageStore, identity: str, *, name: str) -> Receipt:
    """Record whether revision 1 may have run this encoder wrongly. `identity` gives other weights their own review."""
    from garner_ray.vision.weights import vectors_have_changed

    return Receipt(facts={"is_misread": vectors_have_changed(name)})
