"""On the yardstick's places: what `survey` gains over other choices of 50 streets, and how stable street types are."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from itertools import combinations
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from benchmarks.quality.scoring import STREETS, Task
from benchmarks.quality.tasks import OF_CLASSES, PLACES
from garner_ray import City, build_city
from garner_ray.arrays import Array
from garner_ray.printing import markdown_table

_DRAWS = 5
_TYPE_SEEDS = 3


def survey_scores(city: City, task: Task) -> dict[str, float]:
    """Return the mean R² for each way of choosing streets, among those that have a label, and for each model."""
    vectors = city.vectors()
    ids = pd.Index(city.embeddings()["road_id"])
    streets = task.street_rows

    def near_centres(seed: int) -> Array:
        distances = KMeans(STREETS, n_init=1, random_state=seed).fit_transform(vectors[streets])
        return np.asarray(streets[distances.argmin(axis=0)])

    choosers: dict[str, Callable[[int], Array]] = {
        "Random": lambda seed: np.random.default_rng(seed).permutation(streets)[:STREETS],
        "k-means": near_centres,
        "Survey": lambda seed: ids.get_indexer(city.survey(STREETS, among=ids[task.rows], seed=seed)["road_id"]),
    }
    draws = {name: [choose(seed) for seed in range(_DRAWS)] for name, choose in choosers.items()}
    models = {"ridge": partial(task.from_rows, vectors), "predict": partial(task.from_predict, city)}
    return {f"{name}, {model}": fmean(map(score, draws[name])) for model, score in models.items() for name in draws}


def type_agreement(city: City) -> dict[str, float]:
    """Return the number of street types, and how well the types of three seeds agree."""
    types = [city.street_types(seed=seed).roads["type"] for seed in range(_TYPE_SEEDS)]
    agreement = fmean(adjusted_rand_score(*pair) for pair in combinations(types, 2))
    return {"Types": types[0].nunique(), "Adjusted Rand index": agreement}


def _print(title: str, found: dict[str, dict[str, float]]) -> None:
    table = pd.DataFrame(found).T
    table.loc["Mean"] = table.mean()
    rows = [[str(name), *(f"{value:.3f}".removesuffix(".000") for value in row)] for name, row in table.iterrows()]
    print(markdown_table([[title, *table], *rows]), end="\n\n")


def main() -> None:
    """Print the table of surveys and the table of street types."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of real data")
    parser.add_argument("--store", type=lambda path: Path(path).absolute(), default="garner-store/analysis")
    parser.add_argument("--place", action="append", choices=list(PLACES), help="score only these")
    arguments = parser.parse_args()
    surveys = {}
    types = {}
    for name in arguments.place or PLACES:
        place = PLACES[name]
        images = arguments.data / place.images if place.images else None
        city = build_city(name, arguments.data / place.roads, images=images, store=arguments.store)
        roads = city.embeddings().drop(columns="embedding")
        roads = roads.to_crs(roads.estimate_utm_crs())
        types[name] = type_agreement(city)
        print(name, types[name], file=sys.stderr, flush=True)
        for title, (label, file) in place.tasks.items():
            if label not in OF_CLASSES:
                task = Task(roads, label(roads, arguments.data / file), has_classes=False)
                surveys[f"{name} {title}"] = survey_scores(city, task)
                print(name, title, surveys[f"{name} {title}"], file=sys.stderr, flush=True)
    _print("R² from 50 streets", surveys)
    _print("Street types", types)


if __name__ == "__main__":
    main()
