import subprocess
import sys
from importlib.metadata import packages_distributions, requires

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def with_their_needs(*names):
    needs = (Requirement(line) for name in names for line in requires(name) or [])
    needed = [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return set(map(canonicalize_name, names)) | (with_their_needs(*needed) if needed else set())


PRESENT = with_their_needs("torch", "timm", "numpy", "pyarrow") | {"garner-ray"}
ABSENT = [
    module
    for module, owners in packages_distributions().items()
    if not PRESENT & set(map(canonicalize_name, owners)) and module not in {*sys.stdlib_module_names, "benchmarks"}
]


SMALL_PAPER = (
    "from garner_ray.recipes.paper import example; example.FULL_SIZE_ROADS, example.FULL_SIZE_SAMPLE = 600, 100"
)


def bare(*options, before=""):
    script = f"import sys; sys.modules.update(dict.fromkeys({ABSENT})); from benchmarks import gpu\n{before}\n"
    command = [sys.executable, "-c", f"{script}sys.exit(gpu.main())", "--model", "test_vit", *options]
    done = subprocess.run(command, text=True, capture_output=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.slow
def test_the_gpu_script_needs_only_torch_timm_and_pyarrow():
    code, printed = bare(before=SMALL_PAPER)
    assert code == 0, printed
    assert "photos a second" in printed
    assert all(f"the {recipe} recipe takes" in printed for recipe in ("garner", "pretrained", "paper"))
    assert "small JPEGs a second" in printed
    assert "embed-svi was not timed" in printed
    assert ("says nothing about one" in printed) != torch.cuda.is_available()


@pytest.mark.slow
def test_the_whole_command_is_timed_beside_the_bare_model_and_a_plain_loop(tiny_clip, monkeypatch):
    from benchmarks import feeding

    monkeypatch.setattr(feeding, "KINDS", [feeding.Kind("panoramas", (256, 128), progressive=True, views=4)])
    with_bare, after_start_up, with_loop = feeding.measure(str(tiny_clip), torch.device("cpu"), work_s=0)
    assert "16 panoramas" in with_bare.work
    assert "after start-up" in after_start_up.work
    assert "DataLoader" in with_loop.work


@pytest.mark.slow
def test_it_fails_on_a_wrong_result():
    code, printed = bare("--checks-only", before="gpu.Trainer.restore = lambda self, state: setattr(self, 'step', 10)")
    assert (code, "losses differ from the CPU's" in printed) == (2, True), printed


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.slow
def test_it_fails_without_the_gpu_that_it_was_told_to_require():
    code, printed = bare("--require-gpu")
    assert (code, "cannot use it" in printed) == (2, True), printed
