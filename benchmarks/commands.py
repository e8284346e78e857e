"""Whole commands, as a user waits for them, each beside its peer."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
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


def _python(*arguments: object) -> str:
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True, text=True).stdout


def time_garner(*arguments: object, store: str | None = None) -> tuple[float, dict[str, Any]]:
    """Run a command, in a new store unless one is given. Return its seconds, and the summary of each stage."""
    with tempfile.TemporaryDirectory() as new:
        command = ["-m", "garner_ray", *arguments, "--store", store or new, "--city", "c", "--json"]
        started = time.perf_counter()
        printed = _python(*command)
        return time.perf_counter() - started, json.loads(printed).get("stages", {})


def _town(data: Path) -> Iterator[Result]:
    def run() -> None:
        time_garner("run", "--no-images", "--roads", data / "osm/monaco.osm.pbf")

    quiet = seconds(run, 3)
    bare = seconds(lambda: _python("-c", _BARE_RAY), 3)
    yield within("`run --no-images` on Monaco, against importing torch and running one Ray task", quiet, bare, 2.5)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            busy = seconds(run, 3)
        finally:
            neighbour.kill()
    yield within("Monaco beside a busy loop, against its time on a quiet machine", busy, quiet, 2)


def _osmnx_seconds(extract: Path, porto: CityStore) -> float:
    """Time OSMnx on the city's drivable ways. It cannot filter a file, so they are written out first, untimed."""
    import osmium
    import osmnx

    ways = porto.read_tables(ROADS.required(porto).roads)["osm_way_ids"]
    wanted = osmium.filter.IdFilter(set(ways.combine_chunks().flatten().to_pylist()))
    xml = f"{porto.store}/porto.osm"
    with osmium.BackReferenceWriter(xml, ref_src=extract) as writer:
        for way in osmium.FileProcessor(extract, osmium.osm.WAY).with_filter(wanted):
            writer.add(way)
    return seconds(lambda: osmnx.graph_from_xml(xml, retain_all=True))


def _porto(data: Path) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as store:
        extract = data / "osm/porto.osm.pbf"
        ours, _ = time_garner("prepare-roads", "--roads", extract, store=store)
        yield faster("`prepare-roads` on Porto, against OSMnx", ours, _osmnx_seconds(extract, CityStore(store, "c")), 3)
        whole, stages = time_garner("run", "--no-images", store=store)
        inputs = stages["compute-inputs"]["seconds"]
        yield Result("`compute-inputs` on Porto", f"{inputs:.1f} s", "", "", "under a minute", inputs < 60)
        yield Result("`run --no-images` on Porto, after `prepare-roads`", f"{whole:.1f} s", "", "", "stated", True)


def _baltimore(data: Path) -> Iterator[Result]:
    extract = data / "osm/baltimore.osm.pbf"
    ours, _ = time_garner("run", "--no-images", "--roads", extract)
    if not find_spec("srai"):
        yield Result("`run --no-images` on Baltimore", f"{ours:.1f} s", "srai is not installed", "", "stated", True)
        return
    with tempfile.TemporaryDirectory() as folder:
        peer = seconds(lambda: _python("-m", "benchmarks.highway2vec", extract, f"{folder}/vectors.parquet"))
    yield replace(faster("`run --no-images` on Baltimore, against srai's Highway2Vec", ours, peer, 0), target="stated")


def _raleigh(data: Path) -> Result:
    sources = ["--roads", data / "raleigh/roads.gpkg", "--images", data / "raleigh/clip_vectors.parquet"]
    whole, stages = time_garner("run", *sources)
    roads = stages["prepare-roads"]["counts"]["roads"]
    ours = f"{whole:.1f} s, of which `train` takes {stages['train']['seconds']:.1f} s"
    return Result(f"`run` on Raleigh's {roads:,} roads and its photos' vectors", ours, "", "", "stated", True)


def measure(data: Path) -> Iterator[Result]:
    """Time whole runs of the default recipes on Monaco, Porto, Baltimore and Raleigh."""
    yield from _town(data)
    yield from _porto(data)
    yield from _baltimore(data)
    yield _raleigh(data)
