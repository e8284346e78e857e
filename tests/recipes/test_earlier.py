"""The recipes that no longer train. `tests/store/test_releases.py` has their recorded embeddings."""

import numpy as np
import pytest
import safetensors.numpy
import shapely
from scipy import sparse
from scipy.special import ndtr

from garner_ray import open_city
from garner_ray.evaluation.plan import plan_variants
from garner_ray.graphs.sharded import ShardedGraph
from garner_ray.graphs.streets import along_streets, headings
from garner_ray.pipeline import config
from garner_ray.recipes.input_views import VIEW_GAINS
from garner_ray.stages.declaration import Run
from garner_ray.stages.graphs import GRAPHS
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN, city_inputs
from garner_ray.store.city import CityStore
from tests import plain
from tests.made_up import copy_of, table_of, unpack_release


def row_means(matrix):
    return matrix / matrix.sum(axis=1, keepdims=True)


@pytest.fixture
def masked(tmp_path):
    return CityStore(str(unpack_release("masked-with-photos-1", tmp_path) / "store"), "town")


@pytest.mark.slow
def test_a_masked_model_embeds_shards_as_the_dense_equations_do(garner, masked, tmp_path):
    garner("export", "--store", masked.store, "--table", "model", "--out", tmp_path / "model.safetensors")
    options = ["--model", tmp_path / "model.safetensors", "--set", "roads.shard_roads=16"]
    garner("run", "--store", masked.store, "--city", "town", *options)
    inputs = city_inputs(ROADS.required(masked), GRAPHS.required(masked), "none")
    assert len(inputs.roads) > 1

    weights = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    table, scaled = table_of(masked, "inputs").to_pandas(), {"road": [], "area": []}
    for name in sorted(name for name in weights if name.startswith(("basis.road/", "basis.area/"))):
        (unit, mean, deviation), values = weights[name], table[name[11:]].to_numpy(float)
        scaled[name[6:10]].append((np.arcsinh(values / unit) - mean) / deviation)
    mean, *components = weights["basis.vector/photos"]
    photos = (table.filter(like="photos.e").to_numpy() - mean) @ np.transpose(components)
    road, area = (np.nan_to_num(np.column_stack(of)).clip(-5, 5) for of in ([*scaled["road"], photos], scaled["area"]))
    graphs = {view: ShardedGraph(masked, shards).whole().toarray() for view, shards in inputs.graphs.items()}
    streets = along_streets(sparse.csr_array(graphs["topology"]), headings(shapely.from_wkb(table["geometry"])))
    views = {
        "topology": np.linalg.matrix_power(streets.toarray(), 8),
        "diffusion": np.linalg.matrix_power(row_means(1.0 * ((graphs["topology"] + graphs["topology"].T) > 0)), 12),
        "similarity": row_means(graphs["similarity"]),
    }
    sums = np.hstack([road, area]) @ weights["encoders.own"].T + weights["bias"]
    for (view, matrix), gain in zip(views.items(), VIEW_GAINS, strict=True):
        sums += gain * matrix @ road @ weights[f"encoders.{view}"].T
    np.testing.assert_allclose(open_city("town", masked.store).vectors()[:, :448], sums * ndtr(sums), atol=5e-3)


def test_a_multiscale_city_keeps_its_model_when_its_map_changes(garner, tmp_path):
    store = unpack_release("format-1", tmp_path)
    before = open_city("town", store).embeddings()
    model = TRAIN.required(CityStore(str(store), "town")).model
    before[["u", "v", "highway", "maxspeed_kph", "geometry"]][2:].assign(oneway=True).to_file(tmp_path / "later.gpkg")
    assert garner("run", "--store", store, "--city", "town", "--roads", tmp_path / "later.gpkg")["kept_model_of"]
    assert TRAIN.required(CityStore(str(store), "town")).model == model
    assert len(open_city("town", store).vectors()) == len(before) - 2


def test_lost_embeddings_are_made_again_with_the_stored_model(garner, tmp_path):
    store = unpack_release("format-1", tmp_path)
    for shard in store.glob("town/train/embeddings-*"):
        shard.unlink()
    garner("run", "--store", store, "--city", "town")
    expected = np.load(store / "expected.npz")["embedding"]
    np.testing.assert_allclose(open_city("town", store).vectors(), expected, atol=1e-5)


@pytest.mark.parametrize("recipe", ["masked", "multiscale"])
def test_a_new_model_is_refused_with_the_upgrade_step(garner, trained, tmp_path, recipe):
    message = garner("train", "--store", copy_of(trained, tmp_path).store, "--recipe", recipe, fails=True)
    assert f"The {recipe} recipe only embeds" in message
    assert "Add --recipe garner" in message


def test_a_masked_city_is_evaluated_without_an_untrained_model(masked):
    settings = config.resolve(config.with_implied(masked, {}, {}))
    assert plan_variants(Run(masked, settings, executor=None)) == []


def test_smoothing_along_streets_goes_straight_on_at_a_junction():
    # One road arrives from the west. The others leave to the east, to the north, and back.
    lines = shapely.linestrings([[(-1, 0), (0, 0)], [(0, 0), (1, 0)], [(0, 0), (0, 1)], [(0, 0), (-1, 0)]])
    np.testing.assert_allclose(headings(lines), [[90, 90], [90, 90], [0, 0], [-90, -90]])
    topology = sparse.csr_array(plain.topology([1, 0, 0, 0], [0, 2, 3, 1]))
    weights = np.array([2 * 0.5, 1.02, 0.02 + np.exp(-((90 / 35) ** 2)), 2 * 0.3])
    np.testing.assert_allclose(
        along_streets(topology, headings(lines)).toarray()[0], weights / weights.sum(), rtol=1e-5
    )
