"""Measures search, predict and models that cross cities, on real data."""

import argparse
import re
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import geopandas as gpd
import h3
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import garner_ray
from benchmarks.encoder import RESNET, SMALL_CLIP
from benchmarks.timing import seconds
from garner_ray.pipeline import config
from garner_ray.pipeline.running import Pipeline
from garner_ray.printing import markdown_table
from garner_ray.settings import Choices
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.stages.images import PAPER_ENCODER
from garner_ray.stages.train import TRAIN
from garner_ray.store.city import CityStore

ROADS_ALONE = {"images.enabled": False}
_DRAWS = 4


def _london(pipeline: Pipeline, store: str, data: Path, encoder: str) -> dict[str, str]:
    """A photo's roads are those within 50 m of it, in the British National Grid. Training plays no part."""
    name = f"london-{re.sub(r'[^a-z0-9]+', '-', encoder)}"
    sources = {"roads.source": str(data / "london/roads.gpkg"), "images.source": str(data / "london/photos.csv")}
    pipeline.run(CityStore(store, name), TRAIN, sources | {"images.encoder": encoder, "train.steps": 0})
    city, queries = garner_ray.open_city(name, store), pd.read_csv(data / "london/queries.csv", index_col="image_id")
    places = gpd.GeoSeries.from_xy(queries["lon"], queries["lat"], crs=4326).to_crs(27700)
    found = city.search(queries=data / "london/queries.csv").to_crs(27700)
    found["is_right"] = found.distance(places[found["query"]], align=False) <= 50
    first = found[found["rank"] == 1]
    is_sure = first["confidence"] >= 0.5
    photos = [partial(city.search, photo=data / "london" / path) for path in queries["path"][:20]]
    roads = [partial(city.search, road=road) for road in city.embeddings()["road_id"][::500]]
    return {
        "A right road is first": f"{first['is_right'].mean():.1%}",
        "A right road is in the top ten": f"{found.groupby('query')['is_right'].any().mean():.1%}",
        "Mean confidence of the first": f"{first['confidence'].mean():.1%}",
        "AUROC of that confidence": f"{roc_auc_score(first['is_right'], first['confidence']):.2f}",
        "Right, of those with 0.5 or more": f"{first['is_right'][is_sure].mean():.0%} of {is_sure.sum()}",
        "A warm query by photo": f"{statistics.median(map(seconds, photos)) * 1000:.0f} ms",
        "A warm query by road": f"{statistics.median(map(seconds, roads)) * 1000:.0f} ms",
    }


def search(pipeline: Pipeline, store: str, data: Path) -> list[list[str]]:
    encoders = (RESNET, "facebook/dinov2-small", SMALL_CLIP, PAPER_ENCODER)
    found = {encoder: _london(pipeline, store, data, encoder) for encoder in encoders}
    return [["London", *found], *([name, *(one[name] for one in found.values())] for name in found[RESNET])]


def _draws(city: garner_ray.City, truth: pd.Series, groups: pd.Series, share: float) -> list[str]:
    draws = []
    for seed in range(_DRAWS):
        is_given = groups.isin(groups.drop_duplicates().sample(frac=share, random_state=seed))
        started, result, hidden = time.monotonic(), city.predict(truth[is_given]), truth[~is_given]
        found = result.roads.set_index("road_id").loc[hidden.index]
        printed = result.comparison.pivot_table(index="gap", columns="method", values="mae").loc[found["gap"]].mean()
        held = 100 * hidden.between(found["lower"], found["upper"]).mean()
        error = (found["prediction"] - hidden).abs().mean()
        draws.append([error, printed["predict"], held, time.monotonic() - started])
    return [f"{np.mean(values):.2f} ± {np.std(values):.2f}" for values in zip(*draws, strict=True)]


def predict(pipeline: Pipeline, store: str, data: Path) -> list[list[str]]:
    choices = {"roads.source": str(data / "manhattan/roads.gpkg")} | ROADS_ALONE
    pipeline.run(CityStore(store, "manhattan"), TRAIN, choices)
    pipeline.run(CityStore(store, "no-lanes"), TRAIN, choices | {"inputs.without": ["lanes"]})
    city, no_lanes = (garner_ray.open_city(name, store) for name in ("manhattan", "no-lanes"))
    roads = city.embeddings().merge(pd.read_csv(data / "manhattan/speeds.csv").drop_duplicates(["u", "v"]))
    speeds = roads.set_index("road_id").query("speed_kph > 0")
    lanes = city.embeddings().set_index("road_id").dropna(subset="lanes")
    rows = [["Labels", "MAE", "Printed MAE", "In the 90% interval", "Seconds"]]
    for label, model, roads, share in (("speed_kph", city, speeds, 0.2), ("lanes", no_lanes, lanes, 0.5)):
        units = {
            "roads": roads.index.to_series(),
            "ways": roads["osm_way_ids"].map(min),
            "districts": roads["h3"].map(partial(h3.cell_to_parent, res=8)),
        }
        for unit, groups in units.items():
            truth = roads[label].astype(float)
            rows.append([f"{label}, on {share:.0%} of the {unit}", *_draws(model, truth, groups, share)])
    return rows


def across(pipeline: Pipeline, store: str, data: Path) -> list[list[str]]:
    malta, baltimore = CityStore(store, "malta"), CityStore(store, "baltimore")
    pipeline.run(malta, TRAIN, {"roads.source": str(data / "osm/malta.osm.pbf")} | ROADS_ALONE)
    sources = {"roads.source": str(data / "osm/baltimore.osm.pbf"), "evaluate.random_splits": 0} | ROADS_ALONE
    models: dict[str, Choices] = {
        "Baltimore": {"train.with_cities": []},
        "Baltimore and Malta": {"train.with_cities": ["malta"]},
        "Malta": {"train.model": "malta"},
    }
    rows, scores = [["Model trained on", "Baltimore AUROC"]], {}
    for name, choices in models.items():
        results = pipeline.run(baltimore, EVALUATE, sources | config.checked(choices))[EVALUATE].manifest.facts
        scores = {r["method"]: f"{r['mean']:.2f} ± {r['sd']:.2f}" for r in results["results"] if r["metric"] == "auroc"}
        rows.append([name, scores["embeddings"]])
    return [*rows, *([f"None: {name}", scores[name]] for name in ("untrained model", "smoothed inputs"))]


def main() -> None:
    measures = {measure.__name__: measure for measure in (search, predict, across)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of real data")
    parser.add_argument("--only", choices=measures, nargs="+", default=measures)
    parser.add_argument("--store", help="keep the cities here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Pipeline() as pipeline:
        store = str(Path(arguments.store or folder).resolve())
        for name in arguments.only:
            print(markdown_table(measures[name](pipeline, store, arguments.data.resolve())), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
