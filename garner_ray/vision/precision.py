"""Converts a model to a lower precision or a faster runtime, and chooses the fastest that preserves its vectors."""

import copy
import io
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from garner_ray.devices import has_fast_bf16
from garner_ray.errors import first_line

Model = Callable[[Tensor], Any]
"""A function from normalised fp32 pictures to their vectors."""
Precision = Literal["fp32", "fp16", "bf16", "mixed bf16", "bf16 with folded batch norms", "ONNX Runtime"]
MIN_COSINE = 0.999
# On a CPU, a model with fewer parameters takes less time than decoding does, so converting it gains little.
_MIN_PARAMETERS_TO_CONVERT = 1_000_000
_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Choice:
    """The precision that a model will run in."""

    precision: Precision = "fp32"
    refusals: Sequence[str] = ()
    """Why each faster precision was rejected, for the log."""


def _in_dtype(model: nn.Module, dtype: torch.dtype, device: torch.device) -> Model:
    """Return the model with its weights converted to `dtype` on `device`. `model` itself stays in fp32 on the CPU."""
    if (dtype, device.type) != (torch.float32, "cpu"):
        model = copy.deepcopy(model).train().eval()  # A change of mode clears caches, such as LeViT's fp32 biases.
    converted = model.to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return lambda pictures: converted(pictures.to(dtype))


def _in_mixed_bf16(model: nn.Module) -> Model:
    def run(pictures: Tensor) -> Any:
        with torch.autocast("cpu", torch.bfloat16):
            return model(pictures)

    return run


def _in_onnx_runtime(model: nn.Module, size: int, threads: int) -> Model:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    exported: Any = io.BytesIO()
    example = (torch.zeros(2, 3, size, size),)
    # The newer exporter takes many times as long.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, example, exported, dynamo=False, input_names=["x"], dynamic_axes={"x": [0]})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(exported.getvalue(), options, providers=["CPUExecutionProvider"])
    return lambda batch: torch.from_numpy(session.run(None, {"x": batch.contiguous().numpy()})[0])


def convert(model: nn.Module, precision: Precision, device: torch.device, size: int) -> Model:
    """Return `model` in that precision on `device`, for square pictures of `size` pixels a side."""
    if precision == "ONNX Runtime":
        return _in_onnx_runtime(model, size, torch.get_num_threads())
    if precision == "mixed bf16":
        return _in_mixed_bf16(model)
    if precision == "bf16 with folded batch norms":  # Folding is quicker, and rounds less often.
        from torch.fx.experimental.optimization import fuse

        return _in_dtype(fuse(model), torch.bfloat16, device)
    return _in_dtype(model, _DTYPES[precision], device)


def faster_precisions(model: nn.Module, device: torch.device) -> list[Precision]:
    """Return the precisions that are faster than fp32 for this model on this device, best first."""
    if device.type == "cuda":
        # fp16 rounds less than bf16, which has fp32's range. A V100 would only emulate bf16.
        return ["fp16", "bf16"] if torch.cuda.is_bf16_supported(including_emulation=False) else ["fp16"]
    if sum(one.numel() for one in model.parameters()) < _MIN_PARAMETERS_TO_CONVERT:
        return []
    is_convolutional = any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    gains: dict[Precision, bool] = {
        "bf16 with folded batch norms": has_fast_bf16() and is_convolutional,
        "mixed bf16": has_fast_bf16(),
        "ONNX Runtime": is_convolutional,  # It gains nothing on transformers.
    }
    return [precision for precision, is_faster in gains.items() if is_faster]


@torch.inference_mode()
def _vectors(model: Model, pictures: Tensor) -> Tensor:
    return torch.as_tensor(model(pictures)).float()


def choose(model: nn.Module, precisions: Sequence[Precision], pictures: Tensor) -> Choice:
    """Choose the first of `precisions` whose vectors of `pictures` agree with fp32's, on the pictures' device.

    The pictures must be real photos: in bf16, ResNet-50 keeps a cosine of 0.9997 on noise but 0.993 on streets.
    """
    device = pictures.device
    size = pictures.shape[-1]
    refusals = []
    exact = _vectors(convert(model, "fp32", device, size), pictures)
    for precision in precisions:
        try:
            vectors = _vectors(convert(model, precision, device, size), pictures)
        except Exception as error:  # A model that does not convert fails in many ways.
            refusals.append(f"it does not run in {precision} ({first_line(error)})")
            continue
        cosine = torch.cosine_similarity(vectors, exact).min()
        if not vectors.isfinite().all():
            refusals.append(f"it overflows in {precision}")
        elif cosine < MIN_COSINE:
            refusals.append(f"in {precision} its vectors have a cosine of only {cosine:.4f} with fp32's")
        else:
            return Choice(precision, refusals)
    return Choice("fp32", refusals)
