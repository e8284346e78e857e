"""Decoding and encoding. It needs torch, timm and pyarrow alone."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import timm.data
import torch
from PIL import Image

from benchmarks.timing import Result, faster, seconds
from garner_ray.vision.encoders import Encoder
from garner_ray.vision.pictures import decode
from garner_ray.vision.weights import Weights

RESNET = "timm/resnet18.a1_in1k"


def synthetic_jpeg(seed: int, size: tuple[int, int] = (2048, 1536)) -> bytes:
    """Noise at every scale, which compresses about as a street photo does."""
    rng, pixels = np.random.default_rng(seed), np.zeros((size[1], size[0], 3))
    for side in (4, 16, 64, 256, 1024):
        layer = Image.fromarray(rng.integers(256, size=(side, side, 3), dtype=np.uint8)).resize(size)
        pixels += (np.asarray(layer) - 127.5) * 0.6 * side**-0.3
    encoded = io.BytesIO()
    Image.fromarray((pixels + 128).clip(0, 255).astype(np.uint8)).save(encoded, "JPEG", quality=85)
    return encoded.getvalue()


def bare_seconds_per_image(encoder: Encoder) -> float:
    """The model alone, on a batch that is already on its device."""
    size, on_gpu = encoder.framing.size, encoder.device.type == "cuda"
    batch = torch.randn(encoder.batch_size, size, size, 3, device=encoder.device).permute(0, 3, 1, 2)
    with torch.inference_mode(), torch.autocast(encoder.device.type, torch.float16, enabled=on_gpu):
        return seconds(lambda: encoder.model(batch).cpu(), 41, warm_up=True) / len(batch)


def measure(weights: Weights | str = RESNET, photos: Sequence[bytes] = ()) -> Iterator[Result]:
    encoder = Encoder(weights, use_gpu=torch.cuda.is_available())
    kind, photos = "real" if photos else "synthetic", photos or [synthetic_jpeg(seed) for seed in range(4)]
    config = timm.data.resolve_model_data_config(encoder.model)  # type: ignore[attr-defined,no-untyped-call]
    resize, crop, *_ = timm.data.create_transform(**config).transforms  # type: ignore[attr-defined]

    def reduced() -> list[np.ndarray]:
        return [decode(photo, encoder.framing, is_panorama=False)[0] for photo in photos]

    def full() -> list[np.ndarray]:
        return [np.asarray(crop(resize(Image.open(io.BytesIO(photo)).convert("RGB")))) for photo in photos]

    vectors = [torch.tensor(encoder.encode(np.stack(way()))) for way in (reduced, full)]
    cosine = torch.cosine_similarity(vectors[0], vectors[1]).min().item()
    # In turns, so that a slow moment of the machine weighs on both.
    ours, peer = np.median([[seconds(way) for way in (reduced, full)] for _ in range(21)], axis=0) / len(photos)
    result = faster(
        f"Decoding a {kind} 2048-pixel JPEG, against PIL in full; lowest cosine {cosine:.4f}", ours, peer, 2
    )
    yield replace(result, is_met=result.is_met and cosine >= 0.99)

    pixels = np.resize(np.stack(reduced()), (8 * encoder.batch_size, *reduced()[0].shape))
    ours = seconds(lambda: encoder.encode(pixels), 3, warm_up=True) / len(pixels)
    yield faster(
        f"Encoding from bytes on {encoder.device.type}, against the bare model",
        ours,
        bare_seconds_per_image(encoder),
        0.8,
    )
