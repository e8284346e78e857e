"""Checks that torch can use a GPU, chooses a training precision, and tunes the process for torch."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from garner_ray.errors import GarnerError


def require_usable_gpu(device: torch.device) -> None:
    """Raise an error with the cause and the fix if torch has no driver or no kernels for this GPU."""
    if not torch.cuda.is_available():
        fix = "It is a build without CUDA: install the torch that constraints.txt pins"
        if torch.version.cuda:
            fix = f"Install an NVIDIA driver for CUDA {torch.version.cuda}, and give a container its GPUs (--gpus all)"
        raise GarnerError(
            f"This worker was given a GPU, but torch {torch.__version__} cannot use it. {fix}, "
            "or run with --set runtime.device=cpu."
        )
    major, minor = torch.cuda.get_device_capability(device)
    if not has_kernels(torch.cuda.get_arch_list(), major, minor):
        raise GarnerError(
            f"torch {torch.__version__} has no code for {torch.cuda.get_device_name(device)} (sm_{major}{minor}). "
            "Install the torch that constraints.txt pins, which runs on V100 and later."
        )


def usable_device(name: str | torch.device) -> torch.device:
    """Return the torch device of that name, after checking that a GPU can be used."""
    device = torch.device(name)
    if device.type == "cuda":
        require_usable_gpu(device)
    return device


def has_kernels(architectures: list[str], major: int, minor: int) -> bool:
    """Whether a torch build for `architectures` runs on a GPU of compute capability `major.minor`."""
    # Machine code (`sm_`) runs on later GPUs of its own generation, and PTX (`compute_`) on any later GPU.
    for architecture in architectures:
        kind, _, number = architecture.rstrip("af").partition("_")
        built = divmod(int(number), 10)
        is_portable = kind == "compute" and architecture[-1].isdigit()
        if architecture.endswith("a") and built != (major, minor):  # Such as sm_90a, which is for that GPU alone.
            continue
        if built <= (major, minor) and (is_portable or built[0] == major):
            return True
    return False


def has_fast_bf16() -> bool:
    """Whether this CPU has bfloat16 instructions. Without them, bfloat16 is emulated and is slower than float32."""
    return bool(torch.cpu._is_avx512_bf16_supported())


def keep_freed_memory() -> None:
    """Make glibc keep freed memory. Otherwise page faults on large tensors take a third of a CPU training step."""
    trim_threshold = -1
    top_pad = -2
    mmap_threshold = -3
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 512 << 20)
        # Ray runs work off the main thread, whose 64 MiB heaps are unmapped when empty unless the pad is as large.
        mallopt(top_pad, 64 << 20)


@contextmanager
def scoped_torch_state(threads: int) -> Iterator[None]:
    """Run torch on `threads` threads, then reset its threads, seed and denormal mode: this may be a user's notebook."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(before)
        torch.set_flush_denormal(False)


def training_dtype(device: torch.device) -> torch.dtype:
    """Return the type that training autocasts to: bfloat16 where it is native, float16 on older GPUs, or float32."""
    if device.type != "cuda":
        return torch.float32
    # A V100 would only emulate bfloat16.
    is_native = torch.tensor(int(torch.cuda.get_device_capability(device) >= (8, 0)), device=device)
    if torch.distributed.is_initialized():
        # Workers on different GPUs must agree, since float16 gradients are scaled and bfloat16 ones are not.
        torch.distributed.all_reduce(is_native, torch.distributed.ReduceOp.MIN)
    return torch.bfloat16 if is_native else torch.float16
