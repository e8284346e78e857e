"""A choice is obeyed or refused, and a new one for a list says what it replaces."""

import pandas as pd
import pytest

from garner_ray import GarnerError, build_city
from garner_ray.cli.arguments import choices_of
from garner_ray.cli.main import main
from garner_ray.cli.parser import parse
from garner_ray.pipeline import config
from garner_ray.store.city import CityStore
from tests.made_up import copy_of, street_grid, table_of, write_osm


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    street_grid(4).to_file(folder / "roads.gpkg")
    build_city("town", folder / "roads.gpkg", store=folder, settings={"train.steps": 0})
    return CityStore(str(folder), "town")


@pytest.fixture
def city(built, tmp_path):
    return copy_of(built, tmp_path / "store")


@pytest.fixture
def where(city):
    return ["--store", city.store, "--city", city.name]


def test_a_second_without_and_a_second_layer_add_to_the_first(garner, city, where, built):
    roads = f"{built.store}/roads.gpkg"
    garner("compute-inputs", *where, "--without", "maxspeed", "--layer", f"rails={roads}")
    garner("compute-inputs", *where, "--without", "position", "--layer", f"trams={roads}")
    names = table_of(city, "inputs").column_names
    assert not [name for name in names if "maxspeed" in name or name.startswith("position")]
    assert {"rails", "trams"} <= {name.partition(".")[0] for name in names}


def test_a_whole_kind_can_be_withheld_after_one_of_its_columns(garner, city, where):
    for name in ("curvature", "structure"):
        garner("compute-inputs", *where, "--without", name)
    assert not [name for name in table_of(city, "inputs").column_names if name.startswith("structure")]


@pytest.mark.parametrize(
    ("name", "remembered", "words", "expected"),
    [
        ("roads.columns", ["a"], "--road-column b,a", ["a", "b"]),
        ("train.with_cities", ["a"], "--with-city b", ["a", "b"]),
        ("roads.fields", [["name", "A"], ["lanes", "B"]], "--road-field name=C", [["name", "C"], ["lanes", "B"]]),
        ("roads.codes", [["bridge.1", "yes"]], "--road-code bridge.2=no", [["bridge.1", "yes"], ["bridge.2", "no"]]),
        ("inputs.without", ["a"], "--set inputs.without= --without b", ["b"]),
        ("inputs.without", ["a"], "--set inputs.without=b --set inputs.without=c --without d", ["b", "c", "d"]),
        (
            "inputs.layers",
            [{"name": "census", "file": "/old", "layer": None, "columns": ["income"]}],
            "--layer census=/new",
            [{"name": "census", "file": "/new", "layer": None, "columns": ["income"]}],
        ),
    ],
)
def test_options_add_to_every_list_and_table(name, remembered, words, expected):
    choices = choices_of(parse(["run", *words.split()]))
    assert config.with_implied(CityStore("store", "c"), {name: remembered}, choices)[name] == expected


def test_a_whole_new_list_says_what_it_replaces(city, where, caplog, capsys):
    for withheld in ("maxspeed", "position"):
        build_city("town", store=city.store, settings={"inputs.without": [withheld]})
    assert "inputs.without no longer has maxspeed" in caplog.text
    assert main(["compute-inputs", *where, "--set", "inputs.without="]) == 0
    assert "inputs.without no longer has position" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("run --no-images --encoder timm/resnet18.a1_in1k", "--encoder"),
        ("run --encoder timm/resnet18.a1_in1k", "--encoder"),
        ("doctor --no-images --encoder timm/resnet18.a1_in1k", "--encoder"),
        ("doctor --set train.steps=3", "train.steps"),
        ("run --set graphs.radius_m=20", "graphs.radius_m"),
        ("run --images . --spacing-m 20", "--spacing-m"),
        ("run --images . --set images.encoding=cp1250", "images.encoding"),
        ("run --set graphs.threshold=0.5", "graphs.threshold"),
        ("run --model other --workers 2", "--workers"),
        ("run --model other --set train.learning_rate=0.1", "train.learning_rate"),
        ("run --set evaluate.seeds=2", "evaluate.seeds"),
        ("run --network bike", "roads.network"),
        ("evaluate --seeds 3", "--seeds"),
        ("export --out out.csv --set train.steps=5", "train.steps"),
        ("report --out out.html --set runtime.device=cpu", "runtime.device"),
        ("clean --set inputs.without=lanes", "inputs.without"),
    ],
)
def test_a_choice_that_cannot_take_effect_is_refused(garner, city, where, tmp_path, monkeypatch, words, named):
    monkeypatch.chdir(tmp_path)
    before, message = config.remembered(city), garner(*words.split(), *where, fails=True)
    assert named in message
    assert "has no effect" in message
    assert config.remembered(city) == before


def test_settings_that_the_source_leaves_without_effect_are_refused(garner, where, built, tmp_path):
    vectors = pd.DataFrame({"image_id": ["a"], "lon": 24.9, "lat": 60.2, "embedding": [[1.0, 2.0]]})
    vectors.to_parquet(table := tmp_path / "vectors.parquet")
    assert "holds vectors" in garner("run", *where, "--images", table, "--encoder", "timm/other", fails=True)
    assert "no effect on inspect of photos" in garner("inspect", table, "--network", "walk", fails=True)
    osm = write_osm(tmp_path / "map.osm", {1: (0, 0), 2: (0, 0.001)}, [([1, 2], {})])
    assert "is an OSM file" in garner("prepare-roads", *where, "--roads", osm, "--set", "roads.layer=a", fails=True)
    assert "contradict" in garner("run", *where, "--model", "other", "--set", "train.steps=5", fails=True)
    with pytest.raises(GarnerError, match=r"images.encoder.* has no effect"):
        build_city("new", f"{built.store}/roads.gpkg", store=tmp_path, settings={"images.encoder": "timm/other"})


def test_a_projects_config_file_serves_every_command(garner, where, tmp_path):
    (tmp_path / "city.toml").write_text('[train]\nsteps = 0\n[runtime]\ndevice = "cpu"')
    garner("export", *where, "--config", tmp_path / "city.toml", "--out", tmp_path / "out.parquet")
    (tmp_path / "city.toml").write_text('[images]\nsource = "."\nencoder = "timm/other"')
    garner("run", *where, "--config", tmp_path / "city.toml", "--no-images")


def test_an_unknown_input_offers_each_name_once(garner, where):
    offered = garner("compute-inputs", *where, "--without", "zzzzzz", fails=True).partition("Choose from: ")[2]
    assert offered.count("highway,") == 1
