"""Which columns a layer gives, and how its codes for unknown are declared."""

import json

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely

from garner_ray.errors import GarnerError
from garner_ray.pipeline import config
from garner_ray.pipeline.lists import Appended, merge_appended
from garner_ray.stages.inputs import InputSettings, Layer
from garner_ray.stages.inputs.layers.own_values import ColumnReader, model_columns
from garner_ray.stages.inputs.layers.vector_files import features_of
from tests.layers import read_features
from tests.made_up import street_grid

NAN = np.nan


@pytest.fixture
def layer_of(tmp_path):
    def save(values, lon=10, **options):
        points = shapely.points(np.broadcast_to(lon, len(pd.DataFrame(values))), 50)
        gpd.GeoDataFrame(values, geometry=points, crs=4326).to_file(tmp_path / "a.geojson")
        return Layer(name="x", file=str(tmp_path / "a.geojson"), **options)

    return save


def test_text_gives_measurements_but_no_ids_postcodes_or_dates(layer_of):
    measured = {
        "height_m": ["14.2", "6.4"],
        "rent": ["$1,200", "NA"],
        "crashes_per_year": ["3", "4"],
        "built": [1990, 2],
    }
    others = {"area_id": ["1", "2"], "ZipCode": ["55401", "55402"], "cell": ["007", "120"], "opened": ["1990", "2004"]}
    others |= {"seen": ["20240131", "20240201"], "parcel": ["1000010010", "1000020010"], "kind": ["oak", "elm"]}
    layer = layer_of(measured | others)
    np.testing.assert_array_equal(
        [*read_features(layer, None)[1].values()], [[14.2, 6.4], [1200, NAN], [3, 4], [1990, 2]]
    )
    assert "ZipCode (looks like ids" in features_of(layer, None).notes[-1]
    assert read_features(layer_of(others, columns=["Opened"]), None)[1]["opened"].tolist() == [1990, 2004]


@pytest.mark.parametrize("columns", [None, ["income"]])
def test_a_word_among_numbers_stops_until_it_is_declared(layer_of, columns):
    income = {"income": ["52000", "61000", "74000", "see note"]}
    with pytest.raises(GarnerError, match=r"--unknown x\.income='see note'"):
        read_features(layer_of(income, columns=columns), None)
    found = features_of(layer_of(income, columns=columns, unknown={"income": "see note"}), None)
    np.testing.assert_array_equal(found.columns[0].values["income"], [52000, 61000, 74000, NAN])
    assert found.notes == ["x.income: taken for unknown: see note (1)"]


def test_a_column_with_lists_is_left_out_and_named(layer_of):
    found = features_of(layer_of({"lanes": ["2", "1", "2;3"]}), None)
    assert (found.columns[0].values, "leaving out lanes" in found.notes[0]) == ({}, True)


@pytest.mark.parametrize("gap", ["NA", "", "-9999"])
def test_json_may_mix_numbers_and_text_in_a_column(tmp_path, gap):
    point = {"type": "Feature", "geometry": {"type": "Point", "coordinates": [10, 50]}}
    rows = [point | {"properties": {"rent": rent, "tags": [1, 2]}} for rent in (520, 61.5, gap, "74")]
    (tmp_path / "a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": rows}))
    _, values = read_features(Layer(name="x", file=str(tmp_path / "a.geojson")), None)
    np.testing.assert_array_equal([*values.values()], [[520, 61.5, NAN, 74]])


def test_choices_that_cannot_apply_are_refused(layer_of):
    for options, cause in (({"classes": True}, "for rasters"), ({"unknown": {"rnak": 0}}, "Did you mean 'rank'")):
        with pytest.raises(GarnerError, match=cause):
            read_features(layer_of({"rank": [1]}, **options), None)


def test_longitudes_may_run_from_0_to_360(layer_of):
    shapes, _ = read_features(layer_of({"a": [1, 2, 3]}, lon=[0.25, 359.75, 180]), (-1, 49, 1, 51))
    assert shapely.get_x(shapes).tolist() == [0.25, -0.25]


def road_columns(**columns):
    reader = ColumnReader(pd.DataFrame(columns), "roads", "columns", {}, "")
    return model_columns([reader.read(name) for name in columns], "roads")


@pytest.mark.parametrize("values", [["1,5", "2", "wide"], [*map(str, range(20)), "12 m"]])
def test_numbers_that_are_spoilt_by_text_are_not_taken_for_classes(values):
    with pytest.raises(GarnerError, match="holds numbers, and also"):
        road_columns(width=values)


def test_text_numbers_and_flags_become_numbers():
    found = road_columns(a=[" 1.5", "", None], b=[True, False, None], c=["x", "y", "NA"], d=["1", "A", None])
    np.testing.assert_array_equal(found["a"], [1.5, NAN, NAN])
    np.testing.assert_array_equal([found["b=True"], found["c=x"], found["d=1"]], [[1, 0, NAN]] * 3)


def test_codes_from_the_command_line_join_a_layers_own():
    layers = {"x": {"file": "a", "unknown": [-1]}}
    for unknown in (["x.rank=-8,0", "y=5"], {"x": {"rank": [-8, 0]}, "y": 5}):
        settings = InputSettings(layers=layers, unknown=unknown)
        assert settings.with_codes(settings.layers[0]).codes == {"*": ("-1",), "rank": ("-8", "0")}


def test_options_that_are_not_set_change_no_manifest_and_replace_none_that_are():
    assert InputSettings(layers="x=a").inputs()["layers"] == [{"name": "x", "layer": None, "columns": None}]
    key = "inputs.layers"
    earlier, later = config.checked({key: {"x": {"file": "a", "unknown": -1}}}), config.checked({key: ["x=b"]})
    assert merge_appended(earlier, {key: Appended(later[key])})[key][0]["unknown"] == ["-1"]


def test_declared_codes_reach_layers_and_road_columns(inputs_of, tmp_path):
    streets = street_grid(3)
    streets.assign(width=np.resize(["7,5", "0", "-9999"], len(streets))).to_file(tmp_path / "roads.gpkg")
    lon, lat = streets.total_bounds[:2]
    (tmp_path / "rents.csv").write_text(f"lon,lat,rent\n{lon},{lat},$900\n{lon},{lat},-1\n")
    options = ["--roads", tmp_path / "roads.gpkg", "--road-column", "width", "--layer", f"x={tmp_path}/rents.csv"]
    assert "--unknown x.rent=-1" in inputs_of(*options, fails=True)
    assert "names no layer" in inputs_of(*options, "--unknown", "y=-1", fails=True)
    table = inputs_of(*options, "--unknown", "x.rent=-1", "--unknown", "columns=0")
    assert set(table["columns.width"].dropna()) == {7.5}
    np.testing.assert_allclose(table["x.rent_mean_600m"], 900, rtol=1e-5)
