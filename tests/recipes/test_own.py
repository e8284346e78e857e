"""A recipe from a user's own package."""

import json
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import garner_ray
from garner_ray.nn import RoadEncoder
from garner_ray.stages.train import TRAIN
from tests.made_up import copy_of

pytestmark = pytest.mark.slow

SOURCE = Path(__file__).with_name("own_models.py").read_text(encoding="utf-8")


@pytest.fixture
def idea(tmp_path, monkeypatch):
    """The name of a module in the current folder. Importing it leaves a file, `imported`."""
    name = f"idea_{uuid.uuid4().hex[:8]}"
    (tmp_path / f"{name}.py").write_text(f"{SOURCE}\nopen({str(tmp_path / 'imported')!r}, 'w').close()\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield name
    sys.modules.pop(name, None)


@pytest.fixture
def city(trained, tmp_path):
    return copy_of(trained, tmp_path / "store")


def opened(city, run=None):
    return garner_ray.open_city(city.name, city.store, run=run)


def forget(idea, tmp_path):
    """Makes this process like a new one, in which the module can be imported but has not been."""
    del sys.modules[idea]
    (tmp_path / "imported").unlink()


def test_a_new_loss_with_no_weight_is_the_paper_and_with_one_is_not(garner, city, idea):
    train = ["train", "--store", city.store, "--steps", 6, "--dim", 16]
    garner(*train, "--recipe", "paper")
    paper = opened(city).vectors()
    garner(*train, "--recipe", f"{idea}:Weighted", "--set", "train.alignment=0")
    np.testing.assert_allclose(opened(city).vectors(), paper, atol=1e-5)
    assert garner(*train, "--set", "train.alignment=50")["cities"][0]["stages"]["train"]["ran"]
    assert np.abs(opened(city).vectors() - paper).max() > 1e-3
    assert not garner(*train, "--set", "train.alignment=50.0")["cities"][0]["stages"]["train"]["ran"]


def test_its_settings_have_its_defaults_and_are_checked(garner, city, idea):
    train = ["train", "--store", city.store, "--city", "town", "--recipe", f"{idea}:Weighted"]
    assert "Did you mean 'train.alignment'?" in garner(*train, "--set", "train.alignmnt=1", fails=True)
    assert "train.alignment is 'much'" in garner(*train, "--set", "train.alignment=much", fails=True)
    assert "does not read it" in garner(*train, "--set", "train.diffusion_weight=1", fails=True)
    assert garner(*train, "--set", "train.steps=")["stages"]["train"]["steps"] == 6
    paper = [*train[:-1], "paper"]
    assert "no setting 'train.alignment'" in garner(*paper, "--set", "train.alignment=1", fails=True)


def test_an_edit_of_the_code_trains_again(garner, city, idea, tmp_path):
    train = ["train", "--store", city.store, "--city", "town", "--recipe", f"{idea}:Weighted", "--dim", 16]
    garner(*train)
    before = opened(city).vectors()
    path = tmp_path / f"{idea}.py"
    path.write_text(path.read_text().replace("gap.square()", "100 * gap.abs()"))
    forget(idea, tmp_path)
    assert garner(*train)["stages"]["train"]["trained"]
    assert np.abs(opened(city).vectors() - before).max() > 1e-3


def test_a_deeper_encoder_with_batch_norm_and_dropout_resumes_and_embeds_as_dense_matrices_do(garner, city, idea):
    train = ["train", "--store", city.store, "--recipe", f"{idea}:Deeper", "--dim", 8]
    garner(*train, "--steps", 10)
    garner(*train, "--steps", 20)
    assert TRAIN.named(city, None).card["settings"]["steps"] == 20
    assert city.stage("train").manifest().counts["resumed_from_step"] == 10
    continued = opened(city).vectors()
    garner(*train, "--steps", 20, "--retrain")
    np.testing.assert_array_equal(opened(city).vectors(), continued)

    weights = load_file(city.uri(TRAIN.named(city, None).model[0].path))
    views = opened(city).views()

    def affine(name, rows):
        return rows @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    hidden = np.hstack([affine("road_projection", views.X), affine("image_projection", views.C)])
    expected = 0
    for view, graph in views.graphs.items():
        norm = {
            name: weights[f"{view}_encoder.between.0.{name}"]
            for name in ("running_mean", "running_var", "weight", "bias")
        }
        assert np.abs(norm["running_mean"]).max() > 0
        rows = (graph @ affine(f"{view}_encoder.first", hidden) - norm["running_mean"]) / np.sqrt(
            norm["running_var"] + 1e-5
        )
        rows = (rows * norm["weight"] + norm["bias"]).clip(0)
        expected = expected + graph @ affine(f"{view}_encoder.second", rows) / 3
    np.testing.assert_allclose(continued, expected, atol=1e-4)


def test_results_open_without_the_package_and_no_file_has_it_imported(garner, city, idea, tmp_path):
    where = ["--store", city.store, "--city", "town"]
    garner("train", *where, "--recipe", f"{idea}:Weighted", "--set", "train.alignment=2", "--run", "mine")
    vectors = opened(city).vectors()
    garner("export", *where, "--table", "model", "--out", "model.safetensors")
    garner("export", *where, "--table", "module", "--out", "module.safetensors")
    np.testing.assert_allclose(RoadEncoder.load("module.safetensors")(torch.arange(9)).detach(), vectors[:9], atol=1e-6)
    forget(idea, tmp_path)

    assert garner("export", *where, "--out", "vectors.npy")["out_of_date"] is None
    np.testing.assert_array_equal(np.load("vectors.npy"), vectors)
    road = opened(city).embeddings()["road_id"][0]
    assert len(garner("search", *where, "--road", road, "--run", "mine")["results"]) == 10
    assert garner("status", *where)["stages"]["train"]["state"] == "done"
    assert not garner("train", *where)["stages"]["train"]["ran"]
    garner("export", *where, "--table", "views", "--out", "views.npz")
    garner("runs", *where)
    for command in (
        ["train", "--steps", 3],
        ["train", "--model", "model.safetensors"],
        ["export", "--table", "module", "--out", "other.safetensors"],
    ):
        assert "no installed entry point" in garner(*command, *where, fails=True)
    with pytest.raises(garner_ray.GarnerError, match="no installed entry point"):
        RoadEncoder.load("module.safetensors")
    module = ["export", *where, "--table", "module", "--out", "other.safetensors", "--recipe"]
    assert f"not {idea}:Other" in garner(*module, f"{idea}:Other", fails=True)
    assert not (tmp_path / "imported").exists()

    garner(*module, f"{idea}:Weighted")
    assert load_file("other.safetensors").keys() == load_file("module.safetensors").keys()
    assert Path("other.safetensors").stat().st_mode == Path("vectors.npy").stat().st_mode


def test_an_entry_point_names_it_in_another_process(city, idea, tmp_path):
    info = tmp_path / "idea-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: idea\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[garner_ray.recipes]\nauto = {idea}:Autoencoder\n")
    script = f"""
import json, garner_ray
from garner_ray.cli.main import main
assert main(["train", "--store", {city.store!r}, "--recipe", "auto", "--dim", "5"]) == 0
city = garner_ray.open_city("town", {city.store!r})
print(json.dumps([city.runs()["recipe"].iloc[-1], city.module().dim, city.vectors().shape[1]]))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert json.loads(printed.splitlines()[-1]) == ["auto", 5, 5]


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("papr", "Did you mean 'paper'?"),
        ("no_such_module:Model", "No module named 'no_such_module'"),
        ("{idea}:Weightd", "Did you mean 'Weighted'?"),
        ("{idea}:TwoLayers", "no subclass of garner_ray.nn.RoadModel"),
        ("{idea}:Unfinished", "lacks embed"),
        ("{idea}:IgnoresDim", "which is train.dim"),
        ("idea.py:", "must name a module"),
        ("broken:Model", "broken.py, line 1"),
    ],
)
def test_a_mistake_is_named(garner, city, idea, tmp_path, recipe, message):
    (tmp_path / "broken.py").write_text("1 / 0\n")
    options = ["--store", city.store, "--recipe", recipe.format(idea=idea), "--steps", 1]
    assert message in garner("train", *options, fails=True)


@pytest.mark.ray
def test_two_workers_train_a_model_of_the_current_folder_that_leaves_a_parameter_unused(city, idea):
    command = [Path(sys.executable).with_name("garner"), "train", "--store", city.store, "--city", "town", "--json"]
    printed = subprocess.check_output([*command, "--recipe", f"{idea}:Autoencoder", "--workers", "2"], text=True)
    trained = json.loads(printed)["stages"]["train"]
    assert (trained["workers"], trained["trained"]) == (2, True)
