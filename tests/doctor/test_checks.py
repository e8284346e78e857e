"""Tests each of the doctor's checks on a machine that works, and on one that is broken in some way."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from garner_ray.doctor.cluster import all_reduce_s
from garner_ray.doctor.computing import (
    check_driver,
    check_encoder,
    check_training,
    synthetic_losses,
    synthetic_pictures,
)
from garner_ray.doctor.findings import Finding, as_json, attempt, require_healthy
from garner_ray.doctor.node import check_store
from garner_ray.errors import GarnerError
from garner_ray.recipes.loop import Trainer
from garner_ray.store import files
from garner_ray.vision.encoders import Encoder

CPU = torch.device("cpu")


@pytest.fixture
def v100(monkeypatch):
    gpu = SimpleNamespace(name="Tesla V100", major=7, minor=0, total_memory=16 << 30)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    return lambda *built: monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(built))


def test_a_build_must_have_the_gpus_architecture(v100):
    v100("sm_70", "sm_80")
    assert "Tesla V100 (sm_70, 16 GiB)" in check_driver(CPU).detail
    v100("sm_75", "sm_80", "compute_120")
    with pytest.raises(GarnerError, match=r"no code for Tesla V100 \(sm_70\). Install the torch"):
        check_driver(CPU)


def test_a_device_that_multiplies_wrongly_fails(v100, monkeypatch):
    v100("sm_70")
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: tensor + 1)
    with pytest.raises(GarnerError, match="product differs"):
        check_driver(CPU)


def test_a_store_passes_and_is_left_as_it_was(tmp_path, bucket):
    for store in str(tmp_path), bucket:
        files.write(f"{store}/drivers", b"")
        assert store in check_store(store, f"{store}/drivers").detail
        assert list(files.walk(store)) == ["drivers"]
    assert [path.name for path in tmp_path.iterdir()] == ["drivers"]


def test_a_store_that_is_another_or_unwritable_or_absent_fails(tmp_path, s3_server):
    with pytest.raises(GarnerError, match="cannot see the store"):
        check_store(str(tmp_path), f"{tmp_path}/drivers")
    (tmp_path / "file").touch()
    with pytest.raises(GarnerError, match="Make that place writable"):
        check_store(f"{tmp_path}/file/store", None)
    with pytest.raises(GarnerError, match="bucket does not exist"):
        check_store("s3://no-such-bucket", None)


@pytest.mark.parametrize(
    ("broken", "message"),
    [(["read"], "does not give back"), (["walk"], "does not give back"), (["remove", "remove_folder"], "still there")],
)
def test_a_store_that_garbles_hides_or_keeps_a_file_fails(tmp_path, monkeypatch, broken, message):
    for name in broken:
        monkeypatch.setattr(files, name, lambda uri: b"")
    with pytest.raises(GarnerError, match=message):
        check_store(str(tmp_path), None)


def test_an_encoder_must_give_each_picture_the_cpus_vector(tiny_clip):
    encoder = Encoder(str(tiny_clip))
    expected = encoder.encode(synthetic_pictures(encoder.framing.size))
    assert check_encoder(encoder, expected.astype(np.float16).astype(np.float32)).figures["photos_per_s"] > 0
    for wrong in expected[[1, 0, *range(2, len(expected))]], expected * 1.5, expected * np.nan:
        with pytest.raises(GarnerError, match="differ from the CPU's"):
            check_encoder(encoder, wrong)


@pytest.fixture(scope="module")
def losses():
    return synthetic_losses(CPU)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.quick(1)
def test_half_precision_passes_with_room_to_spare(losses, dtype):
    assert 0 < check_training(CPU, losses, dtype).figures["error"] < 0.03


@pytest.mark.parametrize(
    ("owner", "method"), [(torch.optim.Adam, "step"), (torch.nn.Module, "load_state_dict"), (Trainer, "_record")]
)
def test_training_that_learns_nothing_or_forgets_its_checkpoint_fails(losses, monkeypatch, owner, method):
    monkeypatch.setattr(owner, method, lambda *arguments: None)
    with pytest.raises(GarnerError, match="losses differ from the CPU's"):
        check_training(CPU, losses)


def test_an_all_reduce_that_leaves_a_worker_out_fails(monkeypatch):
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda values: None)
    with pytest.raises(GarnerError, match="wrong sum"):
        all_reduce_s(0, 2, CPU)


def test_a_search_that_is_wrong_or_has_no_gpu_fails():
    # FAISS runs in its own process, since it clashes with torch.
    script = """
import sys
from garner_ray.doctor import node
from garner_ray.doctor.findings import attempt
from garner_ray.doctor.node import check_search
from garner_ray.graphs import nearest as index

def show(use_gpu):
    print(attempt("search", "here", lambda: check_search(use_gpu), ""))

show(False)
node.has_faiss_gpu = lambda: False
show(True)
node.has_faiss_gpu = lambda: True
index.faiss.get_num_gpus = lambda: 0
show(True)
index._to_gpu = lambda built: built
show(True)
nearest_lists = index.nearest_lists
index.nearest_lists = lambda vectors, centroids, count: nearest_lists(vectors, centroids, 1)
show(True)
assert "torch" not in sys.modules
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert [line.split()[0] for line in lines] == ["ok", "ok", "failed", "ok", "failed"]
    assert "the kNN search runs on CPUs" in lines[1]
    assert "make install-gpu" in lines[2]
    assert "approximate search finds other neighbours" in lines[4]


def test_another_librarys_error_keeps_its_cause_and_gets_a_fix():
    def nccl():
        raise RuntimeError(f"NCCL error in:{' a long path' * 99}\nLast error:\nno space left in /dev/shm")

    failed = attempt("training", "2 GPU workers", nccl, "Give it memory.")
    with pytest.raises(GarnerError, match=r"RuntimeError: NCCL error.*no space left in /dev/shm\. Give it memory\."):
        require_healthy([failed, Finding("store", "a node", "ok", "")])


def test_the_encoders_speeds_add_up():
    assert as_json([Finding("encoder", gpu, "ok", "", {"photos_per_s": 2.5}) for gpu in "ab"])["photos_per_s"] == 5
