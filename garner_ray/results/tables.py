"""The public tables of a city, a shard at a time."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from garner_ray.errors import GarnerError
from garner_ray.freshness import COMMANDS
from garner_ray.imagery.sources import ENCODER_KEY
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Manifest, Receipt

TABLE_STAGES = {
    "roads": "roads",
    "credits": "fetch",
    "images": "images",
    "matches": "graphs",
    "rejects": "images",
    "embeddings": "train",
}


def finished(city: CityStore, stage: str) -> Manifest:
    manifest = city.stage(stage).manifest()
    if manifest is None:
        raise GarnerError(
            f"{city.name} has no result of {COMMANDS[stage]} yet. Run: garner {COMMANDS[stage]} {city.options()}"
        )
    return manifest


def image_shards(city: CityStore, manifest: Receipt) -> Iterator[pa.Table]:
    places = city.read_tables(manifest.tables["places"]).sort_by([("shard", "ascending"), ("row", "ascending")])
    starts = np.searchsorted(places["shard"].to_numpy(), np.arange(len(manifest.tables["vectors"]) + 1))
    for number, file in enumerate(manifest.tables["vectors"]):
        part = places[starts[number] : starts[number + 1]]
        vectors = city.read_table(file, ["embedding"])["embedding"].take(part["row"])
        yield part.select(["image_id", "lon", "lat"]).append_column("embedding", vectors)


def table_shards(city: CityStore, table: str) -> Iterator[pa.Table]:
    manifest = finished(city, TABLE_STAGES[table])
    if table == "images":
        for shard in image_shards(city, manifest):
            yield shard.replace_schema_metadata({ENCODER_KEY: manifest.facts["encoder_id"]})
    elif table == "embeddings":
        for roads, vectors in zip(manifest.uses["roads"], manifest.tables["embeddings"], strict=True):
            yield city.read_table(roads).add_column(1, "embedding", city.read_table(vectors)["embedding"])
    elif table == "credits":
        photos = city.read_table(manifest.file("photos"))
        paths = pc.replace_substring(photos["path"], "..", city.uri(), max_replacements=1)
        yield photos.drop_columns("path").append_column("path", paths)
    elif table not in manifest.tables:
        raise GarnerError(f"{city.name} was built with --no-images, so it has no {table}.")
    else:
        for file in manifest.tables[table]:
            yield city.read_table(file).replace_schema_metadata()
