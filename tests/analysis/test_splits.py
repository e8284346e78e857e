"""One label never stands on both sides of a split, so random labels earn no score."""

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely

from garner_ray import City, DistrictSplit, build_city
from garner_ray.probes.scoring import road_districts
from tests.analysis.plain_city import PlainCity
from tests.made_up import street_grid, write_osm


@pytest.fixture(scope="module")
def grid():
    """Straight streets, whose ways of eight segments mostly cross a district's border."""
    city = PlainCity(26, spacing_m=200)
    streets = street_grid(26, spacing_m=200)
    is_northward = (streets["v"] - streets["u"] == 1).to_numpy()
    column, row = np.divmod(streets["u"].to_numpy(), 26)
    city.street = np.where(is_northward, column, 100 + row)
    city.ways = 10 * city.street + np.where(is_northward, row, column) // 8
    city.tracts = column // 4 * 10 + row // 4
    for name, values in (("osm_way_ids", city.ways[:, None].tolist()), ("name", list(map(str, city.street)))):
        city.table = city.table.drop_columns(name).append_column(name, [values])
        city.roads[name] = values
    return city


def random_labels(grid, case, seed):
    """Random values in one of the forms that users have them in."""
    values = np.random.default_rng(seed).normal(50, 10, 2000)
    if case == "way ids":
        return pd.DataFrame({"way_id": np.unique(grid.ways), "value": values[np.unique(grid.ways)]})
    if case == "polygons":
        squares = [shapely.multilinestrings(grid.lines[grid.tracts == one]).envelope for one in np.unique(grid.tracts)]
        return gpd.GeoDataFrame({"value": values[: len(squares)]}, geometry=squares, crs=4326)
    owners = {"ways": grid.ways, "streets": grid.street, "tracts": grid.tracts}[case]
    return pd.Series(values[owners], grid.roads["road_id"])


def gains(prediction):
    """By how much `predict` beats the mean on each split, without the margins."""
    table = prediction.comparison.assign(mae=prediction.comparison["mae"] - prediction.comparison["margin"])
    errors = table.pivot(index="gap", columns="method", values="mae")
    return 1 - errors["predict"] / errors["the mean"]


@pytest.mark.parametrize(
    ("case", "seeds"), [("way ids", 1), ("ways", 3), ("streets", 3), ("tracts", 3), ("polygons", 3)]
)
@pytest.mark.quick(1)
def test_random_labels_earn_no_score(grid, case, seeds):
    found = pd.DataFrame(gains(City(grid).predict(random_labels(grid, case, seed))) for seed in range(seeds))
    assert "districts" in found
    assert found.mean().max() < 0.03


@pytest.mark.parametrize("case", ["ways", "streets", "tracts"])
def test_scikit_learns_folds_keep_a_label_whole(grid, case):
    labels = random_labels(grid, case, 0).to_numpy()
    frames = [grid.roads, grid.roads.drop(columns="osm_way_ids")] if case != "ways" else [grid.roads]
    for roads in frames:
        shared = [np.isin(labels[test], labels[train]).mean() for train, test in DistrictSplit().split(roads, labels)]
        # Where a street is missing, the rest of a tract may not touch it.
        assert max(shared) <= (0.1 if case == "tracts" else 0)
    districts = road_districts(grid.table)
    assert (pd.Series(districts).groupby(labels).nunique() > 1).mean() > 0.5


@pytest.mark.slow
def test_evaluate_earns_no_score_on_a_random_value_for_each_way(tmp_path):
    nodes = {1 + 25 * x + y: (20 + 0.003 * x, 50 + 0.002 * y) for x in range(25) for y in range(25)}
    lines = [*np.arange(1, 626).reshape(25, 25), *np.arange(1, 626).reshape(25, 25).T]
    ways = [(line[start : start + 9], {"name": f"Street {n}"}) for n, line in enumerate(lines) for start in (0, 8, 16)]
    city = build_city("c", write_osm(tmp_path / "map.osm", nodes, ways), store=tmp_path)
    values = np.random.default_rng(0).uniform(20, 60, len(ways))
    speeds = pd.DataFrame({"way_id": 1 + np.arange(len(ways)), "speed": values})
    results = city.evaluate(speeds=speeds, settings={"evaluate.random_splits": 5, "evaluate.spatial_splits": 1})
    errors = results.query("metric == 'mae'")
    assert set(errors["split"]) == {"spatial", "random"}
    assert errors["mean"].min() > 0.9 * np.abs(values - values.mean()).mean()
