import csv
from pathlib import Path

import geopandas as gpd
import h3
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import shapely

from garner_ray import open_city
from garner_ray.analysis.export.writing import write_shards
from garner_ray.readers.rows import Reading
from garner_ray.readers.tables import local_chunks


@pytest.fixture(scope="module")
def roads(trained):
    return open_city("town", trained.store).embeddings()


@pytest.fixture
def export(garner, trained, tmp_path):
    def run(name, *options, fails=False):
        said = garner("export", "--store", trained.store, "--out", tmp_path / name, *options, fails=fails)
        return said if fails else tmp_path / name

    return run


def test_every_format_holds_the_same_embeddings(export, roads):
    vectors, spread = np.stack(roads["embedding"]), [f"e{number}" for number in range(512)]
    parquet, package, text = (
        gpd.read_parquet(export("e.parquet")),
        gpd.read_file(export("e.gpkg")),
        pd.read_csv(export("e.CSV")),
    )
    arrays = np.load(export("e.npz"))
    for found in (
        np.stack(parquet["embedding"]),
        package[spread],
        text[spread],
        arrays["embedding"],
        np.load(export("e.npy")),
    ):
        np.testing.assert_array_equal(np.asarray(found, dtype=np.float32), vectors)
    for found in (parquet, package, text, arrays):
        assert list(found["road_id"]) == list(roads["road_id"])
    for lines in (parquet.geometry.values, package.geometry.values, shapely.from_wkt(text["geometry"])):
        assert shapely.equals_exact(np.array(lines), np.array(roads.geometry.values), 1e-7).all()
    assert package.crs == 4326


@pytest.mark.parametrize("table", ["roads", "images", "matches", "rejects", "cells"])
def test_every_table_can_be_a_geopackage_or_csv(export, table):
    rows = len(pd.read_parquet(export("t.parquet", "--table", table)))
    assert (
        len(gpd.read_file(export("t.gpkg", "--table", table)))
        == len(pd.read_csv(export("t.csv", "--table", table)))
        == rows
    )


def test_cell_means_equal_a_group_by(export, roads):
    cells = gpd.read_parquet(export("cells.parquet", "--table", "cells", "--resolution", 8)).set_index("h3")
    groups = roads.groupby(roads["h3"].map(lambda cell: h3.cell_to_parent(cell, 8)))
    assert cells["roads"].to_dict() == groups.size().to_dict()
    for cell, members in groups:
        np.testing.assert_allclose(cells["embedding"][cell], np.stack(members["embedding"]).mean(axis=0), atol=1e-5)
        assert cells.geometry[cell].contains(shapely.Point(h3.cell_to_latlng(cell)[::-1]))


def test_the_graph_links_each_road_to_those_that_start_where_it_ends(export, roads):
    expected = np.argwhere(roads["v"].to_numpy(int)[:, None] == roads["u"].to_numpy(int)).tolist()
    arrays = np.load(export("graph.npz", "--table", "graph"))
    assert (arrays["edge_index"].dtype, sorted(arrays["edge_index"].T.tolist())) == (np.int64, expected)
    np.testing.assert_array_equal(arrays["x"], np.stack(roads["embedding"]))
    (graph,), _ = pytest.importorskip("dgl").load_graphs(str(export("graph.dgl", "--table", "graph")))
    assert sorted(np.column_stack(graph.edges()).tolist()) == expected
    np.testing.assert_array_equal(graph.ndata["embedding"], arrays["x"])


def test_text_in_a_csv_stays_text_and_is_read_back(tmp_path):
    names = ["=1+1", "+44 road", "-5_3_0", "@home", "\t=1", 'a,"b"\nc', "plain"]
    write_shards([pa.table({"name": names, "lon": [-0.5] * 7})], out := str(tmp_path / "out.csv"), "test", {})
    with (tmp_path / "out.csv").open(newline="") as file:
        cells = list(csv.reader(file))[1:]
    assert cells == [["'" * (place < 5) + name, "-0.5"] for place, name in enumerate(names)]
    table = pa.concat_tables(local_chunks(Path(out), Reading("", lambda found: "name" in found, "")))
    assert table["name"].to_pylist()[:4] == names[:4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["out.xlsx"], "must end in one of"),
        (["out.npy", "--table", "roads"], "NumPy files hold vectors"),
        (["out.csv", "--table", "graph"], ".npz, .dgl"),
        (["out.csv", "--table", "cells", "--resolution", 12], "from 0 to 9"),
        (["out.csv", "--table", "credits"], "fetch-svi"),
    ],
)
def test_a_wrong_export_leaves_no_file(export, tmp_path, arguments, message):
    assert message in export(*arguments, fails=True)
    assert not list(tmp_path.iterdir())


def test_results_share_a_geopackage_each_in_its_own_layer(garner, two_months, tmp_path):
    where, out = ["--store", two_months[0], "--out", tmp_path / "results.gpkg"], tmp_path / "results.gpkg"
    roads = two_months[2].embeddings()
    # One release named every layer `geometry`, beside the `predictions` of the release before.
    stale = roads[["road_id"]].assign(prediction=-1.0).set_geometry(roads.geometry)
    stale.to_file(out, layer="predictions")
    stale.to_file(out, layer="geometry", DESCRIPTION="Written by garner-ray")
    garner("predict", *where, "--column", "maxspeed_kph")
    assert gpd.read_file(out)["prediction"].min() > 0
    garner("survey", *where, "--budget", 3)
    garner("search", *where, "--road", roads["road_id"][0])
    rows = {name: len(gpd.read_file(out, layer=name)) for name in gpd.list_layers(out)["name"]}
    assert rows == {"predictions": len(roads), "survey": 3, "search": 10}
