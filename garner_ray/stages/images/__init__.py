"""embed-svi: one vector for each photo."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from pydantic import Field

from garner_ray.arrays import vector_column, vector_matrix
from garner_ray.errors import GarnerError
from garner_ray.printing import Summary
from garner_ray.settings import Choices, Option, Section, TextEncoding
from garner_ray.stages.declaration import AnyStage, Exports, Result, Run, Setup, Stage, offer
from garner_ray.stages.fetch import FETCH, SERVICES
from garner_ray.stages.images.sources import ENCODER_KEY as ENCODER_KEY
from garner_ray.stages.images.sources import PHOTO_ENDINGS as PHOTO_ENDINGS
from garner_ray.stages.images.sources import REVISION, listing_id, photos_changed
from garner_ray.stages.images.sources import UNKNOWN_ENCODER as UNKNOWN_ENCODER
from garner_ray.stages.images.sources import embedding_column as embedding_column
from garner_ray.stages.images.sources import encoder_id as encoder_id
from garner_ray.stages.images.sources import is_tar as is_tar
from garner_ray.stages.images.sources import list_photos as list_photos
from garner_ray.stages.images.waits import in_words
from garner_ray.stages.roads import ROADS
from garner_ray.store import files
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Receipt, Shards

PAPER_ENCODER = "ViT-L-14-quickgelu/openai"
_IMAGES_AT_ONCE = 4096


class ImageSettings(Section):
    source: Annotated[str | None, Option("--images", "DIR|TABLE", is_file=True, of_one_city=True)] = None
    """A folder of photos with EXIF positions, or a table of photos or of their embeddings."""
    encoding: TextEncoding = None
    """That of a table in a text file, such as `cp1250`."""
    enabled: Annotated[bool, Option("--no-images", affects_result=False)] = True
    """Whether photos are used. `--no-images` trains on roads alone."""
    encoder: Annotated[str, Option("--encoder", "NAME", affects_result=False)] = PAPER_ENCODER
    """An open_clip `model/weights`, a Hugging Face `owner/model`, `timm/<name>`, or a local folder."""
    batch_size: Annotated[int | None, Option(affects_result=False)] = Field(default=None, ge=1)
    """Pictures in one forward pass: 128 on a GPU and 16 on a CPU unless set."""
    shard_photos: Annotated[int | None, Option(affects_result=False)] = Field(default=None, ge=1, le=4096)
    """Photos that are encoded and stored together, and so the most that a worker can lose: 256 to 1,024 unless set."""
    encoders: Annotated[int | None, Option(affects_result=False)] = Field(default=None, ge=1)
    """Encoder actors. Unless set: one for each GPU that the photos can keep busy, or else one for each node."""
    keep_deleted: bool = True
    """A photo whose file was deleted after it was encoded stays in the city. False drops it."""


class Images(Result, frozen=True):
    places: Shards
    place_cells: list[list[int]]
    """The first and the last H3 cell in each file of `places`."""
    vectors: Shards
    rejects: Shards
    encoder: str
    encoder_id: str
    encoding: dict[str, Any] | None = None
    """The encoders' speed, if the run that made this result encoded anything."""
    revision: int = 1
    source: str | None = None
    watched: Shards | None = None
    listed_folder: str | None = None
    listing_id: str | None = None
    """What the first release kept of a folder in place of `watched`."""

    def __len__(self) -> int:
        return sum(file.rows for file in self.places)

    def with_vectors(self, city: CityStore) -> Iterator[pa.Table]:
        """In H3 order, however the vectors came to be stored."""
        for places in city.each_table(self.places):
            shards, rows = places["shard"].to_numpy(), places["row"].to_numpy()
            vectors = None
            for shard in np.unique(shards):
                stored = vector_matrix(city.read_table(self.vectors[shard], ["embedding"])["embedding"])
                vectors = np.empty((len(places), stored.shape[1]), np.float32) if vectors is None else vectors
                vectors[shards == shard] = stored[rows[shards == shard]]
            assert vectors is not None
            images = places.select(["image_id", "lon", "lat"]).append_column("embedding", vector_column(vectors))
            images = images.replace_schema_metadata({ENCODER_KEY: self.encoder_id})
            yield from (images[start : start + _IMAGES_AT_ONCE] for start in range(0, len(images), _IMAGES_AT_ONCE))


class EmbedPhotos(Stage[ImageSettings, Images]):
    name, command, settings, result = "images", "embed-svi", ImageSettings, Images
    summary = "encode street-level photos"
    headline = ("{images:,} images", "{rejected:,} rejected")
    remarks = {"kept": "kept without their files", "copies": "copies left out"}
    alternatives = (("images.source",), (FETCH.key("source"),))
    version = 2
    unused_because = "no photos are used"

    def run(self, run: Run) -> Receipt:
        from garner_ray.stages.images.work import embed_svi

        settings = run.settings.changed(self, source=self._photos(run)).of(self)
        area = run.result(ROADS).area if run.has(ROADS) else []
        return embed_svi(run.tasks, settings, run.source_ids, area, run.cluster)

    def preview(self, uri: str, settings: ImageSettings) -> Summary:
        from garner_ray.stages.images.preview import preview_photos

        return preview_photos(uri, settings.encoding)

    def _photos(self, setup: Setup) -> str | None:
        is_fetched = FETCH.applies_to(setup)
        return setup.city.uri(setup.result(FETCH).photos[0].path) if is_fetched else setup.settings.of(self).source

    def needs(self, setup: Setup) -> Sequence[AnyStage]:
        return [FETCH] if FETCH.applies_to(setup) and not self.is_turned_off(setup) else []

    def runs_after(self, setup: Setup) -> Sequence[AnyStage]:
        """Roads help to notice swapped coordinates, but photos can be encoded without them."""
        return [*self.needs(setup), *[ROADS] * setup.settings.of(ROADS).is_chosen]

    def sources(self, setup: Setup) -> dict[str, str | None]:
        settings = setup.settings.of(self)
        if settings.source and not files.exists(settings.source):
            last = setup.city.stage(self.name).manifest()
            is_encoded = last is None or bool(last.inputs.get("encoder"))
        else:
            is_encoded = not (settings.source and embedding_column(settings.source))
        return {"source": settings.source, "encoder": settings.encoder if is_encoded else None}

    def identify(self, setup: Setup, name: str, location: str) -> str | None:
        if name == "encoder":
            return encoder_id(location)
        # `other_change` looks into a folder.
        return location if files.is_folder(location) else files.source_id(location)

    def other_change(self, setup: Setup, result: Images) -> str | None:
        folder = result.listed_folder
        # With a source or an encoder that is gone, the vectors that there are stay in use.
        if result.revision < REVISION and self._can_encode(setup):
            return "garner-ray's method changed"
        if result.watched is not None and self._photos(setup) != result.source:
            changed = True  # The same table in another folder names other files.
        elif folder and files.is_s3(folder):
            changed = False  # Only a run lists a bucket, and only when it is asked to.
        elif folder and result.listing_id:
            changed = listing_id(folder) not in (None, result.listing_id)
        else:
            shards = setup.city.each_table(result.watched or [])
            watched = (file for shard in shards for file in zip(*shard.to_pydict().values(), strict=True))
            changed = photos_changed(watched, folder, keep_deleted=setup.settings.of(self).keep_deleted)
        return "photos changed" if changed else None

    def _can_encode(self, setup: Setup) -> bool:
        photos, encoder = self._photos(setup), self.sources(setup)["encoder"]
        return bool(photos and files.exists(photos) and encoder and encoder_id(encoder))

    def may_find_more(self, result: Images) -> bool:
        # S3 has no empty folders: one whose photos have all been deleted is gone, and has nothing new.
        return files.is_s3(folder := result.listed_folder or "") and files.is_folder(folder)

    def tidy(self, choices: Choices, folder: str) -> Choices:
        tidied: Choices = {}
        encoder = (choices.get("images.encoder") or "").removeprefix("local-dir:")
        if encoder and not files.is_s3(encoder):
            if files.is_folder(local := files.absolute(encoder, folder)):
                tidied["images.encoder"] = local
            elif encoder.startswith(("/", ".", "~")):
                raise GarnerError(f"--encoder {encoder} is not a folder. Check the path.")
        if "images.enabled" not in choices and (choices.get("images.source") or choices.get(FETCH.key("source"))):
            tidied["images.enabled"] = True
        return tidied

    def is_turned_off(self, setup: Setup) -> bool:
        return not setup.settings.of(self).enabled

    def applies_to(self, setup: Setup) -> bool:
        return bool(setup.settings.of(self).source) or FETCH.applies_to(setup)

    def files_for_workers(self, setup: Setup) -> list[str]:
        if not self.applies_to(setup):
            options = SERVICES | {"--images FOLDER_OR_TABLE": "your own photos", "--no-images": "roads alone"}
            raise offer(setup.city, "has no photos", "run", options)
        return super().files_for_workers(setup)

    def exports(self) -> Exports[Images]:
        return {
            "images": lambda city, result: result.with_vectors(city),
            "rejects": lambda city, result: city.each_table(result.rejects),
        }

    def details(self, result: Images, *, ran: bool) -> Summary | None:
        speed = result.encoding
        return Summary({"encoding": speed}, f"Encoded {in_words(speed)}") if ran and speed else None


IMAGES = EmbedPhotos()
