"""Finds the stored vectors that an earlier revision of the encoding got wrong, so that they are made again.

Revision 1 took every picture of 2:1 for a panorama, and pooled some `transformers` models wrongly.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pyarrow as pa

from garner_ray.execution.tasks import task
from garner_ray.stages.images.batches import PHOTO_SCHEMA, read_photo
from garner_ray.store.city import StageStore
from garner_ray.store.manifest import Receipt, StoredFile
from garner_ray.vision.panoramas import is_two_to_one
from garner_ray.vision.pictures import BadPictureError, is_flat_two_to_one, open_picture

_HEADER_BYTES = 1 << 16
_THREADS = 16


def _is_misread(path: str) -> bool:
    """False for a file that cannot be read, which keeps the vector that it has."""
    with suppress(BadPictureError):
        size = open_picture(read_photo(path, limit=_HEADER_BYTES)).size
        if not is_two_to_one((max(size), min(size))):
            return False
    with suppress(BadPictureError):
        return is_flat_two_to_one(read_photo(path))
    return False


@task("review_photos")
def review_photos(stage: StageStore, unreviewed: StoredFile) -> Receipt:
    """Says of each photo whether it `is_misread`: a flat one that was cut up as a panorama."""
    photos = stage.city.read_table(unreviewed).to_pydict()
    with ThreadPoolExecutor(_THREADS) as pool:
        photos["is_misread"] = list(pool.map(_is_misread, photos["path"]))
    photos |= {name: [None] * unreviewed.rows for name in PHOTO_SCHEMA if name not in photos}
    schema = pa.schema(PHOTO_SCHEMA | {"is_misread": pa.bool_()})
    return Receipt(tables=stage.write_tables(checked=pa.table(photos, schema)))


@task("review_encoder")
def review_encoder(_: StageStore, identity: str, *, name: str) -> Receipt:
    """Says whether the encoder `is_misread`. `identity` is an argument so that other weights are reviewed anew."""
    from garner_ray.vision.weights import vectors_have_changed

    return Receipt(facts={"is_misread": vectors_have_changed(name)})
