"""The whole `embed-svi` command, beside the bare model and beside the loop that a user would write."""

import csv
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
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

_DISTINCT_FILES = 16
# The plain loop is slower, and has no start-up to make up for.
_SHARE_FOR_THE_LOOP = 0.25


@dataclass(frozen=True)
class Kind:
    name: str
    size: tuple[int, int]
    progressive: bool
    views: int = 1


LARGE = Kind("large photos", (2048, 1536), progressive=True)
KINDS = (Kind("small photos", (341, 256), progressive=False), LARGE, Kind("panoramas", (2048, 1024), True, views=4))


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
    """For each photo, with a worker on each core and the model already loaded. It crops a panorama to one view."""
    on_gpu = encoder.device.type == "cuda"
    photos = _Photos(paths, encoder)
    loader = torch.utils.data.DataLoader(photos, encoder.batch_size, num_workers=cores, pin_memory=on_gpu)
    with torch.inference_mode():
        taken = seconds(lambda: [encoder.model(batch.to(encoder.device, non_blocking=True)).cpu() for batch in loader])
    return taken / len(paths)


def _command_seconds(paths: list[Path], kind: Kind, encoder: Encoder, folder: Path) -> float:
    """For each photo, from the start of the process to its end."""
    with (folder / "photos.csv").open("w", newline="") as table:
        rows = (
            [n, path, 24.9 + n % 1000 / 1e4, 60.2 + n // 1000 / 1e4, kind.views > 1] for n, path in enumerate(paths)
        )
        csv.writer(table).writerows([["id", "path", "lon", "lat", "is_pano"], *rows])
    command = [sys.executable, "-m", "garner_ray", "embed-svi", "--store", str(folder / "store"), "--city", "c"]
    command += ["--images", table.name, "--encoder", encoder.name, "--set", "images.encoders=1"]
    return seconds(lambda: subprocess.run(command, check=True, stdout=sys.stderr)) / len(paths)


def measure(name: str, device: torch.device, model_seconds: float) -> Iterator[Result]:
    """Each kind has as many photos as the bare model takes `model_seconds` for. The targets are a GPU's."""
    from joblib import cpu_count

    on_gpu = device.type == "cuda"
    cores = cpu_count()
    encoder = Encoder(name, use_gpu=on_gpu, precision="fp16" if on_gpu else "fp32")
    bare = bare_seconds_per_image(encoder)
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, f"{seed}.jpg") for seed in range(_DISTINCT_FILES)]
            for seed, file in enumerate(files):
                file.write_bytes(synthetic_jpeg(seed, kind.size, progressive=kind.progressive))
            paths = list(islice(cycle(files), max(_DISTINCT_FILES, round(model_seconds / bare / kind.views))))
            ours = _command_seconds(paths, kind, encoder, Path(folder))
            loop = _plain_loop_seconds(paths[: round(_SHARE_FOR_THE_LOOP * len(paths))], encoder, cores)
        work = f"`embed-svi` for each of {len(paths):,} {kind.name}, on {device.type} with {cores} cores"
        with_bare = faster(f"{work}, against the bare {encoder.precision} model", ours, bare * kind.views, 0.85)
        with_loop = faster("The same, against a plain `DataLoader` loop", ours, loop, 2)
        for result, has_target in ((with_bare, on_gpu), (with_loop, on_gpu and kind is LARGE)):
            yield result if has_target else replace(result, target="stated", is_met=True)
