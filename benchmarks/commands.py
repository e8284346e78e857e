"""Whole commands, as a user waits for them, each beside its peer."""

import csv
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks.timing import Result, faster, seconds, within
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import CityStore

_BARE_RAY = """
from garner_ray.execution.ray.connection import connect
import torch
with connect():
    import ray
    ray.get(ray.remote(lambda: 1).remote())
"""
# Start-up weighs on the first.
_PHOTOS = (4096, 32_768)


def _python(*arguments: object) -> str:
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True, text=True).stdout


def _garner(*arguments: object, store: str | None = None) -> tuple[float, dict[str, Any]]:
    """Its seconds, and its stages. The store is a new one, unless it is given."""
    with tempfile.TemporaryDirectory() as new:
        command = ["-m", "garner_ray", *arguments, "--store", store or new, "--city", "c", "--json"]
        printed = []
        return seconds(lambda: printed.append(_python(*command))), json.loads(printed[0]).get("stages", {})


def _town(data: Path) -> Iterator[Result]:
    def run() -> None:
        _garner("run", "--no-images", "--roads", data / "osm/monaco.osm.pbf")

    quiet = seconds(run, 3)
    bare = seconds(lambda: _python("-c", _BARE_RAY), 3)
    yield within("`run --no-images` on Monaco, against importing torch and running one Ray task", quiet, bare, 2.5)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            busy = seconds(run, 3)
        finally:
            neighbour.kill()
    yield within("The same beside a busy loop, against its quiet time", busy, quiet, 2)


def _osmnx_seconds(extract: Path, porto: CityStore) -> float:
    """OSMnx reads XML and does not filter it, so the drivable ways are written out for it first, untimed."""
    import osmium
    import osmnx

    ways = porto.read_tables(ROADS.required(porto).roads)["osm_way_ids"]
    wanted = osmium.filter.IdFilter(set(ways.combine_chunks().flatten().to_pylist()))
    with osmium.BackReferenceWriter(xml := f"{porto.store}/porto.osm", ref_src=extract) as writer:
        for way in osmium.FileProcessor(extract, osmium.osm.WAY).with_filter(wanted):
            writer.add(way)
    return seconds(lambda: osmnx.graph_from_xml(xml, retain_all=True))


def _porto(data: Path) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as store:
        ours, _ = _garner("prepare-roads", "--roads", extract := data / "osm/porto.osm.pbf", store=store)
        yield faster("`prepare-roads` on Porto, against OSMnx", ours, _osmnx_seconds(extract, CityStore(store, "c")), 3)
        whole, stages = _garner("run", "--no-images", store=store)
        inputs = stages["compute-inputs"]["seconds"]
        yield Result("`compute-inputs` on Porto", f"{inputs:.1f} s", "", "", "under a minute", inputs < 60)
        yield Result("`run --no-images` on Porto, after `prepare-roads`", f"{whole:.1f} s", "", "", "stated", True)


def _encoding(data: Path, photos: int) -> Result:
    from benchmarks.encoder import RESNET, bare_seconds_per_image
    from garner_ray.devices import has_fast_bf16
    from garner_ray.vision.encoders import Encoder

    rows = list(csv.DictReader((data / "london/photos.csv").read_text().splitlines()))
    repeated = enumerate(islice(cycle(rows), photos))
    lines = [f"{n},{data / 'london' / row['path']},{row['lon']},{row['lat']}" for n, row in repeated]
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as table:
        print("id,path,lon,lat", *lines, sep="\n", file=table, flush=True)
        whole, _ = _garner("embed-svi", "--images", table.name, "--encoder", RESNET)
    cpu, target = ("with bf16", 1.5) if has_fast_bf16() else ("without bf16", 1)
    work = f"`embed-svi` for each of {photos:,} photos, against the bare fp32 model, on a CPU {cpu}"
    return faster(work, whole / photos, bare_seconds_per_image(Encoder(RESNET)), target)


def _baltimore(data: Path) -> Iterator[Result]:
    extract = data / "osm/baltimore.osm.pbf"
    ours, _ = _garner("run", "--no-images", "--roads", extract)
    if not find_spec("srai"):
        yield Result("`run --no-images` on Baltimore", f"{ours:.1f} s", "srai is not installed", "", "stated", True)
        return
    with tempfile.TemporaryDirectory() as folder:
        peer = seconds(lambda: _python("-m", "benchmarks.highway2vec", extract, f"{folder}/vectors.parquet"))
    yield replace(faster("`run --no-images` on Baltimore, against srai's Highway2Vec", ours, peer, 0), target="stated")


def measure(data: Path) -> Iterator[Result]:
    yield from _town(data)
    yield from _porto(data)
    yield from (_encoding(data, photos) for photos in _PHOTOS)
    yield from _baltimore(data)
