"""Layers that name roads by their ids, and vectors as inputs."""

import numpy as np
import pandas as pd
import pytest
import rasterio
from rasterio.transform import from_bounds
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score

import garner_ray
from tests.made_up import copy_of, table_of

pytestmark = pytest.mark.slow


@pytest.fixture
def city(trained, tmp_path):
    return copy_of(trained, tmp_path / "store")


@pytest.fixture(scope="module")
def roads(trained):
    return table_of(trained, "roads").to_pandas()


def inputs_with(garner, city, path):
    garner("compute-inputs", "--store", city.store, "--city", "town", "--layer", f"mine={path}")
    return table_of(city, "inputs").to_pandas().filter(regex=r"^mine\.")


def write_vectors(form, folder, ids, vectors):
    frame = pd.DataFrame({"road_id": ids})
    if form == "npz":
        np.savez(folder / "mine.npz", road_id=np.array(ids, dtype=str), embedding=vectors)
        return folder / "mine.npz"
    if form == "parquet":
        frame.assign(embedding=list(vectors)).set_index("road_id").to_parquet(folder / "mine.parquet")
        return folder / "mine.parquet"
    if form == "lists":
        frame.assign(embedding=vectors.tolist()).to_csv(folder / "mine.csv")
    else:
        frame = frame.join(pd.DataFrame(vectors).add_prefix("embedding_"))
        style = {"sep": ";", "decimal": ",", "encoding": "utf-8-sig"} if form == "european" else {}
        frame.to_csv(folder / "mine.csv", index=False, **style)
    return folder / "mine.csv"


@pytest.mark.parametrize("key", [["road_id"], ["u", "v"]])
def test_values_land_on_their_roads(garner, city, roads, tmp_path, key):
    some = roads.sample(300, random_state=0)
    table = some[key].assign(noise_db=some.index + 0.5, surveyor="Ann")
    repeated = table.head(1).assign(noise_db=table["noise_db"].iloc[0] + 2)
    stray = table.head(1).assign(**{key[0]: "987654"})
    pd.concat([table, repeated, stray]).to_csv(tmp_path / "mine.csv", index=False)
    found = inputs_with(garner, city, tmp_path / "mine.csv")
    expected = table["noise_db"].reindex(roads.index)
    expected[some.index[0]] += 1
    assert list(found) == ["mine.noise_db"]
    np.testing.assert_array_equal(found["mine.noise_db"], expected)
    for words in ("name 300 of", "1 rows name no road", "1 roads have several rows", "leaving out surveyor"):
        assert words in garner.log


@pytest.mark.parametrize("form", ["parquet", "npz", "lists", "columns", "european"])
def test_a_vector_is_one_input_however_it_is_saved(garner, city, roads, tmp_path, form):
    vectors = np.random.default_rng(0).normal(size=(len(roads), 100)).round(3)
    path = write_vectors(form, tmp_path, roads["road_id"][:9:-1].tolist(), vectors[:9:-1])
    found = inputs_with(garner, city, path)
    vectors[:10] = np.nan
    assert list(found) == [f"mine.embedding[{place}]" for place in range(100)]
    np.testing.assert_allclose(found, vectors, rtol=1e-6)


def test_a_vector_reaches_the_embeddings_and_can_be_withheld_or_replaced(garner, city, roads, tmp_path):
    rng = np.random.default_rng(0)
    secret = rng.normal(size=len(roads))
    vectors = secret[:, None] * rng.normal(size=80) + 0.1 * rng.normal(size=(len(roads), 80))
    path = write_vectors("parquet", tmp_path, roads["road_id"], vectors)

    def told():
        return cross_val_score(Ridge(0.1), garner_ray.open_city("town", city.store).vectors(), secret).mean()

    train = ["train", "--store", city.store, "--city", "town"]
    assert told() < 0.1
    garner(*train, "--layer", f"mine={path}")
    assert told() > 0.8
    opened = garner_ray.open_city("town", city.store)
    opened.predict(roads.set_index("road_id")["length_m"][::3])
    assert "mine.embedding[79]" in opened.views().input_names
    write_vectors("parquet", tmp_path, roads["road_id"], vectors[:, :40])
    assert garner(*train)["stages"]["train"]["trained"]
    assert "only be withheld whole" in garner(*train, "--without", "mine.embedding[3]", fails=True)
    garner(*train, "--without", "mine.embedding")
    assert told() < 0.1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("road_id,noise\nelsewhere,1\n", "names a road of this city"),
        ("road_id,note\n{0},loud\n{1},quiet\n", "no column of numbers"),
        ('road_id,v1\n{0},"[1, 2]"\n{1},"[1, 2, 3]"\n', "of one length"),
        ("road_id,v1\n{0},[0.1 0.2 ... 0.3]\n", "lost its middle"),
    ],
)
def test_a_table_that_cannot_be_used_is_refused(garner, city, roads, tmp_path, text, message):
    (tmp_path / "mine.csv").write_text(text.format(*roads["road_id"]))
    options = ["--store", city.store, "--city", "town", "--layer", f"mine={tmp_path}/mine.csv"]
    assert message in garner("compute-inputs", *options, fails=True)


def test_a_raster_of_many_bands_is_one_vector_and_its_bands_have_names(garner, city, tmp_path):
    lines = garner_ray.open_city("town", city.store).embeddings()
    west, south, east, north = lines.total_bounds + np.array([-1, -1, 1, 1]) * 0.01
    values = np.random.default_rng(0).integers(-127, 128, size=(64, 1, 3)).astype(np.int8)
    values[:, :, 1] = -128
    profile = {"width": 3, "height": 1, "count": 64, "dtype": "int8", "nodata": -128, "crs": "EPSG:4326"}
    with rasterio.open(
        tmp_path / "a.tif", "w", transform=from_bounds(west, south, east, north, 3, 1), **profile
    ) as file:
        file.write(values)
        file.descriptions = [f"A{band:02}" for band in range(64)]
    found = inputs_with(garner, city, tmp_path / "a.tif")
    thirds = (lines.bounds[["minx", "maxx"]].to_numpy() - west) * 3 // (east - west)
    expected = np.where(values == -128, np.nan, values)[:, 0]
    assert list(found) == [f"mine.bands[{place}]" for place in range(64)]
    for third in range(3):
        inside = (thirds == third).all(axis=1)
        assert inside.any()
        np.testing.assert_array_equal(found[inside], np.tile(expected[:, third], (inside.sum(), 1)))
    (tmp_path / "c.toml").write_text('[inputs.layers]\nmine = {file = "a.tif", columns = ["A05"], classes = false}\n')
    garner("compute-inputs", "--store", city.store, "--city", "town", "--config", tmp_path / "c.toml")
    np.testing.assert_array_equal(table_of(city, "inputs")["mine.band6"].to_numpy(), found["mine.bands[5]"])
