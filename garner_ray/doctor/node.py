"""Checks a node's access to the store, and its FAISS search. It imports no torch, which clashes with FAISS."""

import os
import time
import uuid

import numpy as np

from garner_ray.doctor.findings import Passed
from garner_ray.errors import GarnerError
from garner_ray.graphs.faiss_build import NO_FAISS_GPU, has_faiss_gpu
from garner_ray.store import files

SEARCH_FIX = (
    "Reinstall FAISS on that node: `make install-gpu` where it has a GPU. FAISS aborts on a GPU that its build has no "
    "code for; there, uninstall faiss-gpu and faiss-cpu, then install faiss-cpu."
)
_VECTORS = 2000
_DIM = 64
_LISTS = 16
_K = 7

STORAGE_FIX = "Give every node the right to read, write, list and delete there."


def check_search(use_gpu: bool) -> Passed:
    """Check that FAISS's exact and inverted-file searches find the neighbours that NumPy finds.

    They run where a run's would: on the GPU only if faiss-gpu is installed.
    """
    if use_gpu and not has_faiss_gpu():
        return Passed(f"{check_search(use_gpu=False).detail}. {NO_FAISS_GPU}")
    import faiss

    from garner_ray.graphs.nearest import IndexShard, nearest_lists, train_centroids

    vectors = np.random.default_rng(0).standard_normal((_VECTORS, _DIM), np.float32)
    ids = np.arange(_VECTORS)
    lengths = (vectors**2).sum(axis=1)
    exact = lengths[:, None] + lengths - 2 * vectors @ vectors.T
    nearest = np.sort(exact)[:, :_K]
    centroids = train_centroids(vectors, _LISTS)
    # An inverted file is exact too when every list is probed.
    lists = nearest_lists(vectors, centroids, _LISTS)
    inverted = IndexShard(vectors, ids, centroids=centroids, lists=lists[:, 0], use_gpu=use_gpu)
    answers = {
        "exact": IndexShard(vectors, ids, use_gpu=use_gpu).search(vectors, _K),
        "approximate": inverted.search(vectors, _K, lists),
    }
    for kind, (found, distances) in answers.items():
        # Compare distances and not ids, since near ties may come in either order.
        if not np.allclose([np.take_along_axis(exact, found, 1), distances], nearest, rtol=1e-3, atol=0.1):
            raise GarnerError(f"FAISS's {kind} search finds other neighbours than NumPy does. {SEARCH_FIX}")
    return Passed(f"FAISS {faiss.__version__} on {'the GPU' if use_gpu else 'cpu'} finds NumPy's neighbours")


def check_store(store: str, drivers_file: str | None) -> Passed:
    """Check that this node can write, read, list and delete in the store, and can see a file that the driver wrote."""
    folder = f"{store}/doctor-{uuid.uuid4().hex}"
    data = os.urandom(1 << 20)
    uri = f"{folder}/probe"
    # A run retries S3 for minutes, but a check should fail at once.
    with files.without_retries():
        if drivers_file and not files.info(drivers_file):
            raise GarnerError(f"It cannot see the store {store}. Put it on s3://, or on a disk that every node mounts.")
        started = time.perf_counter()
        files.write(uri, data)
        try:
            if files.read(uri) != data or list(files.walk(folder)) != ["probe"]:
                raise GarnerError(f"{store} does not give back what was just written. Use another disk or bucket.")
        finally:
            files.remove(uri)
            files.remove_folder(folder)
        if files.info(uri):
            raise GarnerError(f"{uri} is still there after it was deleted. {STORAGE_FIX}")
    seconds = time.perf_counter() - started
    detail = f"wrote, read, listed and deleted 1 MiB in {store} in {seconds:.2f} s"
    return Passed(detail, {"seconds": round(seconds, 3)})
