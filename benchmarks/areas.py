"""`compute-inputs` on Manhattan with a layer of overlapping circles: its time, memory and store as the circles grow."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import geopandas as gpd
import numpy as np

from benchmarks.timing import Result, within

CIRCLES = 4000
RADIUS_M = 500
COLUMNS = 20


def _write_circles(roads: Path, count: int, target: Path) -> None:
    streets = gpd.read_file(roads, layer="edges")
    rng = np.random.default_rng(0)
    streets = streets.to_crs(streets.estimate_utm_crs()).sample(count, replace=True, random_state=rng)
    centres = streets.interpolate(rng.random(count), normalized=True).to_numpy()
    values = {f"value{number}": rng.random(count) for number in range(COLUMNS)}
    gpd.GeoDataFrame(values, geometry=gpd.GeoSeries(centres, crs=streets.crs).buffer(RADIUS_M)).to_file(target)


def _cost(roads: Path, circles: int) -> tuple[float, float, float]:
    """Return the command's CPU seconds, its peak memory in MB, and the MB that it stores."""
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store")
        layer = Path(folder, "circles.gpkg")
        options = ["--store", store, "--city", "c", "--roads", roads, "--no-images"]
        if circles:
            _write_circles(roads, circles, layer)
            options += ["--layer", f"x={layer}"]
        command = [sys.executable, "-m", "garner_ray", "compute-inputs", *map(str, options)]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
        memory_mb = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        return usage.ru_utime + usage.ru_stime, memory_mb, sum(file.stat().st_size for file in store.rglob("*")) / 1e6


def measure(data: Path) -> Iterator[Result]:
    """Measure what a layer of circles adds to `compute-inputs`, and how that grows with ten times as many."""
    # Manhattan is one shard, so its work stays in the command's own process.
    bare, few, many = (np.array(_cost(data / "manhattan/roads.gpkg", count)) for count in (0, CIRCLES, 10 * CIRCLES))
    seconds, memory_mb, stored_mb = few - bare
    work = f"What a layer of {CIRCLES:,} circles adds to `compute-inputs`"
    ours = f"{seconds:.1f} s of CPU, {memory_mb:,.0f} MB of memory, {stored_mb:.0f} MB stored"
    yield Result(work, ours, "", "", "under 1 GB of memory", memory_mb < 1000)
    yield within(f"What {10 * CIRCLES:,} circles add, against {CIRCLES:,}", (many - bare)[0], seconds, 12)
