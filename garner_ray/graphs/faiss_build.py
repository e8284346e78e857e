"""Tells which build of FAISS is installed, without importing it."""

from importlib import metadata

from garner_ray.errors import GarnerError

NO_FAISS_GPU = "faiss-gpu is not installed, so the kNN search runs on CPUs. On x86-64, `make install-gpu` installs it."


def has_faiss_gpu() -> bool:
    """Whether faiss-gpu is installed. Raises if faiss-cpu is too, since the two overwrite each other's files."""
    # A version that ends in +gpu is the empty package in cluster/faiss-gpu, a placeholder for faiss-cpu.
    has_cpu = any(not found.version.endswith("+gpu") for found in metadata.distributions(name="faiss-cpu"))
    has_gpu = any(metadata.distributions(name="faiss-gpu"))
    if has_cpu and has_gpu:
        raise GarnerError(
            "faiss-cpu and faiss-gpu are both installed, and they overwrite each other's files. "
            "Run `make install-gpu`, or uninstall both and install faiss-cpu."
        )
    return has_gpu
