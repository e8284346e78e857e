"""The whole `embed-svi` command on London's photos, beside the bare model."""

import csv
import tempfile
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from benchmarks.commands import time_garner
from benchmarks.encoder import RESNET, bare_seconds_per_image
from benchmarks.timing import Result, faster
from garner_ray.devices import has_fast_bf16
from garner_ray.vision.encoders import Encoder

# Start-up weighs on the smaller run.
_PHOTOS = (4096, 32_768)


def _encoding(data: Path, photos: int) -> Result:
    rows = list(csv.DictReader((data / "london/photos.csv").read_text().splitlines()))
    repeated = enumerate(islice(cycle(rows), photos))
    lines = [f"{n},{data / 'london' / row['path']},{row['lon']},{row['lat']}" for n, row in repeated]
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as table:
        print("id,path,lon,lat", *lines, sep="\n", file=table, flush=True)
        whole, _ = time_garner("embed-svi", "--images", table.name, "--encoder", RESNET)
    cpu, target = ("with bf16", 1.5) if has_fast_bf16() else ("without bf16", 1)
    work = f"`embed-svi` for each of {photos:,} photos, against the bare fp32 model, on a CPU {cpu}"
    return faster(work, whole / photos, bare_seconds_per_image(Encoder(RESNET)), target)


def measure(data: Path) -> Iterator[Result]:
    """Time ResNet-18 per photo, over a short table and a long one that repeat London's photos."""
    for photos in _PHOTOS:
        yield _encoding(data, photos)
