"""Many towns in one command, against a shell loop on release 0.3.0; and the plan of a run against its bill."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.timing import Result, faster, seconds

_RELEASE = "7471646"
_REPOSITORY = Path(__file__).parents[1]
_GARNER = [sys.executable, "-m", "garner_ray"]


def _run_many(maps: Path, store: Path) -> tuple[float, int]:
    """Return the command's seconds, and the most memory that its driver held."""
    started = time.perf_counter()
    command = [*_GARNER, "run", "--cities", str(maps), "--store", str(store), "--no-images"]
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            peak = max(peak, driver.memory_info().rss)
            time.sleep(0.2)
    assert len(list(store.glob("*/train/manifest.json"))) == len(list(maps.iterdir())) - 1
    return time.perf_counter() - started, peak


def _loop_on_release(maps: Path, folder: Path) -> float:
    source = folder / "release"
    archive = subprocess.check_output(["git", "archive", _RELEASE], cwd=_REPOSITORY)
    source.mkdir()
    subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
    environment = os.environ | {"PYTHONPATH": f"{source}{os.pathsep}{source / 'src'}"}

    def loop() -> None:
        for path in sorted(maps.iterdir()):
            options = ["--city", path.name.partition(".")[0], "--roads", str(path), "--store", str(folder / "loop")]
            subprocess.run([*_GARNER, "run", "--no-images", *options], cwd=source, env=environment, capture_output=True)

    taken = seconds(loop)
    assert len(list(folder.glob("loop/*/train/manifest.json"))) == len(list(maps.iterdir())) - 1
    return taken


def _with_truncated(towns: list[Path], folder: Path) -> Path:
    folder.mkdir()
    for town in towns:
        shutil.copy(town, folder)
    (folder / "truncated.osm.pbf").write_bytes(towns[0].read_bytes()[:20_000])
    return folder


def _towns(data: Path) -> Iterator[Result]:
    towns = sorted((data / "towns").glob("*.osm.pbf"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        maps = _with_truncated(towns, folder / "all")
        ours, peak = _run_many(maps, folder / "store")
        work = f"`run --cities` on {len(towns)} towns and a truncated map"
        yield faster(f"{work}, against a shell loop on 0.3.0", ours, _loop_on_release(maps, folder), 2)
        _, few = _run_many(_with_truncated(towns[:5], folder / "few"), folder / "small")
    work = "Its driver's memory, against that for 5 towns"
    yield Result(work, f"{peak >> 20} MiB", f"{few >> 20} MiB", f"{peak / few:.2f} ×", "1.1 ×", peak < 1.1 * few)


def _plan_and_bill(name: str, extract: Path) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as store:
        command = [*_GARNER, "run", "--json", "--no-images", "--city", "c", "--roads", str(extract), "--store", store]
        plan = json.loads(subprocess.run([*command, "--dry-run"], check=True, capture_output=True).stdout)["plan"]
        bill = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["bill"]
    for what, key, unit, size in (("time", "seconds", "s", 1), ("storage", "stored_bytes", "MiB", 2**20)):
        ratio = plan[key] / bill[key]
        planned, billed = (f"{side[key] / size:,.1f} {unit}" for side in (plan, bill))
        work = f"The planned {what} for {name}, against the bill"
        yield Result(work, planned, billed, f"{ratio:.2f} ×", "0.5 to 2 ×", 0.5 <= ratio <= 2)


def measure(data: Path) -> Iterator[Result]:
    """Time the towns, and plan and run one of them and Porto."""
    yield from _plan_and_bill("Bangor", data / "towns/bangor.osm.pbf")
    yield from _plan_and_bill("Porto", data / "osm/porto.osm.pbf")
    yield from _towns(data)
