"""Counts the requests and bytes that the store is sent, as a city grows 16 times, and as 100 photos are added.

Parts and shards are small, so that a small city has many. The store is a stand-in for S3 in memory, and the encoder
is a stand-in too. Reading the photos themselves, one request each, is not counted.
"""

import argparse
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import shapely

from benchmarks import simulated
from benchmarks.synthetic import DIM, write_city
from garner_ray.arrays import Array
from garner_ray.execution.in_process import InProcessExecutor
from garner_ray.pipeline.running import Pipeline
from garner_ray.printing import markdown_table
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.images import IMAGES, encoding
from garner_ray.stages.images.tuning import Tuning
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import CityStore

PART_PHOTOS = 256
PACK_PHOTOS = 32
BATCH_PHOTOS = 1
PLACES_ROWS = 100
SHARD_ROADS = 64
"""In the product they are 131,072, 16,384, 256, 50,000 and 16,000."""
ADDED = 100
_DISTRICT_DEGREES = 0.01
_GROUPS = {
    "matching": ("find_halo", "send_to_halos", "match_photos", "summarise"),
    "kNN search": ("search_part",),
}


class CountingS3:
    """The calls of s3fs that the store makes. `costs` has the requests and bytes of whatever `doing` names."""

    def __init__(self) -> None:
        self.objects: dict[str, bytes] = {}
        self.costs: dict[str, Counter[str]] = defaultdict(Counter)
        self.doing = ""

    def _count(self, size: int = 0, requests: int = 1, *, is_piece: bool = False) -> None:
        self.costs[self.doing].update(requests=requests, bytes=size, pieces=is_piece)

    def cat_file(self, uri: str, start: int | None = None, end: int | None = None) -> bytes:
        """Return an object's bytes, or a range of them."""
        data = self.objects.get(uri, b"")[start:end]
        self._count(len(data), is_piece=uri.endswith(".pieces"))
        if uri not in self.objects:
            raise FileNotFoundError(uri)
        return data

    def pipe_file(self, uri: str, data: bytes) -> None:
        """Store bytes as an object."""
        self._count(len(data))
        self.objects[uri] = data

    def rm_file(self, uri: str) -> None:
        """Delete an object."""
        self._count()
        self.objects.pop(uri, None)

    def info(self, uri: str) -> dict[str, Any]:
        """Return an object's size and type."""
        self._count()
        if uri not in self.objects:
            raise FileNotFoundError(uri)
        return {"size": len(self.objects[uri]), "type": "file", "ETag": hash(self.objects[uri])}

    def call_s3(self, _: str, **request: str) -> dict[str, Any]:
        """Answer a request to list a prefix, in one page."""
        bucket = f"s3://{request['Bucket']}/"
        found = {uri: data for uri, data in list(self.objects.items()) if uri.startswith(bucket + request["Prefix"])}
        self._count(requests=1 + len(found) // 1000)
        listed = [
            {"Key": uri.removeprefix(bucket), "Size": len(data), "ETag": hash(data)} for uri, data in found.items()
        ]
        return {"Contents": listed}


class _RandomEncoder:
    overflows = 0

    def __init__(self, weights: Callable[[], simulated.Weights], *_: object) -> None:
        self.framing = weights().framing
        self._rng = np.random.default_rng(0)

    def encode(self, pixels: Array, views: Array) -> Array:
        return self._rng.random((len(views), DIM), np.float32)


def _photos(numbers: range, streets: Array) -> pa.Table:
    rng = np.random.default_rng(numbers.start)
    points = shapely.line_interpolate_point(
        rng.choice(streets, len(numbers)), rng.random(len(numbers)), normalized=True
    )
    lon, lat = shapely.get_coordinates(points).T
    return pa.table({"id": numbers, "lon": lon, "lat": lat, "path": [f"s3://photos/{n}.jpg" for n in numbers]})


def measure(parts: int) -> Iterator[dict[str, Counter[str]]]:
    """Yield the requests and bytes of a first run by stage, and then those of adding photos to one district."""
    s3 = CountingS3()
    run_each = InProcessExecutor.run_each

    def by_group(executor: InProcessExecutor, name: str, function: Callable[[Any], Any], *rest: Any) -> Iterator[Any]:
        before = s3.doing
        s3.doing = next((group for group, keys in _GROUPS.items() if name in keys), before)
        yield from run_each(executor, name, function, *rest)
        s3.doing = before

    with (
        tempfile.TemporaryDirectory() as folder,
        patch("garner_ray.store.files._s3", lambda: s3),
        patch("garner_ray.execution.ray.executor._SECONDS_WORTH_RAY", np.inf),
        patch.object(InProcessExecutor, "run_each", by_group),
        patch.multiple("garner_ray.stages.images.parts", PART_ROWS=PART_PHOTOS, PACK_PHOTOS=PACK_PHOTOS),
        patch("garner_ray.stages.images.index.PLACES_ROWS", PLACES_ROWS),
        patch.multiple(
            encoding, new_encoder=_RandomEncoder, _load_weights=simulated.load_weights, _tune=lambda *_: Tuning()
        ),
        patch("garner_ray.stages.images.steps.decode_batch", simulated.blank_pictures),
        # Long blocks, so that a shard covers as much ground as a real one, and its halo is as small a share of that.
        patch("benchmarks.synthetic._BLOCK_DEGREES", 0.001 * np.sqrt(16_000 / SHARD_ROADS)),
        Pipeline() as pipeline,
    ):
        write_city(Path(folder), roads=parts * SHARD_ROADS, photos=0)
        city = CityStore("s3://store", "grid")
        choices = {"roads.source": f"{folder}/roads.parquet", "roads.shard_roads": SHARD_ROADS, "runtime.device": "cpu"}
        pipeline.run(city, ROADS, choices)
        streets = shapely.from_wkb(pq.read_table(f"{folder}/roads.parquet")["geometry"])
        photos = _photos(range(parts * PART_PHOTOS), streets)
        district = streets[shapely.dwithin(streets, shapely.centroid(streets[0]), _DISTRICT_DEGREES)]
        # As in the product, a part of the index holds the vectors of about five shards.
        choices |= {"images.source": f"{folder}/photos.parquet", "images.shard_photos": BATCH_PHOTOS}
        choices |= {"images.encoder": "stand-in", "graphs.index_mib": 5 * SHARD_ROADS * DIM * 4 / 2**20}
        for table in (photos, pa.concat_tables([photos, _photos(range(len(photos), len(photos) + ADDED), district)])):
            pq.write_table(table, f"{folder}/photos.parquet", row_group_size=PART_PHOTOS)
            s3.costs.clear()
            for stage in (IMAGES, GRAPHS):
                s3.doing = stage.command if stage is IMAGES else f"the rest of {stage.command}"
                pipeline.run(city, stage, choices)
            yield dict(s3.costs)


def main() -> None:
    """Print the requests and bytes of each stage, for each size of city."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", type=int, nargs="+", default=[16, 256])
    runs = {
        f"{parts} parts, {run}": costs
        for parts in parser.parse_args().parts
        for run, costs in zip(("first run", f"{ADDED} more"), measure(parts), strict=True)
    }
    for costs in runs.values():
        costs["In all"] = sum(costs.values(), Counter())
    rows = [
        [group, *(f"{costs[group]['requests']:,} / {costs[group]['bytes'] / 2**20:,.1f}" for costs in runs.values())]
        for group in next(iter(runs.values()))
    ]
    rows.append(["Of those, reads of shuffles", *(f"{costs['In all']['pieces']:,}" for costs in runs.values())])
    print(markdown_table([["Requests / MiB", *runs], *rows]))


if __name__ == "__main__":
    main()
