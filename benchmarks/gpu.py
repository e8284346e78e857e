"""Checks a bare GPU machine against its CPU, and times it, on made-up data: python -m benchmarks.gpu

The checks need torch, timm, NumPy and pyarrow, and no network. Where garner-ray is installed whole, it also times
`embed-svi` with real weights. With no GPU it runs on the CPU, and says so.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import timm
import torch

from benchmarks import encoder, feeding, step
from benchmarks.timing import HEADER
from garner_ray.devices import training_dtype
from garner_ray.doctor import computing
from garner_ray.doctor.findings import Finding, Passed, as_text, attempt
from garner_ray.recipes import RECIPES
from garner_ray.recipes.declaration import Recipe
from garner_ray.recipes.loop import STEPS_BETWEEN_LOSS_READS, Trainer
from garner_ray.vision.encoders import Encoder
from garner_ray.vision.pictures import Framing
from garner_ray.vision.weights import Weights

# The default encoder's architecture, under timm's name for it.
ON_GPU = "vit_large_patch14_clip_quickgelu_224"
ON_CPU = "resnet18"


def untrained_weights(architecture: str) -> Weights:
    """They take as long as trained ones, but cannot show whether those overflow in fp16."""
    torch.manual_seed(0)
    model = timm.create_model(architecture, pretrained=False, num_classes=0).eval()
    found = timm.data.resolve_model_data_config(model)  # type: ignore[attr-defined,no-untyped-call]
    size = found["input_size"][-1]
    framing = Framing(size, int(size / found["crop_pct"]), found["interpolation"])
    return Weights(f"untrained {architecture}", model, framing, found["mean"], found["std"])


def _check_encoder(weights: Weights, device: torch.device) -> Passed:
    expected = Encoder(weights).encode(computing.synthetic_pictures(weights.framing.size))
    return computing.check_encoder(Encoder(weights, use_gpu=device.type == "cuda"), expected)


def _time_steps(recipe: Recipe, device: torch.device) -> Passed:
    """The whole loop at the recipe's own sizes, with its sampler and with one ready batch."""
    model, sampler = recipe.example(device, full_size=True)
    steps = (21 if device.type == "cuda" else 2) * STEPS_BETWEEN_LOSS_READS
    ready = sampler(0, 0)

    def step_ms(draw: Callable[[int, int], Any]) -> float:
        trainer = Trainer(model, steps=steps, learning_rate=1e-3, patience=steps, device=device)
        # Each look waits for the device. The steps before the first one warm it up.
        looks = [time.perf_counter() for _ in trainer.run(draw)]
        return 1000 * (looks[-1] - looks[0]) / (steps - STEPS_BETWEEN_LOSS_READS)

    sampled_ms = step_ms(sampler)
    ready_ms = step_ms(lambda number, rank: ready)
    return Passed(f"the {recipe.name} recipe takes {sampled_ms:.1f} ms a step, and {ready_ms:.1f} ms without sampling")


def checks(weights: Weights, device: torch.device, *, timed: bool) -> Iterator[Finding]:
    """Check the driver, the encoder, nvJPEG and training against the CPU. If `timed`, time each recipe too."""
    where = str(device)
    dtypes = [torch.float32]
    if device.type == "cuda":
        driver = attempt("driver", where, partial(computing.check_driver, device), computing.DRIVER_FIX)
        yield driver
        if driver.state == "failed":
            return
        # A newer GPU can run what a V100 would, too.
        dtypes += dict.fromkeys([torch.float16, training_dtype(device)])
    else:
        yield Finding("driver", where, "skipped", "no GPU is in use, so this says nothing about one")
    yield attempt("encoder", where, partial(_check_encoder, weights, device), computing.ENCODING_FIX)
    yield attempt("decoding", where, partial(computing.check_decoding, device), computing.DECODING_FIX)
    expected = computing.synthetic_losses(torch.device("cpu"))
    for dtype in dtypes:
        yield attempt(
            "training", where, partial(computing.check_training, device, expected, dtype), computing.TRAINING_FIX
        )
    for recipe in RECIPES if timed else ():
        yield attempt("speed", where, partial(_time_steps, recipe, device), computing.TRAINING_FIX)


def _time_command(name: str | None, device: torch.device, work_s: float | None) -> None:
    if not find_spec("ray"):
        print("\nembed-svi was not timed, since it needs all of garner-ray: make install-gpu")
        return
    from garner_ray.stages.images import PAPER_ENCODER

    usual_name, usual_seconds = (PAPER_ENCODER, 300) if device.type == "cuda" else (encoder.SMALL_CLIP, 60)
    print("", HEADER, sep="\n")
    for result in feeding.measure(name or usual_name, device, work_s or usual_seconds):
        print(result, flush=True)


def main() -> int:
    """Run the checks and then the timings. Return 2 if a check fails."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"a timm architecture (default: {ON_GPU}, or {ON_CPU} on a CPU)")
    parser.add_argument("--require-gpu", action="store_true", help="fail where torch finds none")
    parser.add_argument("--checks-only", action="store_true", help="time the encoder and nothing else")
    parser.add_argument("--peers", action="store_true", help="also time the step and the encoder beside their peers")
    parser.add_argument("--encoder", help=f"for embed-svi (default: its own, or {encoder.SMALL_CLIP} on a CPU)")
    parser.add_argument("--seconds", type=float, help="of work in each embed-svi (default: 300, or 60)")
    arguments = parser.parse_args()
    device = torch.device("cuda" if arguments.require_gpu or torch.cuda.is_available() else "cpu")
    if arguments.model and not timm.is_model(arguments.model):
        parser.error(f"timm has no architecture {arguments.model!r}")
    weights = untrained_weights(arguments.model or (ON_GPU if torch.cuda.is_available() else ON_CPU))
    findings = list(checks(weights, device, timed=not arguments.checks_only))
    print(as_text(findings), flush=True)
    if any(finding.state == "failed" for finding in findings):
        return 2
    if arguments.peers:
        print("", HEADER, *step.measure(with_dgl=False), *encoder.measure(weights), sep="\n")
    if not arguments.checks_only:
        _time_command(arguments.encoder, device, arguments.seconds)
    return 0


if __name__ == "__main__":
    sys.exit(main())
