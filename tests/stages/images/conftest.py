import hashlib

import numpy as np
import pyarrow as pa
import pytest

from garner_ray.arrays import vector_column
from garner_ray.execution.in_process import InProcessExecutor
from garner_ray.stages.images import Images, ImageSettings, work
from garner_ray.stages.images.batches import BATCH_SCHEMA, read_photo
from garner_ray.stages.images.cache import store_pack
from garner_ray.store.city import CityStore
from garner_ray.store.datasets import source_id
from garner_ray.store.manifest import Manifest, checksum
from garner_ray.vision.pictures import BadPictureError

_UNUSED_FIELDS = {"inputs": {}, "fingerprint": "", "finished_at": "", "seconds": 0, "tasks": {}, "libraries": {}}


class Recording(InProcessExecutor):
    """An executor that records the key and the item of each task that it is given."""

    def __init__(self, stage, calls=None, **fields):
        super().__init__(stage, **fields)
        self.calls = [] if calls is None else calls

    def map(self, label, task, items, **shared):
        items = list(items)
        self.calls += [(task.key, item) for item in items]
        return super().map(label, task, items, **shared)


class Embedder:
    """Runs embed-svi in this process, with receipts. A photo's vector is a hash of its file, so any bytes will do."""

    def __init__(self, store):
        self.city, self.read_photo = CityStore(str(store), "c"), read_photo

    @staticmethod
    def vector_of(content):
        return [float(byte) for byte in hashlib.sha256(content).digest()[:4]]

    def encode_photos(self, executor, pending, *_, group, run):
        for file in pending:
            photos = self.city.read_table(file).select(list(BATCH_SCHEMA))
            checksums, reasons, vectors = [], [], np.zeros((len(photos), 4), np.float32)
            for row, path in enumerate(photos["path"].to_pylist()):
                try:
                    content = self.read_photo(path)
                except BadPictureError as error:
                    checksums.append(None), reasons.append(str(error))
                    continue
                checksums.append(checksum(content)), reasons.append(None)
                vectors[row] = self.vector_of(content)
                self.encoded.append(photos["image_id"][row].as_py())
            photos = photos.append_column("checksum", pa.array(checksums, pa.string()))
            photos = photos.append_column("reason", pa.array(reasons, pa.string()))
            store_pack(executor.stage, group, [photos.append_column("embedding", vector_column(vectors))], run)

    def __call__(self, source, area=(), **settings):
        self.encoded, self.calls = [], []
        settings = ImageSettings(source=str(source), **settings)
        inputs = {"source": source_id(str(source)), "encoder": "hash"}
        self.result = work.embed_svi(Recording(self.city.stage("images"), self.calls), settings, inputs, list(area))
        self.city.stage("images").publish(Manifest(**dict(self.result), stage="images", **_UNUSED_FIELDS))
        self.images = {
            row["image_id"]: row for t in Images.of(self.result).with_vectors(self.city) for row in t.to_pylist()
        }
        rejects = self.city.read_tables(self.result.tables["rejects"]).to_pylist()
        self.rejects = sorted((row["image_id"], row["reason"]) for row in rejects)
        return self

    @property
    def vectors(self):
        return {name: row["embedding"] for name, row in self.images.items()}


@pytest.fixture
def embedder(monkeypatch):
    """Return a factory of `Embedder`s. Parts hold 5 photos and packs 3, so that a few photos need many of each."""

    def new(store):
        made = Embedder(store)
        monkeypatch.setattr(work, "encode_photos", made.encode_photos)
        return made

    monkeypatch.setattr("garner_ray.stages.images.parts.PART_ROWS", 5)
    monkeypatch.setattr("garner_ray.stages.images.parts.PACK_PHOTOS", 3)
    monkeypatch.setattr("garner_ray.stages.images.index.PLACES_ROWS", 4)
    monkeypatch.setattr("garner_ray.execution.shuffle.MOST_DIRECT_RECEIVERS", 2)
    return new


@pytest.fixture
def embed(embedder, tmp_path_factory):
    return embedder(tmp_path_factory.mktemp("store"))
