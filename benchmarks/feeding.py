"""The whole `embed-svi` command, beside the bare model and beside the loop that a user would write."""

import csv
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torchvision import transforms

from benchmarks.encoder import bare_seconds_per_image
from benchmarks.photos import synthetic_jpeg
from benchmarks.timing import Result, faster, seconds
from garner_ray.vision.encoders import Encoder
from garner_ray.vision.pictures import decode

_DISTINCT_FILES = 16
# The plain loop has little start-up to make up for, so a part of the photos is enough to time it.
_SHARE_FOR_THE_LOOP = 0.25


@dataclass(frozen=True)
class Kind:
    """A kind of synthetic JPEG."""

    name: str
    size: tuple[int, int]
    progressive: bool
    views: int = 1


LARGE = Kind("progressive photos of 2,048 pixels", (2048, 1536), progressive=True)
KINDS = (
    Kind("photos of 341 pixels", (341, 256), progressive=False),
    Kind("photos of 1,024 pixels", (1024, 768), progressive=False),
    LARGE,
    Kind("panoramas", (2048, 1024), progressive=False, views=4),
)


class _Photos(torch.utils.data.Dataset[Any]):
    def __init__(self, paths: list[Path], encoder: Encoder) -> None:
        self._paths = paths
        framing = encoder.framing
        self._transform = transforms.Compose(
            [
                transforms.Resize(framing.scaled, transforms.InterpolationMode(framing.interpolation)),
                transforms.CenterCrop(framing.size),
                transforms.ToTensor(),
                transforms.Normalize(encoder.weights.mean, encoder.weights.std),
            ]
        )

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, number: int) -> Any:
        return self._transform(Image.open(self._paths[number]).convert("RGB"))


def _plain_loop_seconds(paths: list[Path], encoder: Encoder, cores: int) -> float:
    """Return a photo's seconds with a loader on each core and the model already loaded. A panorama gets one view."""
    on_gpu = encoder.device.type == "cuda"
    photos = _Photos(paths, encoder)
    loader = torch.utils.data.DataLoader(photos, encoder.batch_size, num_workers=cores, pin_memory=on_gpu)
    with torch.inference_mode():
        taken = seconds(lambda: [encoder.model(batch.to(encoder.device, non_blocking=True)).cpu() for batch in loader])
    return taken / len(paths)


def _command_seconds(paths: list[Path], kind: Kind, encoder: Encoder, folder: Path) -> tuple[float, float]:
    """Return a photo's seconds in the whole command, and between its first batch and its last."""
    with (folder / "photos.csv").open("w", newline="") as table:
        rows = (
            [n, path, 24.9 + n % 1000 / 1e4, 60.2 + n // 1000 / 1e4, kind.views > 1] for n, path in enumerate(paths)
        )
        csv.writer(table).writerows([["id", "path", "lon", "lat", "is_pano"], *rows])
    command = [sys.executable, "-m", "garner_ray", "embed-svi", "--store", str(folder / "store"), "--city", "c"]
    command += ["--images", table.name, "--encoder", encoder.name, "--set", "images.encoders=1", "--json"]
    started = time.perf_counter()
    summary = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    whole_s = time.perf_counter() - started
    print(f"{kind.name}: {whole_s:.1f} s in all, {summary['encoding']}", file=sys.stderr)
    return whole_s / len(paths), summary["encoding"]["seconds"] / len(paths)


def _photos_for(work_s: float, kind: Kind, folder: Path, encoder: Encoder, bare_s: float, cores: int) -> list[Path]:
    """Write a few files, and repeat them until the model or the decoding, whichever is slower, takes `work_s`."""
    files = [folder / f"{seed}.jpg" for seed in range(_DISTINCT_FILES)]
    for seed, file in enumerate(files):
        file.write_bytes(synthetic_jpeg(seed, kind.size, progressive=kind.progressive))
    decode_one = partial(decode, files[0].read_bytes(), encoder.framing, is_panorama=kind.views > 1)
    photo_s = max(bare_s * kind.views, seconds(decode_one, 5, warm_up=True) / cores)
    return list(islice(cycle(files), max(_DISTINCT_FILES, round(work_s / photo_s))))


def measure(name: str, device: torch.device, work_s: float) -> Iterator[Result]:
    """Time `embed-svi` on about `work_s` seconds' worth of each kind of photo. The targets are a GPU's."""
    from joblib import cpu_count

    on_gpu = device.type == "cuda"
    cores = cpu_count()
    encoder = Encoder(name, use_gpu=on_gpu, precision="fp16" if on_gpu else "fp32")
    bare_s = bare_seconds_per_image(encoder)
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as folder:
            paths = _photos_for(work_s, kind, Path(folder), encoder, bare_s, cores)
            whole_s, running_s = _command_seconds(paths, kind, encoder, Path(folder))
            loop_s = _plain_loop_seconds(paths[: round(_SHARE_FOR_THE_LOOP * len(paths))], encoder, cores)
        work = f"`embed-svi` on {len(paths):,} {kind.name} ({device.type}, {cores} cores)"
        model = f"the bare {encoder.precision} model"
        results = [
            (faster(f"{work}, whole, against {model}", whole_s, bare_s * kind.views, 0.85), on_gpu),
            (faster(f"{work}, after start-up, against {model}", running_s, bare_s * kind.views, 0.85), on_gpu),
            (faster(f"{work}, whole, against a `DataLoader` loop", whole_s, loop_s, 2), on_gpu and kind is LARGE),
        ]
        for result, has_target in results:
            yield result if has_target else replace(result, target="stated", is_met=True)
