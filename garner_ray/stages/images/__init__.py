"""The embed-svi stage, which turns each photo into one vector."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from pydantic import Field

from garner_ray.arrays import vector_column, vector_matrix
from garner_ray.errors import GarnerError
from garner_ray.execution.capacity import Capacity, Workers
from garner_ray.printing import Summary
from garner_ray.settings import Choices, Option, Section, Settings, TextEncoding
from garner_ray.stages.declaration import AnyStage, Exports, Result, Run, Setup, Stage, Staleness, error_with_options
from garner_ray.stages.fetch import FETCH, SERVICE_OPTIONS
from garner_ray.stages.images.sources import ENCODER_KEY as ENCODER_KEY
from garner_ray.stages.images.sources import PHOTO_ENDINGS as PHOTO_ENDINGS
from garner_ray.stages.images.sources import REVISION, folder_changed, watched_files_changed
from garner_ray.stages.images.sources import UNKNOWN_ENCODER as UNKNOWN_ENCODER
from garner_ray.stages.images.sources import embedding_column as embedding_column
from garner_ray.stages.images.sources import encoder_id as encoder_id
from garner_ray.stages.images.sources import is_tar as is_tar
from garner_ray.stages.images.sources import list_photos as list_photos
from garner_ray.stages.images.throughput import describe_throughput
from garner_ray.stages.roads import ROADS
from garner_ray.store import datasets, files
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Receipt, Shards

PAPER_ENCODER = "ViT-L-14-quickgelu/openai"
CORE_S_FOR_A_PHOTO = {
    PAPER_ENCODER: 1.4, "ViT-B-32-quickgelu/openai": 0.06, "facebook/dinov2-small": 0.08, "timm/resnet18.a1_in1k": 0.02,
}  # fmt: skip
"""Seconds on one core. In this order they take 160, 9, 12 and 3.6 GFLOP a photo."""
MOST_FILES_CHECKED = 100_000
"""The most photo files that the driver checks for changes, in about a second. Beyond that, a run's workers do it."""
_MOST_OBJECTS_CHECKED = 10_000
"""That limit for photos on S3."""
_EXPORT_BATCH_ROWS = 4096
BATCH_PHOTOS = 256
# A V100 takes about a second for a batch, and a new node takes minutes to start.
_BATCHES_FOR_A_GPU = 32


class ImageSettings(Section):
    """Where the photos are, and how to encode them."""

    source: Annotated[str | None, Option("--images", "DIR|TABLE", is_file=True, of_one_city=True)] = None
    """A folder of photos with EXIF positions, or a table of photos or of their embeddings."""
    encoding: TextEncoding = None
    """The text encoding of the table, such as `cp1250`."""
    enabled: Annotated[bool, Option("--no-images", affects_result=False)] = True
    """Whether photos are used. `--no-images` trains on roads alone."""
    encoder: Annotated[str, Option("--encoder", "NAME", affects_result=False)] = PAPER_ENCODER
    """An open_clip `model/weights`, a Hugging Face `owner/model`, `timm/<name>`, or a local folder."""
    batch_size: Annotated[int | None, Option(affects_result=False)] = Field(default=None, ge=1)
    """The number of pictures in one forward pass: 128 on a GPU and 16 on a CPU unless set."""
    shard_photos: Annotated[int | None, Option(affects_result=False)] = Field(default=None, ge=1, le=4096)
    """How many photos are stored together, and so the most that a crashed worker loses: 256 to 1,024 unless set."""
    encoders: Annotated[int | None, Option(affects_result=False)] = Field(default=None, ge=1)
    """The number of encoder workers. Unless set: one for each GPU that the photos can keep busy, or else each node."""
    keep_deleted: bool = True
    """Whether a photo stays in the city when its file is deleted after it was encoded."""


class Images(Result, frozen=True):
    """A city's encoded photos: their positions, their vectors, the rejected ones, and the encoder."""

    places: Shards
    place_cells: list[list[int]]
    """The first and the last H3 cell in each file of `places`."""
    place_packs: list[list[int]]
    """For each file of `places`, the indices of the files of `vectors` that hold its photos' vectors."""
    vectors: Shards
    rejects: Shards
    encoder: str
    encoder_id: str
    encoding: dict[str, Any] | None = None
    """The encoders' speed, if the run that made this result encoded anything."""
    revision: int = REVISION
    source: str | None = None
    watched: Shards | None = None
    watches_s3: bool = False
    """Whether `watched` includes files on S3, which earlier releases left out."""
    listed_folder: str | None = None
    cache_tables = ("source_rows", "source_listing", "keys")

    def __len__(self) -> int:
        return sum(file.rows for file in self.places)

    @property
    def has_unwatched_files(self) -> bool:
        """Whether `watched` lacks some of the photos' files."""
        if self.watches_s3 or self.watched is None or is_tar(self.source or ""):
            return False
        count = sum(file.rows for file in self.watched)
        if self.listed_folder:
            return count == 0 and files.is_s3(self.listed_folder)
        return count < len(self)

    def is_quick_to_check(self, city: CityStore) -> bool:
        """Whether the driver can check the photos' files for changes in about a second."""
        count = sum(file.rows for file in self.watched or [])
        if count > MOST_FILES_CHECKED:
            return False
        if not self.watched or count <= _MOST_OBJECTS_CHECKED:
            return True
        paths = city.read_table(self.watched[0], ["path"])["path"].to_pylist()
        return not any(map(files.is_s3, paths))

    def with_vectors(self, city: CityStore) -> Iterator[pa.Table]:
        """Yield tables of the photos' ids, positions and vectors, in H3 order."""
        for places in city.each_table(self.places):
            shards = places["shard"].to_numpy()
            rows = places["row"].to_numpy()
            vectors = None
            for shard in np.unique(shards):
                stored = vector_matrix(city.read_table(self.vectors[shard], ["embedding"])["embedding"])
                if vectors is None:
                    vectors = np.empty((len(places), stored.shape[1]), np.float32)
                vectors[shards == shard] = stored[rows[shards == shard]]
            assert vectors is not None
            images = places.select(["image_id", "lon", "lat"]).append_column("embedding", vector_column(vectors))
            images = images.replace_schema_metadata({ENCODER_KEY: self.encoder_id})
            yield from (images.slice(start, _EXPORT_BATCH_ROWS) for start in range(0, len(images), _EXPORT_BATCH_ROWS))


class EmbedPhotos(Stage[ImageSettings, Images]):
    """The stage that gives each photo a vector, from an encoder or from the user's table."""

    name = "images"
    command = "embed-svi"
    settings = ImageSettings
    result = Images
    summary = "encode street-level photos"
    headline = ("{images:,} images", "{rejected:,} rejected")
    remarks = {"kept": "kept without their files", "copies": "copies left out"}
    alternatives = (("images.source",), (FETCH.key("source"),))
    version = 2
    unused_because = "no photos are used"

    def run(self, run: Run) -> Receipt:
        from garner_ray.stages.images.work import embed_svi

        settings = run.settings.changed(self, source=self._source_uri(run)).of(self)
        area = run.result(ROADS).area if run.has(ROADS) else []
        return embed_svi(run.executor, settings, run.source_ids, area)

    def preview(self, uri: str, settings: ImageSettings) -> Summary:
        """Summarise how the first photos of a table, a folder or a tar would be read."""
        from garner_ray.stages.images.preview import preview_photos

        return preview_photos(uri, settings.encoding)

    def _source_uri(self, setup: Setup) -> str | None:
        """Return the table of the downloaded photos, if the city downloads any, or else the user's source."""
        if FETCH.applies_to(setup):
            return setup.city.uri(setup.result(FETCH).photos[0].path)
        return setup.settings.of(self).source

    def count_photos(self, setup: Setup, *, most: float = math.inf) -> int:
        """Return about how many photos the city's source has. Counting stops once there are `most`."""
        from garner_ray.stages.images.counting import count_photos

        if FETCH.applies_to(setup):
            return setup.result(FETCH).photos[0].rows
        settings = setup.settings.of(self)
        try:
            return count_photos(settings.source, settings.encoding, most) if settings.source else 0
        except (GarnerError, OSError, pa.ArrowException):  # Running the stage says what is wrong.
            return 0

    def workers_for(self, settings: ImageSettings, photos: int, capacity: Capacity) -> Workers:
        """Return the encoders that so many photos keep busy."""
        batches = max(1, math.ceil(photos / (settings.shard_photos or BATCH_PHOTOS)))
        encoders = capacity.encoders(settings.encoders, useful_gpus=math.ceil(batches / _BATCHES_FOR_A_GPU))
        return replace(encoders, count=min(encoders.count, batches))

    def fetch_weights(self, encoder: str) -> None:
        """Bring an encoder's files into this machine's cache, or raise an error."""
        from garner_ray.vision.weights import fetch_weights

        fetch_weights(encoder)

    def check_weights(self, setup: Setup) -> None:
        """Raise an error if a city's first photos need an encoder that this machine neither has nor can download."""
        from garner_ray.vision.hub import is_cut_off

        encoder = self.sources(setup)["encoder"]
        if encoder and self.applies_to(setup) and not self.finished(setup.city) and is_cut_off(encoder):
            self.fetch_weights(encoder)

    def needs(self, setup: Setup) -> Sequence[AnyStage]:
        return [FETCH] if FETCH.applies_to(setup) and not self.is_turned_off(setup) else []

    def sources(self, setup: Setup) -> dict[str, str | None]:
        settings = setup.settings.of(self)
        if settings.source and not files.exists(settings.source):
            last = setup.city.stage(self.name).manifest()
            is_encoded = last is None or bool(last.inputs.get("encoder"))
        else:
            is_encoded = not (settings.source and embedding_column(settings.source))
        return {"source": settings.source, "encoder": settings.encoder if is_encoded else None}

    def source_ids(self, setup: Setup) -> dict[str, str | None]:
        source, encoder = self.sources(setup).values()
        # A folder is identified by its path here. `verify` checks its files.
        source_id = source and (source if files.is_folder(source) else datasets.source_id(source))
        return {"source": source_id, "encoder": encoder and encoder_id(encoder)}

    def verify(self, setup: Setup, result: Images) -> Staleness | None:
        city = setup.city
        folder = result.listed_folder
        watched = result.watched
        # If the source or the encoder is gone, the existing vectors stay in use.
        if result.revision < REVISION and self._can_encode(setup):
            return Staleness("changed", "garner-ray's method changed")
        if watched is None:
            return None
        if self._source_uri(setup) != result.source:  # The same table in another folder names other files.
            return Staleness("changed", "photos changed")
        if FETCH.applies_to(setup) and files.is_s3(city.store):  # Downloads never change, and the check is slow.
            return None
        if result.has_unwatched_files:
            return Staleness("changed", "its photos on S3 have no versions yet") if self._can_encode(setup) else None
        if not result.is_quick_to_check(city):
            count = sum(file.rows for file in watched)
            return Staleness("unchecked", f"only a run checks its {count:,} files") if self._can_encode(setup) else None
        keep_deleted = setup.settings.of(self).keep_deleted
        if folder:
            changed = folder_changed(city, folder, watched, ignore_deleted=keep_deleted)
        else:
            changed = any(watched_files_changed(city, shard, ignore_deleted=keep_deleted) for shard in watched)
        return Staleness("changed", "photos changed") if changed else None

    def _can_encode(self, setup: Setup) -> bool:
        """Whether the photos' source and the encoder are both still there."""
        photos = self._source_uri(setup)
        encoder = self.sources(setup)["encoder"]
        return bool(photos and files.exists(photos) and encoder and encoder_id(encoder))

    def normalise_choices(self, choices: Choices, folder: str) -> Choices:
        tidied: Choices = {}
        encoder = (choices.get("images.encoder") or "").removeprefix("local-dir:")
        if encoder and not files.is_s3(encoder):
            local = files.absolute(encoder, folder)
            if files.is_folder(local):
                tidied["images.encoder"] = local
            elif encoder.startswith(("/", ".", "~")):
                raise GarnerError(f"--encoder {encoder} is not a folder. Check the path.")
        if "images.enabled" not in choices and (choices.get("images.source") or choices.get(FETCH.key("source"))):
            tidied["images.enabled"] = True
        return tidied

    def loadable_encoder(self, settings: Settings, encoder: str, known_id: str | None) -> str | None:
        """Return a name that loads the encoder which made a result's vectors, or None if it is unknown or gone."""
        # A folder of weights is identified by its checksum, so the city's settings may say where it has moved to.
        for name in (encoder, settings.of(self).encoder):
            if name != UNKNOWN_ENCODER and not name.startswith("folder-") and encoder_id(name) == known_id:
                return name
        return None

    def originals(
        self, city: CityStore, result: Images, image_ids: Sequence[str], sources: Sequence[str]
    ) -> Callable[[str], tuple[bytes, bool | None] | None]:
        """Return a function from an id to the photo's bytes and whether it is a panorama, or None if it is gone.

        `sources` are the places where the photos' folder or table may be now.
        """
        from garner_ray.stages.images.originals import Originals

        return Originals(city.stage(self.name), result, image_ids, sources).read

    def is_turned_off(self, setup: Setup) -> bool:
        """Whether the settings say to use no photos."""
        return not setup.settings.of(self).enabled

    def applies_to(self, setup: Setup) -> bool:
        return bool(setup.settings.of(self).source) or FETCH.applies_to(setup)

    def files_for_workers(self, setup: Setup) -> list[str]:
        if not self.applies_to(setup):
            options = SERVICE_OPTIONS | {"--images FOLDER_OR_TABLE": "your own photos", "--no-images": "roads alone"}
            raise error_with_options(setup.city, "has no photos", "run", options)
        return super().files_for_workers(setup)

    def exports(self) -> Exports[Images]:
        return {
            "images": lambda city, result: result.with_vectors(city),
            "rejects": lambda city, result: city.each_table(result.rejects),
        }

    def details(self, result: Images, *, ran: bool) -> Summary | None:
        speed = result.encoding
        return Summary({"encoding": speed}, f"Encoded {describe_throughput(speed)}") if ran and speed else None


IMAGES = EmbedPhotos()
