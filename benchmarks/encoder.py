"""An encoder's speed on pictures that are already decoded. It needs torch, timm and pyarrow alone."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.timing import Result, faster, seconds
from garner_ray.vision.encoders import Encoder
from garner_ray.vision.weights import Weights

RESNET = "timm/resnet18.a1_in1k"
SMALL_CLIP = "ViT-B-32-quickgelu/openai"


def bare_seconds_per_image(encoder: Encoder) -> float:
    """The model alone, on a batch that is already on its device."""
    size = encoder.framing.size
    repeats = 41 if encoder.device.type == "cuda" else 11
    batch = torch.randn(encoder.batch_size, size, size, 3, device=encoder.device).permute(0, 3, 1, 2)
    with torch.inference_mode():
        return seconds(lambda: encoder.model(batch).cpu(), repeats, warm_up=True) / len(batch)


def measure(weights: Weights | str = RESNET) -> Iterator[Result]:
    """Time the encoder on decoded pictures, beside its bare model."""
    on_gpu = torch.cuda.is_available()
    encoder = Encoder(weights, use_gpu=on_gpu, precision="fp16" if on_gpu else "fp32")
    size = encoder.framing.size
    pixels = np.random.default_rng(0).integers(256, size=(8 * encoder.batch_size, size, size, 3), dtype=np.uint8)
    ours = seconds(lambda: encoder.encode(pixels), 3, warm_up=True) / len(pixels)
    work = f"Encoding from bytes on {encoder.device.type} in {encoder.precision}, against the bare model"
    yield faster(work, ours, bare_seconds_per_image(encoder), 0.8)
