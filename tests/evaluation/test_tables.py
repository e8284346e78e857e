"""Further tasks and methods, tables of several cities and runs, and sweeps."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest

import garner_ray
from garner_ray.evaluation import sweeps
from garner_ray.evaluation.score_table import Scored, ScoreTable
from garner_ray.stages.evaluate import Evaluation
from garner_ray.store import runs
from tests.made_up import copy_of, table_of

pytestmark = pytest.mark.slow

ONE_SPLIT = ["--set", "evaluate.spatial_splits=1", "--set", "evaluate.random_splits=0"]


@pytest.fixture
def city(trained_by_paper, tmp_path):
    return copy_of(trained_by_paper, tmp_path / "store")


@pytest.fixture
def noise(city, tmp_path):
    """Labels that no input tells."""
    roads = table_of(city, "roads").to_pandas()
    values = np.random.default_rng(0).normal(size=len(roads)).round(4)
    frame = pd.DataFrame({"road_id": roads["road_id"], "noise": values, "zone": np.where(values > 0, "loud", "quiet")})
    frame.to_csv(tmp_path / "noise.csv", index=False)
    return frame


def evaluation(**means):
    results = [
        {"study": "", "method": method, "task": "a_b & c", "split": "spatial", "metric": metric, "mean": mean, "sd": sd}
        for method, (mae, auroc, sd) in means.items()
        for metric, mean in (("mae", mae), ("auroc", auroc))
    ]
    return Evaluation(content_id="", tasks={"a_b & c": {}}, results=results)


def test_rows_have_their_runs_names_and_the_best_are_bold():
    baseline = {"attributes": (3, 90, 0), "=cmd|x": (9, 50, 0)}
    table = ScoreTable.of(
        [
            Scored("new_york", "mine_1", evaluation(embeddings=(1, 70, 0.5), other=(5, 60, 0), **baseline)),
            Scored("new_york", "paper", evaluation(embeddings=(2, 90.001, 0), other=(6, 60, 0), **baseline)),
            Scored("lyon", "paper", evaluation(embeddings=(4, 80, 0), **baseline)),
        ]
    )
    latex = table.to_latex().splitlines()
    assert r"\caption{a\_b \& c, on held-out districts}" in latex
    assert r" & \multicolumn{2}{c}{new\_york} & \multicolumn{2}{c}{lyon} \\" in latex
    assert latex[latex.index(r"\midrule") + 1 : latex.index(r"\bottomrule")] == [
        r"mine\_1 & \textbf{1.00 $\pm$ 0.50} & 70.00 $\pm$ 0.50 & -- & -- \\",
        r"paper & 2.00 & \textbf{90.00} & 4.00 & 80.00 \\",
        r"other (mine\_1) & 5.00 & 60.00 & -- & -- \\",
        r"attributes & 3.00 & \textbf{90.00} & \textbf{3.00} & \textbf{90.00} \\",
        r"=cmd\textbar{}x & 9.00 & 50.00 & 9.00 & 50.00 \\",
        r"other (paper) & 6.00 & 60.00 & -- & -- \\",
    ]
    assert re.search(r"\| mine_1 +\| \*\*1.00 ± 0.50\*\* +\| 70.00 ± 0.50 ", table.to_markdown())
    assert r"=cmd\|x" in table.to_markdown()
    assert "new_york,'=cmd|x,a_b & c,spatial,mae,9.0,,False" in table.to_csv().splitlines()


def test_further_labels_and_vectors_over_two_cities(garner, city, noise, tmp_path):
    shutil.copytree(city.uri(), f"{city.store}/twin")
    oracle = noise[["road_id"]].assign(first=noise["noise"], second=np.sign(noise["noise"]))
    oracle[::-1].to_csv(tmp_path / "oracle.csv", index=False)
    oracle[5:].to_parquet(tmp_path / "most.parquet")
    options = ["--labels", tmp_path / "noise.csv", "--labels", f"zone={tmp_path}/noise.csv", *ONE_SPLIT]
    options += ["--vectors", tmp_path / "oracle.csv", "--vectors", tmp_path / "most.parquet"]
    garner("evaluate", "--store", city.store, "--city", "town", "--city", "twin", *options, "--out", tmp_path / "t.csv")
    table = pd.read_csv(tmp_path / "t.csv").set_index(["city", "task", "metric", "method"]).sort_index()
    for name in ("town", "twin"):
        errors = table.loc[name, "noise", "mae"]
        assert errors["mean"]["oracle"] < 0.05
        assert errors["mean"]["paper"] == pytest.approx(noise["noise"].abs().mean(), rel=0.1)
        assert list(errors.index[errors["is_best"]]) == ["oracle"]
        assert {"most (lacks 5 roads)", "untrained model", "attributes"} <= set(errors.index)
        assert table.loc[name, "zone", "auroc", "oracle"]["mean"] == 100
    assert table["sd"].isna().all()
    assert "mape" not in table.index.get_level_values("metric")
    garner("evaluate", "--store", city.store, "--out", tmp_path / "t.md")
    assert "twin MAE" in (tmp_path / "t.md").read_text()
    assert "±" not in (tmp_path / "t.md").read_text()
    message = garner("evaluate", "--store", city.store, "--out", tmp_path / "noise.csv", fails=True)
    assert "noise.csv" in message


def test_labels_and_vectors_in_memory(city, noise):
    values = noise.set_index("road_id")["noise"]
    opened = garner_ray.open_city("town", city.store)
    settings = {"evaluate.random_splits": 0, "evaluate.spatial_splits": 1}
    scores = opened.evaluate(labels={"noise": values}, vectors={"same": opened.vectors().copy()}, settings=settings)
    errors = scores.query("metric == 'mae'").set_index("method")["mean"]
    assert errors["same"] == errors["embeddings"]
    assert (
        garner_ray.evaluate([opened]).frame.query("method == 'paper' and metric == 'mae'")["mean"].item()
        == errors["same"]
    )


@pytest.mark.parametrize(("option", "column"), [("--labels", "noise"), ("--speeds", "speed")])
def test_a_label_that_is_an_input_is_refused(garner, city, noise, tmp_path, option, column):
    path = tmp_path / f"{column}.csv"
    pd.read_csv(tmp_path / "noise.csv").rename(columns={"noise": column}).to_csv(path, index=False)
    options = ["--store", city.store, "--city", "town", "--recipe", "pretrained", "--layer", f"mine={path}"]
    assert f"--without mine.{column}" in garner("evaluate", *options, option, path, fails=True)


def vectors_of(city, run=None):
    return garner_ray.open_city("town", city.store, run=run).vectors()


def test_a_sweep_resumes_leaves_the_city_alone_and_equals_single_runs(garner, city, noise, tmp_path, monkeypatch):
    where = ["--store", city.store, "--city", "town"]
    sweep = ["sweep", *where, "--grid", "train.dim=8,16", "--grid", "graphs.neighbours=2,", "--steps", 10]
    sweep += ["--labels", tmp_path / "noise.csv", *ONE_SPLIT]
    names = ["dim-8_neighbours-2", "dim-8_neighbours-default", "dim-16_neighbours-2", "dim-16_neighbours-default"]

    def state():
        return city.read_json("city.json")["settings"], city.stage("graphs").manifest(), city.stage("train").manifest()

    before = state()
    trained = []

    def train_apart(stage, setup, real=sweeps.train_apart, **how):
        trained.append(how["key"])
        if len(trained) == 3:
            raise OSError("The machine is gone")
        return real(stage, setup, **how)

    monkeypatch.setattr(sweeps, "train_apart", train_apart)
    with pytest.raises(OSError, match="is gone"):
        garner(*sweep)
    table = pd.DataFrame(garner(*sweep, "--out", tmp_path / "t.tex")["table"])
    assert len(trained) == 5
    assert list(table["method"].unique()[:4]) == names
    assert r"dim-16\_neighbours-2 &" in (tmp_path / "t.tex").read_text()
    assert state() == before
    assert "differs in steps" in garner(*sweep[:9], "--steps", 11, fails=True)

    garner("clean", *where)
    garner("train", *where, "--dim", 16, "--steps", 10, "--set", "graphs.neighbours=2")
    np.testing.assert_allclose(vectors_of(city, names[2]), vectors_of(city), atol=1e-6)
    assert np.abs(vectors_of(city, names[3]) - vectors_of(city)).max() > 1e-3
    listed = {row["run"]: row["also"] for row in garner("runs", *where)["runs"]}
    assert listed == dict.fromkeys([*names, "previous"], "") | {names[2]: "current"}


def test_a_run_that_fails_does_not_stop_the_others(city):
    with pytest.raises(garner_ray.GarnerError, match="1 of 2 runs failed"):
        garner_ray.sweep(garner_ray.open_city("town", city.store), {"train.learning_rate": [1e30, 0.01]}, name="lr")
    assert set(runs.run_names(city.stage("train"))) == {"previous", "lr_learning_rate-0.01"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--grid", "train.dim"], "has no values"),
        (["--grid", "train.dim=8,08"], "Give each value once"),
        (["--grid", "train.dim=8,wide"], "train.dim is 'wide'"),
        (["--grid", "train.dims=8,16"], "Did you mean 'train.dim'?"),
        (["--grid", "roads.network=drive,walk"], "cannot vary"),
        (["--grid", "train.dim=8,16", "--dim", "4"], "both set and swept"),
        (["--grid", "train.dim=8,16", "--workers", "2"], "no effect on a sweep"),
        (["--grid", "train.diffusion_weight=0,1"], "does not read it"),
        (["--grid", "train.dim=8,16", "--labels", "absent.csv"], "does not exist"),
        (["--grid", "train.dim=8,16", "--out", "table.docx"], ".tex"),
    ],
)
def test_a_mistake_in_a_sweep_is_refused_before_any_training(garner, city, options, message):
    assert message in garner("sweep", "--store", city.store, *options, fails=True)
    assert runs.run_names(city.stage("train")) == ["previous"]


@pytest.mark.usefixtures("ray_session")
def test_a_sweep_of_a_new_city_trains_side_by_side_on_ray(garner, town, tmp_path, monkeypatch):
    from garner_ray.execution.ray import tasks

    handed_out = []

    def run_tasks(name, function, items, workers, usage, real=tasks.run_tasks):
        handed_out.append(len(items) if name == "training runs" and workers.count >= len(items) else 0)
        return real(name, function, items, workers, usage)

    monkeypatch.setattr(tasks, "run_tasks", run_tasks)
    where = ["--store", tmp_path / "store", "--city", "town"]
    options = ["--roads", town / "roads.gpkg", "--no-images", "--recipe", "paper", "--steps", 20]
    garner("sweep", *where, *options, "--grid", "train.seed=0,1,2", "--grid", "train.dim=32")
    assert handed_out.count(3) == 1
    assert len(garner("runs", *where)["runs"]) == 3
