"""Builds each place, and prints every task's scores, with their standard deviation over seeds."""

import argparse
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import geopandas as gpd
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.decomposition import PCA

from benchmarks.quality.scoring import Task, junction_numbers
from benchmarks.quality.tasks import HELD_OUT_PLACES, OF_CLASSES, PLACES, Place
from garner_ray import build_city
from garner_ray.analysis.export.city import table_shards
from garner_ray.arrays import Array
from garner_ray.printing import markdown_table
from garner_ray.store.city import CityStore

Scores = dict[tuple[str, str], list[float]]
"""A score for each seed, by the labels that were given and the method."""
_DISTRICTS = "New districts"
_FEW = "From 50 streets"


def analysts_features(city: CityStore, roads: gpd.GeoDataFrame) -> Array:
    """Return the exported inputs, with 32 components of the photos, and the road's own as means over 4 and 12 hops."""
    inputs = pd.concat([table.to_pandas() for table in table_shards(city, "inputs")], ignore_index=True)
    numbers = inputs.filter(regex=r"^(attributes|structure|surroundings)\.|^photos\.count").astype(np.float32)
    numbers = np.arcsinh(numbers / numbers[numbers > 0].median().fillna(1))
    numbers = numbers.fillna(numbers.median()).loc[:, numbers.std() > 0]
    is_of_area = numbers.columns.str.contains(r"_\d+m$") & ~numbers.columns.str.contains("ness_")
    own = numbers.loc[:, ~is_of_area].to_numpy()
    photos = inputs.filter(regex=r"^photos\.e\d")
    if photos.shape[1]:
        own = np.hstack([own, PCA(32, random_state=0).fit_transform(photos.fillna(photos.mean()).to_numpy())])
    start, end = (sparse.eye_array(2 * len(roads), format="csr")[numbers] for numbers in junction_numbers(roads))
    links = ((start @ end.T + end @ start.T + sparse.eye_array(len(roads))) > 0).astype(np.float32)
    parts = [numbers.loc[:, is_of_area].to_numpy(), own]
    for hop in range(1, 13):
        own = links @ own / links.sum(axis=1)[:, None]
        if hop in (4, 12):
            parts.append(own)
    return np.hstack([*parts, roads.centroid.get_coordinates()], dtype=np.float32, casting="same_kind")


def score_place(name: str, place: Place, arguments: argparse.Namespace) -> dict[str, Scores]:
    """Build a place with each seed, trained and untrained, and return the scores of each of its tasks by title."""
    data = arguments.data
    found = defaultdict[str, Scores](lambda: defaultdict(list))
    variants: dict[str, dict[str, Any]] = {"Embedding": {"train.steps": None}, "Untrained": {"train.steps": 0}}
    tasks: dict[str, Task] = {}
    for seed in range(arguments.seeds):
        for method, settings in variants.items():
            settings = settings | {"train.seed": seed, "train.recipe": arguments.recipe}
            settings["inputs.without"] = list(place.without)
            images = data / place.images if place.images else None
            city = build_city(name, data / place.roads, images=images, store=arguments.store, settings=settings)
            if not tasks:
                roads = city.embeddings().drop(columns="embedding")
                roads = roads.to_crs(roads.estimate_utm_crs())
                for title, (label, file) in place.tasks.items():
                    tasks[title] = Task(roads, label(roads, data / file), has_classes=label in OF_CLASSES)
            for title, task in tasks.items():
                found[title][_DISTRICTS, method].append(task.ridge(city.vectors()))
                found[title][_FEW, method].append(task.from_few(city.vectors()))
    features = analysts_features(CityStore(str(arguments.store), name), roads)
    for title, task in tasks.items():
        found[title][_DISTRICTS, "Inputs, ridge"] = [task.ridge(features)]
        found[title][_DISTRICTS, "Inputs, trees"] = [task.boosted_trees(features)]
        found[title][_FEW, "Inputs, ridge"] = [task.from_few(features)]
        found[title][_FEW, "Inputs, forest"] = [task.from_few(features, forest=True)]
        print(name, title, {key: np.round(some, 4).tolist() for key, some in found[title].items()}, file=sys.stderr)
    return {f"{name.replace('_', ' ').title()} {title}": scores for title, scores in found.items()}


def _cell(scores: Array) -> str:
    spread = f" ± {scores.std(ddof=1):.3f}" if len(scores) > 1 else ""
    return f"{scores.mean():.3f}{spread}".replace("0.", ".")


def _print_tables(found: dict[str, Scores]) -> None:
    for labels in (_DISTRICTS, _FEW):
        methods = [method for given, method in next(iter(found.values())) if given == labels]
        columns = [np.array([scores[labels, method] for scores in found.values()]) for method in methods]
        rows = [[title, *(_cell(column[row]) for column in columns)] for row, title in enumerate(found)]
        if len(rows) > 1:
            rows.append(["Mean", *(_cell(column.mean(axis=0)) for column in columns)])
        print(markdown_table([[labels, *methods], *rows]), end="\n\n", flush=True)


def main() -> None:
    """Print the tables of the 14 tasks, and then those of the held-out place."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of real data")
    parser.add_argument("--store", type=lambda path: Path(path).absolute(), default="garner-store/quality")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--recipe", help="by default, the one that each place gets")
    parser.add_argument("--place", action="append", choices=[*PLACES, *HELD_OUT_PLACES], help="score only these")
    arguments = parser.parse_args()
    for places in (PLACES, HELD_OUT_PLACES):
        found: dict[str, Scores] = {}
        for name, place in places.items():
            if not arguments.place or name in arguments.place:
                found |= score_place(name, place, arguments)
        if found:
            _print_tables(found)


if __name__ == "__main__":
    main()
