"""A stage and a recipe are added from outside, and the rest of the program never spells a stage's name."""

import ast
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import garner_ray
from garner_ray.cli.parser import parse
from garner_ray.execution.in_process import InProcessExecutor
from garner_ray.execution.tasks import task
from garner_ray.pipeline import STAGES
from garner_ray.recipes import RECIPES
from garner_ray.recipes.paper import PAPER
from garner_ray.settings import Option, Section
from garner_ray.stages.declaration import Result, Stage
from garner_ray.stages.roads import ROADS
from garner_ray.store.city import CityStore
from garner_ray.store.manifest import Receipt, Shards, combine
from tests.made_up import copy_of, table_of


class ToySettings(Section):
    least_m: Annotated[float, Option("--least-m")] = 100
    """The shortest road that counts as long."""


class LongRoads(Result, frozen=True):
    long: Shards


@task("find_long")
def find_long(stage, shard, *, least_m):
    roads = stage.city.read_table(shard, ["road_id", "length_m"]).filter(pc.field("length_m") >= least_m)
    return Receipt(tables=stage.write_tables(long=roads), counts={"long": len(roads), "found_by": FindLong.version})


class FindLong(Stage):
    name, command, settings, result = "toy", "find-long", ToySettings, LongRoads
    summary, headline = "find the long roads", ("{long} long roads",)

    def needs(self, setup):
        return [ROADS]

    def run(self, run):
        least_m = run.settings.of(self).least_m
        return combine(run.executor.map("measuring", find_long, run.result(ROADS).roads, seconds=0, least_m=least_m))

    def exports(self):
        return {"long": lambda city, result: city.each_table(result.long)}


@pytest.fixture
def where(trained, tmp_path):
    STAGES.append(FindLong())
    RECIPES.append(replace(PAPER, name="tiny", defaults={"steps": 10}))
    yield ["--store", copy_of(trained, tmp_path).store, "--city", "town"]
    del STAGES[-1], RECIPES[-1]


def help_of(command, capsys):
    with pytest.raises(SystemExit):
        parse([command, "--help"])
    return " ".join(capsys.readouterr().out.split())


def test_a_new_stage_is_in_the_commands_the_config_and_the_status(garner, where, trained, tmp_path, capsys):
    def state(*more):
        found = garner("status", *where, *more)["stages"]["find-long"]
        return found["state"], found["why"]

    assert "--least-m N The shortest road that counts as long. Default: 100." in help_of("find-long", capsys)
    assert state() == ("not run", "")
    long_roads = pc.sum(pc.greater(table_of(trained, "roads")["length_m"], pa.scalar(140))).as_py()
    assert garner("find-long", *where, "--least-m", 140)["stages"]["find-long"]["counts"]["long"] == long_roads > 0
    assert state() == ("done", "")
    (tmp_path / "toy.toml").write_text("[toy]\nleast_m = 150")
    assert state("--config", tmp_path / "toy.toml") == ("out of date", "least_m changed")
    garner("clean", *where)
    assert garner("export", *where, "--table", "long", "--out", tmp_path / "long.csv")["rows"] == long_roads


def test_a_new_version_of_a_stage_uses_neither_its_result_nor_its_receipts(garner, where, monkeypatch):
    shards = garner("find-long", *where)["stages"]["find-long"]["counts"]["found_by"]
    monkeypatch.setattr(FindLong, "version", 2)
    assert garner("status", *where)["stages"]["find-long"]["why"] == "garner-ray's method changed"
    assert garner("find-long", *where)["stages"]["find-long"]["counts"]["found_by"] == 2 * shards


def test_a_new_recipe_is_in_the_commands_the_config_and_the_status(garner, where, capsys):
    assert "One of: garner, pretrained, paper, tiny." in help_of("train", capsys)
    summary = garner("train", *where, "--recipe", "tiny", "--workers", 1, "--set", "train.steps=")
    assert summary["stages"]["train"]["counts"]["steps"] == 10
    assert garner("status", *where)["stages"]["train"]["state"] == "done"
    RECIPES[-1] = replace(RECIPES[-1], version=2)
    assert garner("status", *where)["stages"]["train"]["state"] == "out of date"


def test_no_stage_is_named_outside_its_folder():
    package, found = Path(garner_ray.__file__).parent, []
    for path in package.rglob("*.py"):
        others = [stage for stage in STAGES if not path.is_relative_to(package / "stages" / stage.name)]
        spelled = {stage.key(name) for stage in others for name in stage.settings.model_fields}
        spelled |= {stage.command for stage in others} | {f"{stage.name} result" for stage in others}
        if path == package / "__init__.py":
            spelled.remove("evaluate")  # The name of a public function, as of a command.
        for node in ast.walk(ast.parse(path.read_text())):
            opens_a_stage = isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".stage")
            if (opens_a_stage and isinstance(node.args[0], ast.Constant)) or getattr(node, "value", None) in spelled:
                found.append(f"{path}:{node.lineno}")
    assert found == []


def test_a_task_keeps_its_receipts_when_its_function_is_renamed(tmp_path):
    def measure(stage, item):
        return Receipt(counts={"by": 1})

    def renamed(stage, item):
        return Receipt(counts={"by": 2})

    executor = InProcessExecutor(CityStore(str(tmp_path), "c").stage("toy"))
    assert [executor.one("", task("key")(function), 0).counts["by"] for function in (measure, renamed)] == [1, 1]
    assert executor.one("", task("other")(renamed), 0).counts["by"] == 2
