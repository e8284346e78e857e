import re
import subprocess
import sys

import geopandas as gpd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from garner_ray import GarnerError
from garner_ray.cli.arguments import choices_of
from garner_ray.cli.parser import build_parser, parse
from garner_ray.pipeline.config import to_remember, with_implied
from garner_ray.store.city import CityStore
from tests.made_up import copy_of, town_options

ROAD_COLUMNS = {"road_id", "u", "v", "highway", "oneway", "lanes", "maxspeed_kph", "length_m", "h3", "geometry"}


@pytest.mark.parametrize(
    ("table", "columns"),
    [
        ("roads", ROAD_COLUMNS),
        ("images", {"image_id", "lon", "lat", "embedding"}),
        ("matches", {"image_id", "road_id", "distance_m"}),
        ("rejects", {"image_id", "reason"}),
        ("embeddings", ROAD_COLUMNS | {"embedding"}),
    ],
)
def test_export_writes_plain_parquet(garner, trained, tmp_path, table, columns):
    summary = garner("export", "--store", trained.store, "--table", table, "--out", tmp_path / "out.parquet")
    written = pq.read_table(tmp_path / "out.parquet")
    assert columns <= set(written.column_names)
    assert len(written) == summary["rows"]
    if table == "embeddings":
        assert written["embedding"].type == pa.list_(pa.float32(), 512)
        assert gpd.read_parquet(tmp_path / "out.parquet").crs.to_string() == "OGC:CRS84"


def test_nothing_to_do_starts_neither_ray_nor_torch(trained, town, tiny_clip):
    script = (
        "import sys; from garner_ray.cli.main import main; assert main(sys.argv[1:]) == 0;"
        "assert not {'ray', 'torch'} & set(sys.modules)"
    )
    for arguments, word in ((["run", *town_options(town, tiny_clip)], "up to date"), (["status"], "done")):
        printed = subprocess.check_output(
            [sys.executable, "-c", script, *arguments, "--store", trained.store], text=True
        )
        assert printed.count(word) == 5


def test_status_follows_a_changed_setting_downstream(garner, trained):
    stages = garner("status", "--store", trained.store, "--city", "town", "--set", "graphs.neighbours=4")["stages"]
    assert [stage["state"] for stage in stages.values()] == ["done", "done", *["out of date"] * 3]
    assert stages["build-graphs"]["why"] == "neighbours changed"


def test_a_config_file_gives_way_to_options(garner, trained, tmp_path):
    (tmp_path / "garner.toml").write_text("[train]\nsteps = 7\n")
    options = ["status", "--store", trained.store, "--city", "town", "--config", tmp_path / "garner.toml"]
    assert garner(*options)["stages"]["train"]["why"] == "steps changed"
    assert garner(*options, "--set", "train.steps=20")["stages"]["train"]["state"] == "done"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--roads", "/b"], {"roads.source": "/b", "fetch.source": "panoramax"}),
        (
            ["--roads", "/b", "--set", "roads.place=Y"],
            {"roads.source": "/b", "roads.place": "Y", "fetch.source": "panoramax"},
        ),
        (
            ["--bbox", "-2,1,3,4", "--images", "/c"],
            {"roads.bbox": "-2.0,1.0,3.0,4.0", "images.source": "/c", "images.enabled": True},
        ),
    ],
)
def test_a_new_choice_replaces_the_alternatives_that_a_city_remembers(arguments, expected):
    remembered = {"roads.place": "X", "fetch.source": "panoramax"}
    choices = with_implied(CityStore("store", "c"), remembered, choices_of(parse(["run", *arguments])))
    assert to_remember(remembered | choices) == expected


def test_old_embeddings_stay_whole_while_the_roads_are_redone(garner, trained, tmp_path):
    copy_of(trained, tmp_path)
    garner("export", "--store", tmp_path, "--out", tmp_path / "before.parquet")
    garner("prepare-roads", "--store", tmp_path, "--city", "town", "--set", "roads.shard_roads=300")
    garner("export", "--store", tmp_path, "--out", tmp_path / "after.parquet")
    assert pq.read_table(tmp_path / "before.parquet").equals(pq.read_table(tmp_path / "after.parquet"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--city", "../up"], "cannot name a folder"),
        (["run", "--city", "new"], "--roads FILE"),
        (["run", "--city", "new", "--roads", "nowhere.pbf"], "nowhere.pbf does not exist"),
        (["run", "--city", "new", "--steps", "-1"], "train.steps is '-1'"),
        (["run", "--city", "new", "--set", "graphs.radius=4"], "Did you mean 'graphs.radius_m'"),
        (["run", "--city", "new", "--set", "steps=4"], "Did you mean 'train.steps'"),
        (["run", "--city", "new", "--images", ".", "--no-images"], "contradict"),
        (["run", "--city", "new", "--config", "nowhere.toml"], "Cannot read --config"),
        (["run", "--city", "new", "--place", "A", "--bbox", "-1,-2,3,4"], "contradict"),
        (["run", "--city", "new", "--bbox", "1,2,3"], "west,south,east,north"),
        (["run", "--city", "new", "--bbox", "3,2,1,4"], "west lies east"),
        (["run", "--city", "new", "--boundary", "nowhere.gpkg"], "nowhere.gpkg does not exist"),
        (["run", "--place", "../up", "--source", "mapillary"], "MAPILLARY_TOKEN"),
        (["run", "--city", "nyc", "--source", "google"], "'panoramax' or 'mapillary'"),
        (["fetch-svi", "--city", "nyc"], "--source panoramax"),
        (["train"], "--city"),
        (["export", "--city", "new", "--out", "x.parquet"], "has no city 'new'"),
    ],
)
def test_mistakes_exit_with_2_and_write_nothing(garner, tmp_path, arguments, message):
    assert message in garner(*arguments, "--store", tmp_path, fails=True)
    assert not list(tmp_path.iterdir())


def test_every_option_obeys_or_refuses_a_second_value():
    commands = next(action for action in build_parser()._actions if action.dest == "command").choices
    checked = 0
    for name, command in commands.items():
        for action in (action for action in command._actions if action.option_strings and action.nargs != 0):
            values = list(action.choices or ["1", "2"])[:2]
            words = [word for value in values for word in (action.option_strings[0], value)]
            command.required, command.error = False, lambda message: None  # Other options may be missing.
            try:
                found = vars(command.parse_known_args(words)[0])[action.dest]
            except GarnerError as error:
                found = str(error)
            assert all(value in found for value in values), (name, words)
            checked += 1
    assert checked > 300


@pytest.mark.parametrize(
    "words",
    [
        ["export", "--city", "a", "--out", "x.csv", "--out", "y.csv"],
        ["run", "--city", "a", "--set", "train.seed=1", "--set", "train.seed=2"],
        ["run", "--city", "a", "--road-field", "name=A", "--road-field", "name=B"],
    ],
)
def test_two_values_for_one_choice_are_refused(garner, tmp_path, words):
    assert re.search("takes one value|two values", garner(*words, "--store", tmp_path, fails=True))
