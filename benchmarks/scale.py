"""Time and memory as a city grows tenfold, and as the photos do. It needs about 40 GB of disk."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pyarrow.parquet as pq

from benchmarks.photos import synthetic_jpeg
from benchmarks.synthetic import photo_table, write_city
from benchmarks.timing import seconds
from garner_ray.store import files


def watch(*arguments: object) -> tuple[dict[str, Any], dict[str, str]]:
    """Run `garner`. Return its JSON summary, and its time and the peak resident memory of its processes."""
    started = time.monotonic()
    peaks = Counter[str]()
    command = [sys.executable, "-m", "garner_ray", *map(str, arguments), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
        driver = psutil.Process(run.pid)
        while run.poll() is None:
            with suppress(psutil.Error):
                sizes = [process.memory_info().rss for process in (driver, *driver.children(recursive=True))]
                peaks |= Counter(driver=sizes[0], largest=max(sizes))
            time.sleep(0.1)
        if run.returncode:
            raise SystemExit(run.returncode)
        summary = json.loads(run.communicate()[0])
    return summary, {
        "time": f"{time.monotonic() - started:,.1f} s",
        "driver": f"{peaks['driver'] / 2**20:,.0f} MiB",
        "largest process": f"{peaks['largest'] / 2**20:,.0f} MiB",
    }


def city(roads: int) -> dict[str, str]:
    """Return the time and memory of `garner run` on a synthetic grid of so many roads, with image vectors."""
    with tempfile.TemporaryDirectory() as name:
        write_city(Path(name), roads, roads * 5 // 3)
        sources = ["--roads", f"{name}/roads.parquet", "--images", f"{name}/images.parquet"]
        summary, costs = watch("run", "--store", name, "--city", "grid", *sources)
    stages = summary["stages"]
    recall = str(stages["build-graphs"]["counts"].get("knn_recall", "exact"))
    return {name: f"{stage['seconds']:,.0f} s" for name, stage in stages.items()} | costs | {"kNN recall": recall}


def photos(count: int) -> dict[str, str]:
    """Return the costs of encoding so many synthetic photos on Ray, and of adding 100, with a tiny encoder."""
    from tests.made_up import street_grid, write_tiny_clip

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        where = ["--store", name, "--city", "photos"]
        (folder / "clip").mkdir()
        for number in range(100):
            (folder / f"{number}.jpg").write_bytes(synthetic_jpeg(number, (96, 72), progressive=False))
        table = folder / "photos.parquet"
        encoder = write_tiny_clip(folder / "clip")
        street_grid(40, lon=1.08, lat=1.08).to_file(folder / "roads.gpkg")
        costs = {}
        options = ["--images", table, "--encoder", encoder, "--set", "runtime.ray=always"]
        for label, rows in (("Encoding", count), ("Adding 100", count + 100)):
            pq.write_table(photo_table(rows, lambda number: f"{number % 100}.jpg"), table)
            summary, costs[label] = watch("embed-svi", *where, *options)
        assert summary["stages"]["embed-svi"]["counts"]["encoded"] == 100
        stored = len(files.walk(f"{name}/photos/images"))
        watch("train", *where, "--roads", folder / "roads.gpkg", "--steps", 0)
        export = seconds(lambda: watch("export", *where, "--out", folder / "embeddings.parquet"), 5)
    found = {f"{label}: {what}": cost for label, each in costs.items() for what, cost in each.items()}
    return found | {"`export`": f"{export:.2f} s", "Files in the store": f"{stored:,}"}


def main() -> None:
    """Print a table for growing cities, and one for growing numbers of photos."""
    from garner_ray.printing import markdown_table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--roads", type=int, nargs="*", default=[120_000, 1_200_000])
    parser.add_argument("--photos", type=int, nargs="*", default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    for unit, run, counts in (("roads", city, arguments.roads), ("photos", photos, arguments.photos)):
        found = {f"{count:,} {unit}": run(count) for count in counts}
        if found:
            rows = [[name, *(column[name] for column in found.values())] for name in next(iter(found.values()))]
            print(markdown_table([["", *found], *rows]), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
