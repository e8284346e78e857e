import shutil

import geopandas as gpd
import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from garner_ray import build_city
from garner_ray.analysis.street_types import street_types
from tests.analysis.plain_city import PlainCity
from tests.made_up import street_grid


def test_planted_types_are_found_counted_and_described():
    city = PlainCity(30)
    planted = city.roads.groupby(["highway", "oneway"]).ngroup().to_numpy()
    city.vectors = city.vectors + 12 * np.eye(12, dtype=np.float32)[planted]
    found = street_types([city])
    assert adjusted_rand_score(planted, found.roads["type"]) == 1
    lengths = found.roads.groupby("type")["length_m"].sum()
    np.testing.assert_allclose(found.types["share"], lengths / lengths.sum())
    assert lengths.is_monotonic_decreasing
    for kind in found.types.itertuples():
        roads = found.roads[found.roads["type"] == kind.type]
        assert kind.description.lower().startswith(roads["highway"].iloc[0] + ":")
        assert ("one-way" in kind.description) == roads["oneway"].iloc[0]
        assert set(kind.typical) <= set(roads["name"])


def test_types_hold_from_seed_to_seed_and_are_exported(garner, two_months, tmp_path):
    store, _, city, _ = two_months
    first, *others = (city.street_types(seed=seed).roads["type"] for seed in range(3))
    assert np.mean([adjusted_rand_score(first, other) for other in others]) > 0.9
    printed = garner("types", "--store", store, "--count", 4, "--out", tmp_path / "types.gpkg")["types"]
    written = gpd.read_file(tmp_path / "types.gpkg")
    assert set(zip(written["type"], written["description"], strict=True)) == {
        (one["type"], one["description"]) for one in printed
    }
    assert len(printed) == 4
    assert written.groupby(written.normalize().to_wkb())["type"].nunique().max() == 1
    assert "from 2 to 30" in garner("types", "--store", store, "--count", 1, fails=True)


def test_cities_under_one_model_share_types(garner, two_months, tmp_path, caplog):
    store, streets = (
        shutil.copytree(two_months[0], tmp_path / "store"),
        street_grid(15, lon=10, lat=50, spacing_m=200, seed=1),
    )
    build_city("other", streets, store=store, settings={"train.model": "grid"})
    where = ["types", "--store", store, "--city", "grid", "--with-city", "other"]
    printed = garner(*where, "--out", tmp_path / "both.parquet")["types"]
    written = gpd.read_parquet(tmp_path / "both.parquet")
    assert set(written["city"]) == {"grid", "other"}
    assert sum(one["share_in_other"] for one in printed) == pytest.approx(1)
    assert (written.groupby("type")["city"].nunique() == 2).any()
    untrained = build_city("untrained", streets, store=store, settings={"train.steps": 0})
    assert "not by embeddings" not in caplog.text
    types = build_city("other", store=store).street_types(4, with_cities=[untrained]).roads
    assert "not by embeddings, since untrained and other have different models" in caplog.text
    by_city = types.pivot(index="road_id", columns="city", values="type")
    assert by_city["other"].equals(by_city["untrained"])
