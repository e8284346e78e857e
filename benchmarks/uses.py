"""Measures search, predict and models that cross cities, on real data."""

import argparse
import re
import statistics
import tempfile
from functools import partial
from pathlib import Path

import geopandas as gpd
import h3
import numpy as np
import pandas as pd
import shapely
from sklearn.metrics import mean_poisson_deviance, roc_auc_score

import garner_ray
from benchmarks.encoder import RESNET, SMALL_CLIP
from benchmarks.quality.tasks import PLACES
from benchmarks.timing import seconds
from garner_ray.analysis.export.city import table_shards
from garner_ray.evaluation.studies import StudyPipeline
from garner_ray.pipeline import config
from garner_ray.printing import markdown_table
from garner_ray.settings import Choices
from garner_ray.stages.evaluate import EVALUATE
from garner_ray.stages.train import TRAIN
from garner_ray.store.city import CityStore

ROADS_ALONE = {"images.enabled": False}
_CLAIMS = [
    "Labels",
    "Real error, all hidden roads",
    "Share not `outside`",
    "Real error on those",
    "Error that `predict` reported",
    "Real / reported, worst draw",
    "Interval coverage (worst draw)",
]


def _london(pipeline: StudyPipeline, store: str, data: Path, encoder: str) -> dict[str, str]:
    """Score search by photo. A road within 50 m of the query is right. Training plays no part, so none is done."""
    name = f"london-{re.sub(r'[^a-z0-9]+', '-', encoder)}"
    sources = {"roads.source": str(data / "london/roads.gpkg"), "images.source": str(data / "london/photos.csv")}
    pipeline.run(CityStore(store, name), TRAIN, sources | {"images.encoder": encoder, "train.steps": 0})
    city = garner_ray.open_city(name, store)
    queries = pd.read_csv(data / "london/queries.csv", index_col="image_id")
    places = gpd.GeoSeries.from_xy(queries["lon"], queries["lat"], crs=4326).to_crs(27700)
    # Each half of the queries gets its confidence from the other. The halves lie west and east of each other.
    table = queries.assign(path=[str(data / "london" / path) for path in queries["path"]]).sort_values("lon")
    halves = table[: len(table) // 2].reset_index(), table[len(table) // 2 :].reset_index()
    found = pd.concat(city.search(queries=asked, calibrate=known) for asked, known in (halves, halves[::-1]))
    found = found.reset_index(drop=True).to_crs(27700)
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
        "Right, when confidence ≥ 0.5": f"{first['is_right'][is_sure].mean():.0%} of {is_sure.sum()}",
        "A warm query by photo": f"{statistics.median(map(seconds, photos)) * 1000:.0f} ms",
        "A warm query by road": f"{statistics.median(map(seconds, roads)) * 1000:.0f} ms",
    }


def search(pipeline: StudyPipeline, store: str, data: Path) -> list[list[str]]:
    """Score search by photo in London with each of three encoders."""
    encoders = (RESNET, "facebook/dinov2-small", SMALL_CLIP)
    found = {encoder: _london(pipeline, store, data, encoder) for encoder in encoders}
    return [["London", *found], *([name, *(one[name] for one in found.values())] for name in found[RESNET])]


def _checked_claims(result: garner_ray.Prediction, hidden: pd.Series) -> dict[str, float]:
    """Compare the real error on hidden roads with the reported one. For classes, it is the share wrong."""
    found = result.roads.set_index("road_id").loc[hidden.index]
    errors = (found["prediction"] - hidden).abs() if result.kind == "numbers" else found["prediction"] != hidden
    facts = {"all": errors.mean(), "claimed": 100 * found["uncertainty"].notna().mean()}
    found = found.dropna(subset="uncertainty")
    if len(found):
        ours = result.comparison.query("method == 'predict'").set_index("gap")
        printed = ours["mae"] if result.kind == "numbers" else 1 - ours["micro_f1"] / 100
        facts |= {"real": errors[found.index].mean(), "printed": printed[found["gap"]].mean()}
        facts["ratio"] = facts["real"] / facts["printed"]
        if result.kind == "numbers":
            facts["held"] = 100 * hidden[found.index].between(found["lower"], found["upper"]).mean()
    return facts


def _row(name: str, draws: list[dict[str, float]]) -> list[str]:
    found = pd.DataFrame(draws, columns=["all", "claimed", "real", "printed", "ratio", "held"])
    cells = [f"{found['all'].mean():.3g}", f"{found['claimed'].mean():.0f}%"]
    cells += [f"{found['real'].mean():.3g}", f"{found['printed'].mean():.3g}", f"{found['ratio'].max():.2f}"]
    cells.append(f"{found['held'].mean():.0f}% ({found['held'].min():.0f}%)")
    return [name, *("" if "nan" in cell else cell for cell in cells)]


def _drawn(groups: pd.Series, share: float, seed: int) -> pd.Series:
    return groups.isin(groups.drop_duplicates().sample(frac=share, random_state=seed))


def _units(roads: pd.DataFrame) -> dict[str, pd.Series]:
    districts = roads["h3"].map(partial(h3.cell_to_parent, res=8))
    return {"roads": roads.index.to_series(), "ways": roads["osm_way_ids"].map(min), "districts": districts}


def _built(pipeline: StudyPipeline, store: str, name: str, roads: Path, more: Choices | None = None) -> garner_ray.City:
    choices = {"roads.source": str(roads)} | ROADS_ALONE | config.checked(more or {})
    pipeline.run(CityStore(store, name), TRAIN, choices)
    return garner_ray.open_city(name, store)


def _taxi_speeds(city: garner_ray.City, data: Path) -> gpd.GeoDataFrame:
    roads = city.embeddings().merge(pd.read_csv(data / "manhattan/speeds.csv").drop_duplicates(["u", "v"]))
    return roads.set_index("road_id").query("speed_kph > 0")


def _uber_speeds(city: garner_ray.City, file: Path) -> gpd.GeoDataFrame:
    roads = city.embeddings().set_index("road_id")
    by_way = pd.read_csv(file).groupby("way_id")["value"].mean()
    speeds = roads["osm_way_ids"].explode().dropna().astype(int).map(by_way).groupby(level=0).mean()
    return roads.assign(speed_kph=speeds).query("speed_kph > 0")


def predict(pipeline: StudyPipeline, store: str, data: Path) -> list[list[str]]:
    """Check the reported errors and intervals, given Manhattan's speeds on various parts of the city."""
    city = _built(pipeline, store, "manhattan", data / "manhattan/roads.gpkg")
    roads = _taxi_speeds(city, data)
    rows = [_CLAIMS]
    for unit, share, count in (("roads", 0.2, 1), ("ways", 0.2, 1), ("districts", 0.2, 4), ("districts", 0.1, 4)):
        drawn = [_drawn(_units(roads)[unit], share, seed) for seed in range(count)]
        truth = roads["speed_kph"]
        draws = [_checked_claims(city.predict(truth[is_given]), truth[~is_given]) for is_given in drawn]
        rows.append(_row(f"Speed on {share:.0%} of the {unit}", draws))
    is_south = roads.geometry.bounds["maxy"].rank(pct=True) < 0.2
    rows.append(_row("Speed in the south", [_checked_claims(city.predict(truth[is_south]), truth[~is_south])]))
    return rows


def events(pipeline: StudyPipeline, store: str, data: Path) -> list[list[str]]:
    """Score counts of Baltimore's crashes, and check the scores from half of the districts on the other half."""
    city = _built(pipeline, store, "baltimore", data / "osm/baltimore.osm.pbf")
    result = city.predict(data / "baltimore/crashes.csv")
    rows = [["Baltimore's crashes", "D² on held-out districts", "D² that `predict` reported", "Interval coverage"]]
    for method in result.comparison.query("gap == 'districts'").itertuples():
        held_out = method.deviance_explained - method.margin
        rows.append([method.method, f"{held_out:.3f}", f"{method.deviance_explained:.3f}", ""])
    roads = result.roads.set_index("road_id").dropna(subset="label")
    for seed in range(3):
        is_given = _drawn(_units(roads)["districts"], 0.5, seed)
        half = city.predict(roads["label"][is_given], kind="counts")
        found = half.roads.set_index("road_id").assign(truth=roads["label"][~is_given]).query("gap == 'districts'")
        found = found.dropna(subset=["truth", "uncertainty"])
        truth = found["truth"]
        length_m = found["length_m"].clip(10)
        null = mean_poisson_deviance(truth, length_m * truth.sum() / length_m.sum())
        real = 1 - mean_poisson_deviance(truth, found["prediction"]) / null
        held = truth.between(found["lower"], found["upper"])
        busiest = held[found["prediction"].rank(pct=True) > 0.9]
        reported = half.scores["deviance_explained"]
        coverage = f"{held.mean():.0%} ({busiest.mean():.0%} on the busiest tenth)"
        rows.append([f"Half of the districts, draw {seed + 1}", f"{real:.3f}", f"{reported:.3f}", coverage])
    return rows


def leaks(pipeline: StudyPipeline, store: str, data: Path) -> list[list[str]]:
    """Check the reported errors when labels were made from an input, and when an input was made from the labels."""
    folder = Path(store).with_name(f"{Path(store).name}-inputs")
    folder.mkdir(exist_ok=True)
    roads = _built(pipeline, store, "seattle", data / "seattle/city.osm.pbf").embeddings()
    is_blank = _drawn(roads["name"], 0.5, 0)
    lines = roads[["u", "v", "name", "highway", "lanes", "geometry"]].assign(oneway=True)
    lines.assign(maxspeed=roads["maxspeed_kph"].mask(is_blank)).to_parquet(folder / "blanked.parquet")
    city = _built(pipeline, store, "blanked", folder / "blanked.parquet")
    limits = roads.assign(is_blank=is_blank).dropna(subset="maxspeed_kph").drop_duplicates(["u", "v"], keep=False)
    limits = city.embeddings()[["road_id", "u", "v"]].merge(limits.drop(columns="road_id")).set_index("road_id")
    rows = [_CLAIMS]
    for fast_kph in (45, 50):
        truth = (limits["maxspeed_kph"] > fast_kph).map({True: "fast", False: "slow"})
        claims = _checked_claims(city.predict(truth[~limits["is_blank"]]), truth[limits["is_blank"]])
        rows.append(_row(f"Seattle, speed limit over {fast_kph} km/h or not", [claims]))

    roads = _taxi_speeds(_built(pipeline, store, "manhattan", data / "manhattan/roads.gpkg"), data)
    is_given = _drawn(roads.index.to_series(), 0.1, 0)
    file = folder / "sensors.parquet"
    sensors = roads.loc[is_given, ["speed_kph", "geometry"]].to_crs(32618).reset_index(drop=True)
    sensors.set_geometry(sensors.interpolate(0.5, normalized=True)).to_parquet(file)
    city = _built(pipeline, store, "sensors", data / "manhattan/roads.gpkg", {"inputs.layers": [f"sensors={file}"]})
    result = city.predict(file)
    hidden = roads["speed_kph"].drop(result.roads.dropna(subset="label")["road_id"], errors="ignore")
    return [
        *rows,
        _row("Manhattan, sensors on 10% of the roads as both layer and labels", [_checked_claims(result, hidden)]),
    ]


def random_labels(pipeline: StudyPipeline, store: str, data: Path) -> list[list[str]]:
    """Measure the apparent gain on a random value for each of Seattle's ways, which nothing can predict."""
    city = _built(pipeline, store, "seattle", data / "seattle/city.osm.pbf")
    ways = city.embeddings()["osm_way_ids"].explode().unique()
    gains = []
    for seed in range(10):
        labels = pd.DataFrame({"way_id": ways, "value": np.random.default_rng(seed).normal(50, 10, len(ways))})
        scores = city.predict(labels).comparison
        errors = scores.assign(mae=scores["mae"] - scores["margin"]).pivot(index="gap", columns="method", values="mae")
        gains.append(1 - errors["predict"] / errors["the mean"])
    found = pd.DataFrame(gains)
    rows = [[f"Held-out {gap}", f"{found[gap].mean():.1%}", f"{found[gap].max():.1%}"] for gap in found]
    return [["Random labels by way", "Gain over predicting the mean", "Largest of ten seeds"], *rows]


def drift(pipeline: StudyPipeline, store: str, data: Path) -> list[list[str]]:
    """Apply a predictor of synthetic labels that follow a layer of zones, after the layer's values have grown."""
    folder = Path(store).with_name(f"{Path(store).name}-inputs")
    folder.mkdir(exist_ok=True)
    source = data / "seattle/city.osm.pbf"
    rng = np.random.default_rng(0)
    roads = _built(pipeline, store, "seattle", source).embeddings().set_index("road_id")
    loads = pd.Series(rng.uniform(10, 50, roads["h3"].nunique()), roads["h3"].unique())
    outlines = [shapely.Polygon(np.array(h3.cell_to_boundary(cell))[:, ::-1]) for cell in loads.index]
    truth = roads["h3"].map(loads) + rng.normal(0, 3, len(roads))

    def with_layer(factor: float) -> garner_ray.City:
        file = folder / f"zones-{factor}.parquet"
        gpd.GeoDataFrame({"load": factor * loads.to_numpy()}, geometry=outlines, crs=4326).to_parquet(file)
        return _built(pipeline, store, "zones", source, {"inputs.layers": [f"zones={file}"]})

    is_given = _drawn(_units(roads)["districts"], 0.7, 0)
    predictor = with_layer(1).predict(truth[is_given]).predictor()
    rows = []
    for factor in (1, 1.02, 1.05, 1.2, 1.6):
        result = predictor.predict(with_layer(factor))
        found = result.roads.set_index("road_id").assign(truth=truth)[~is_given]
        rows.append([f"× {factor}", f"{(found['prediction'] - found['truth']).abs().mean():.2f}", "None", "None"])
        if result.scores:
            claimed = found.dropna(subset="uncertainty")
            held = claimed["truth"].between(claimed["lower"], claimed["upper"]).mean()
            rows[-1][2:] = f"{result.scores['mae']:.2f}", f"{held:.0%}"
    return [["The layer's values", "Real MAE", "MAE that `predict` reported", "Interval coverage"], *rows]


def for_city(pipeline: StudyPipeline, store: str, data: Path) -> list[list[str]]:
    """Predict Seattle's speeds from Manhattan's labels, from a few of its own, and from both."""
    city = _built(pipeline, store, "manhattan", data / "manhattan/roads.gpkg")
    borrowed: Choices = {"train.model": "manhattan", "inputs.without": ["surroundings"]}
    other = _built(pipeline, store, "seattle-by-manhattan", data / "seattle/city.osm.pbf", borrowed)
    source = _uber_speeds(city, data / "manhattan/uber_speeds.csv")["speed_kph"]
    roads = _uber_speeds(other, data / "seattle/uber_speeds.csv")
    truth = roads["speed_kph"]
    rows = [_CLAIMS, _row("Seattle from Manhattan", [_checked_claims(city.predict(source, for_city=other), truth)])]
    for share in (0.02, 0.1):
        is_given = _drawn(_units(roads)["ways"], share, 0)
        results = {
            f"Seattle from Manhattan and {share:.0%} of its own ways": city.predict(
                source, for_city=other, for_city_labels=truth[is_given]
            ),
            f"Seattle from those {is_given.sum()} roads alone": other.predict(truth[is_given]),
        }
        rows += [_row(name, [_checked_claims(result, truth[~is_given])]) for name, result in results.items()]
    return rows


def across(pipeline: StudyPipeline, store: str, data: Path) -> list[list[str]]:
    """Score Baltimore's land use with its own model, with Malta's, and with one that the two share."""
    malta = CityStore(store, "malta")
    baltimore = CityStore(store, "baltimore")
    pipeline.run(malta, TRAIN, {"roads.source": str(data / "osm/malta.osm.pbf")} | ROADS_ALONE)
    sources = {"roads.source": str(data / "osm/baltimore.osm.pbf"), "evaluate.random_splits": 0} | ROADS_ALONE
    models: dict[str, Choices] = {
        "Baltimore": {"train.with_cities": []},
        "Baltimore and Malta": {"train.with_cities": ["malta"]},
        "Malta": {"train.model": "malta"},
    }
    rows = [["Model trained on", "Baltimore AUROC"]]
    scores = {}
    for name, choices in models.items():
        results = pipeline.run(baltimore, EVALUATE, sources | config.checked(choices))[EVALUATE].manifest.facts
        scores = {r["method"]: f"{r['mean']:.2f} ± {r['sd']:.2f}" for r in results["results"] if r["metric"] == "auroc"}
        rows.append([name, scores["embeddings"]])
    return [*rows, *([f"None: {name}", scores[name]] for name in ("untrained model", "smoothed inputs"))]


def phrases(pipeline: StudyPipeline, store: str, data: Path) -> list[list[str]]:
    """Score one phrase, with no labels or training, as a detector of San Francisco's roads with parking meters."""
    place = PLACES["san_francisco"]
    city = CityStore(store, "san_francisco")
    pipeline.run(city, TRAIN, {"roads.source": str(data / place.roads), "images.source": str(data / str(place.images))})
    roads = garner_ray.open_city(city.name, store).embeddings()
    labeller, file = place.tasks["parking meters"]
    labels = labeller(roads.to_crs(roads.estimate_utm_crs()), data / file)
    scores = pd.concat([shard.to_pandas() for shard in table_shards(city, "phrases")], ignore_index=True)
    score = scores["phrases.shops_and_restaurants"][labels.index].dropna()
    auroc = roc_auc_score(labels[score.index] == "metered", score)
    return [["Phrase", "AUROC for parking meters"], ["shops and restaurants", f"{auroc:.2f}"]]


def main() -> None:
    """Print the table of each chosen measurement."""
    measures = {
        measure.__name__: measure
        for measure in (search, predict, events, leaks, random_labels, drift, for_city, across, phrases)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of real data")
    parser.add_argument("--only", choices=measures, nargs="+", default=measures)
    parser.add_argument("--store", help="keep the cities here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, StudyPipeline() as pipeline:
        store = str(Path(arguments.store or f"{folder}/store").resolve())
        for name in arguments.only:
            print(markdown_table(measures[name](pipeline, store, arguments.data.resolve())), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
