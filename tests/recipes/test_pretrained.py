"""The default without photos: its network, its projection, the shipped model, and `garner pretrain`."""

import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from scipy.special import ndtr

from garner_ray import build_city, open_city
from garner_ray.arrays import unit_rows
from garner_ray.recipes.inputs import TAG_TARGETS
from garner_ray.recipes.pretrained import SHIPPED_MODEL, projection
from garner_ray.recipes.pretrained.network import GROUPS, NO_GROUP, Batch, ChunkSampler, NetworkShape, RoadNetwork
from garner_ray.stages.roads import ROADS
from garner_ray.stages.train import TRAIN
from garner_ray.stages.train.model_file import read_model_file
from garner_ray.stages.train.tags import read_tags
from garner_ray.store.city import CityStore
from tests.made_up import copy_of, street_grid, write_osm

SHAPE = NetworkShape([0, 1], [4], [0, 4, NO_GROUP], [1.0, 0.5, 2.0], hidden_dim=8)


def weights_of(store, name):
    return safetensors.numpy.load(TRAIN.read_model(str(store), name).data)


def test_the_loss_is_the_centred_error_of_known_targets():
    rng, model = np.random.default_rng(0), RoadNetwork(SHAPE)
    inputs, shown, targets = rng.normal(size=(20, 9)), 1.0 * (rng.random((20, 7)) < 0.5), rng.normal(size=(20, 3))
    targets[:5, 2] = np.nan
    loss = model(Batch(*(torch.tensor(part).float() for part in (inputs, shown, targets))))

    weights = {name: value.numpy() for name, value in model.state_dict().items()}
    values = np.hstack([inputs * shown[:, [0, 1] * 4 + [4]], 2 * shown - 1])
    for layer in ("first", "second", "heads"):
        values = values @ weights[f"{layer}.weight"].T + weights[f"{layer}.bias"]
        values = values if layer == "heads" else values * ndtr(values)
    expected = 0
    for column, counts in enumerate([1 - 0.85 * shown[:, 0], 1 - 0.85 * shown[:, 4], 1.0 * (np.arange(20) >= 5)]):
        errors = values[:, column] - np.nan_to_num(targets[:, column])
        errors -= np.average(errors, weights=counts)
        expected += SHAPE.target_weights[column] * np.mean(counts * errors**2)
    assert loss.item() == pytest.approx(expected, rel=1e-4)


def test_a_step_reads_one_chunk_and_never_a_held_out_road_or_a_group_that_the_city_lacks():
    read = []

    def chunk(number):
        read.append(number)
        ids = np.arange(100.0)
        return {"inputs": np.ones((100, 9)), "targets": np.tile(ids[:, None], 3), "is_held_out": ids < 10}

    present = np.array([group != "surroundings" for group in GROUPS])
    sampler = ChunkSampler(SHAPE, chunk, np.array([100] * 3), present, 64, 0, torch.device("cpu"))
    assert not read
    batches = [sampler(step, 0) for step in range(20)]
    assert (len(read), set(read)) == (20, {0, 1, 2})
    assert min(batch.targets.min() for batch in batches) == 10
    assert sampler.held_out[0].targets.max() == 9
    assert torch.cat([batch.shown for batch in batches]).any(dim=0).tolist() == present.tolist()
    assert torch.equal(sampler(3, 0).inputs, batches[3].inputs)


def test_the_projection_keeps_the_inputs_and_follows_the_shared_space():
    rng = np.random.default_rng(0)
    causes = rng.normal(size=(900, 12))
    shared = (causes @ rng.normal(size=(12, 512)) + 3).astype(np.float32)
    blocks = {"first": shared[:, :256], "own": rng.normal(size=(900, 2)) * [1, 50], "place": np.zeros((900, 128))}
    blocks = {name: block.astype(np.float32) for name, block in blocks.items()}
    vectors = projection.Projection.fit(blocks, shared, 0)(blocks)

    np.testing.assert_allclose(vectors.mean(axis=0), shared.mean(axis=0), atol=1e-2)
    # After the best rotation, and only then, the products of the two sets of values form a symmetric matrix.
    balanced = (vectors - vectors.mean(axis=0)).T @ (shared - shared.mean(axis=0))
    assert np.corrcoef(balanced.ravel(), balanced.T.ravel())[0, 1] > 0.8
    assert np.trace(balanced) > 0
    wanted, known = np.hstack([causes, blocks["own"] / [1, 50]]), np.column_stack([vectors, np.ones(900)])
    fit = np.linalg.lstsq(known[:700], wanted[:700], rcond=1e-4)[0]
    assert np.square(known[700:] @ fit - wanted[700:]).mean() < 0.02


@pytest.fixture(scope="module")
def two_towns(tmp_path_factory):
    store = tmp_path_factory.mktemp("towns")
    build_city("north", street_grid(12, seed=1), store=store)
    build_city("south", street_grid(12, lon=-58.4, lat=-34.6, seed=2), store=store)
    return store


def test_a_new_city_takes_the_shipped_network_as_it_is(two_towns):
    shipped, own = safetensors.numpy.load_file(SHIPPED_MODEL), weights_of(two_towns, "north")
    assert all(np.array_equal(own[name], values) for name, values in shipped.items())
    assert "steps" not in CityStore(str(two_towns), "north").stage("train").manifest().counts
    assert Path(SHIPPED_MODEL).stat().st_size < 3_000_000


def test_two_cities_that_never_met_have_comparable_vectors(two_towns):
    north, south = (open_city(name, two_towns) for name in ("north", "south"))
    nearest = (unit_rows(south.vectors()) @ unit_rows(north.vectors()).T).argmax(axis=1)
    assert (north.embeddings()["highway"].to_numpy()[nearest] == south.embeddings()["highway"]).mean() > 0.8

    roads = north.embeddings().set_index("road_id")
    speeds = roads["highway"].map({"primary": 60, "tertiary": 40, "residential": 20})
    predicted = north.predict(speeds + np.random.default_rng(0).normal(0, 3, len(roads)), for_city=south).roads
    assert predicted.groupby("highway")["prediction"].mean().to_dict() == pytest.approx(
        {"primary": 60, "tertiary": 40, "residential": 20}, abs=5
    )


def test_shards_do_not_show_in_the_embeddings(garner, trained, tmp_path):
    city = copy_of(trained, tmp_path)
    garner("export", "--store", tmp_path, "--table", "model", "--out", tmp_path / "model.safetensors")
    options = ["--model", tmp_path / "model.safetensors", "--set", "roads.shard_roads=16000"]
    garner("run", "--store", tmp_path, "--city", "town", *options)
    assert len(ROADS.required(city).roads) == 1 < len(ROADS.required(trained).roads)
    whole, sharded = (open_city("town", store).embeddings().set_index("road_id") for store in (tmp_path, trained.store))
    whole, sharded = np.stack(whole["embedding"]), np.stack(sharded["embedding"][whole.index])
    assert (unit_rows(whole) * unit_rows(sharded)).sum(axis=1).min() > 0.999


@pytest.mark.slow
def test_a_training_setting_tunes_the_network_and_no_steps_leave_it_random(garner, two_towns, tmp_path):
    copy_of(CityStore(str(two_towns), "north"), tmp_path)
    shipped = safetensors.numpy.load_file(SHIPPED_MODEL)["second.weight"].ravel()
    counts = garner("train", "--store", tmp_path, "--city", "north", "--workers", 1)["stages"]["train"]["counts"]
    assert counts["steps"] == 300
    assert 0.9 < np.corrcoef(shipped, weights_of(tmp_path, "north")["second.weight"].ravel())[0, 1] < 0.9999
    garner("train", "--store", tmp_path, "--city", "north", "--steps", 0)
    assert "weights are random" in garner.log
    assert abs(np.corrcoef(shipped, weights_of(tmp_path, "north")["second.weight"].ravel())[0, 1]) < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--pretrained", SHIPPED_MODEL, "--steps", 0], "asks for random weights"),
        (["--pretrained", SHIPPED_MODEL, "--recipe", "paper"], "the paper recipe does not read it"),
        (["--pretrained", "absent.safetensors"], "does not exist"),
        (["--pretrained", "hf://nobody"], "Write hf://OWNER/NAME"),
        (["--model", SHIPPED_MODEL], "Give it as --pretrained"),
        (["--set", "train.negative_degree=6"], "add --recipe garner or paper"),
    ],
)
def test_a_choice_that_cannot_be_obeyed_is_refused(garner, two_towns, options, message):
    assert message in garner("train", "--store", two_towns, "--city", "north", *options, fails=True)


def write_tagged_town(path, lon):
    """Every third row of streets is a lit primary road. The ways are out of order, as Overpass writes them."""
    nodes = {1 + 12 * row + column: (lon + column / 700, 50 + row / 1000) for row in range(12) for column in range(12)}
    main, side = {"highway": "primary", "lit": "yes", "sidewalk:left": "yes"}, {"lit": "no"}
    ways = [(range(1 + 12 * row, 13 + 12 * row), side if row % 3 else main) for row in range(12)]
    ways += [(range(1 + column, 145, 12), {}) for column in range(12)]
    ways.append(([1, 6, 138, 133, 1], {"highway": None, "landuse": "industrial"}))
    route = "<relation id='1'><member type='way' ref='1' role=''/><tag k='route' v='bus'/></relation></osm>"
    text = write_osm(path, nodes, ways).read_text().replace("<way id='2'>", "<way id='99'>")
    path.write_text(text.replace("</osm>", route))
    return path


@pytest.fixture(scope="module")
def pretraining(tmp_path_factory):
    from garner_ray.cli.main import main

    folder = tmp_path_factory.mktemp("pretraining")
    maps = [str(write_tagged_town(folder / f"{name}.osm", lon)) for name, lon in (("east", 20), ("west", 5))]
    options = ["--store", str(folder / "store"), "--out", str(folder / "model.safetensors"), "--steps", "60"]
    assert main(["pretrain", *maps, *options, "--workers", "2"]) == 0
    return folder


@pytest.mark.ray
def test_pretraining_reads_tags_routes_and_land_use(pretraining):
    city = CityStore(str(pretraining / "store"), "west-drive")
    shards = ROADS.required(city).roads
    made = read_tags(city.stage("train"), str(pretraining / "west.osm"), source_id=None, roads=shards)
    tags, roads = city.read_tables(made.tables["tags"]).to_pandas(), city.read_tables(shards).to_pandas()
    way, is_main = roads["osm_way_ids"].str[0], roads["highway"] == "primary"
    assert list(tags) == list(TAG_TARGETS)
    assert tags["sidewalk"].notna().equals(is_main)
    assert tags["lit"].fillna(-1).tolist() == np.select([is_main, way.isin([*range(13), 99])], [1, 0], -1).tolist()
    assert (tags["bus_route"] == 1).equals(way == 1)
    assert tags["industrial"][way == 15].tolist() == [1] * (way == 15).sum()
    assert tags["industrial"][way == 23].isna().all()


@pytest.mark.ray
def test_a_city_starts_from_a_network_of_your_own(garner, pretraining, two_towns, tmp_path):
    file = pretraining / "model.safetensors"
    assert read_model_file(str(file)).card["cities"] == ["east-drive", "east-bike", "west-drive", "west-bike"]
    (fitted,) = CityStore(str(pretraining / "store"), "east-drive").stage("pretrain").receipts("fit")
    assert fitted.counts["workers"] == 2
    copy_of(CityStore(str(two_towns), "north"), tmp_path)
    garner("train", "--store", tmp_path, "--pretrained", file, "--city", "north")
    own = weights_of(tmp_path, "north")
    assert all(np.array_equal(own[name], values) for name, values in safetensors.numpy.load_file(file).items())
    assert "would overwrite north's --pretrained" in garner(
        "export", "--store", tmp_path, "--table", "model", "--out", file, fails=True
    )


def test_pretraining_changes_no_city_of_the_users(garner, two_towns, tmp_path):
    store = shutil.copytree(two_towns, tmp_path / "store")
    out = ["--store", store, "--out", tmp_path / "model.safetensors"]
    garner("run", "--store", store)  # The store is a copy, and records where its sources are now.
    records = {path: path.read_bytes() for path in (*store.glob("*/city.json"), *store.glob("*/*/manifest.json"))}
    assert garner("pretrain", "north", "south", "--city", "south", "--steps", 3, *out)["cities"] == ["north", "south"]
    assert {path: path.read_bytes() for path in records} == records
    assert read_model_file(str(tmp_path / "model.safetensors")).card["cities"] == ["south", "north"]
    assert not [path for path in store.glob("north/pretrain/**/*") if path.is_file()]
    garner("pretrain", "north", "south", "--city", "south", "--steps", 5, *out)
    assert "from the checkpoint at step 3" in garner.log
    garner("clean", "--store", store)
    assert not list(store.glob("*/pretrain/*.safetensors"))
    assert "does not exist" in garner("pretrain", "maps/absent.osm.pbf", *out, fails=True)


@pytest.mark.ray
def test_a_network_is_downloaded_from_a_hub(pretraining, two_towns, tmp_path, monkeypatch):
    data = (pretraining / "model.safetensors").read_bytes()

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path == "/lab/roads/resolve/main/model.safetensors" else 404)
            for name, value in {"ETag": '"abc"', "X-Repo-Commit": "1" * 40, "Content-Length": len(data)}.items():
                self.send_header(name, str(value))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(data)

    def garner(*options):
        line = [sys.executable, "-m", "garner_ray", *options, "--store", tmp_path, "--city", "north", "--json"]
        done = subprocess.run(line, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    copy_of(CityStore(str(two_towns), "north"), tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        garner("train", "--pretrained", "hf://lab/roads")
        server.shutdown()
    assert np.array_equal(weights_of(tmp_path, "north")["first.weight"], safetensors.numpy.load(data)["first.weight"])
    assert not garner("export", "--out", tmp_path / "roads.parquet")["out_of_date"]


def test_the_shipped_network_knows_speed_limits_in_a_city_that_it_never_saw(data, tmp_path):
    from sklearn.linear_model import Ridge

    assert not any("liechtenstein" in name for name in read_model_file(SHIPPED_MODEL).card["cities"])
    scores = {}
    for steps in (None, 0):
        settings = {"inputs.without": "maxspeed", "train.steps": steps}
        city = build_city("valley", data / "osm/liechtenstein.osm.pbf", store=tmp_path, settings=settings)
        limits = city.embeddings()["maxspeed_kph"].dropna()
        vectors = city.vectors()[limits.index]
        vectors = (vectors - vectors.mean(axis=0)) / vectors.std(axis=0)
        draws = np.random.default_rng(0).integers(len(limits), size=(30, 50))
        scores[steps] = np.mean([Ridge(300).fit(vectors[d], limits.iloc[d]).score(vectors, limits) for d in draws])
    assert scores[None] > scores[0] > 0
