"""Scores each part of the garner recipe, and patchy photos, on the yardstick's places that have photos."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.quality.scoring import Task
from benchmarks.quality.tasks import OF_CLASSES, PLACES
from garner_ray import City, build_city
from garner_ray.arrays import Array
from garner_ray.geo.cells import cells_at
from garner_ray.printing import markdown_table

ABLATIONS: dict[str, dict[str, Any]] = {
    "The default": {},
    "Untrained": {"train.steps": 0},
    "No spectral negatives": {"train.ablation": "sns"},
    "No similarity view": {"train.similarity_weight": 0},
    "No diffusion view": {"train.diffusion_weight": 0},
    "Topology alone": {"train.similarity_weight": 0, "train.diffusion_weight": 0},
    "Samples of 64 roads, not 256": {"train.sample_size": 64},
    "The pretrained recipe": {"train.recipe": "pretrained"},
}
_ALL_AT_DEFAULT = dict.fromkeys(name for settings in ABLATIONS.values() for name in settings)
COVERAGES = {"No photos": 0, "A twentieth of the blocks": 1 / 20, "A fifth of the blocks": 1 / 5}
_PATCHY_PLACES = ("raleigh", "san_francisco")
_BLOCK_RESOLUTION = 9


def _of_some_blocks(photos: pd.DataFrame, share: float, seed: int) -> pd.DataFrame:
    cells = cells_at(lon=photos["lon"].to_numpy(), lat=photos["lat"].to_numpy(), resolution=_BLOCK_RESOLUTION)
    distinct = np.random.default_rng(seed).permutation(np.unique(cells))
    return photos[np.isin(cells, distinct[: round(share * len(distinct))])]


class Scorer:
    """Builds the variants of the places, and scores them on each task: on new districts, and from 50 streets."""

    def __init__(self, data: Path, store: Path) -> None:
        self._data = data
        self._store = store
        self._tasks: dict[str, list[Task]] = {}

    def _scores(self, name: str, city: City) -> Iterator[tuple[float, float]]:
        if name not in self._tasks:
            roads = city.embeddings().drop(columns="embedding")
            roads = roads.to_crs(roads.estimate_utm_crs())
            self._tasks[name] = [
                Task(roads, label(roads, self._data / file), has_classes=label in OF_CLASSES)
                for label, file in PLACES[name].tasks.values()
            ]
        for task in self._tasks[name]:
            yield task.ridge(city.vectors()), task.from_few(city.vectors())

    def with_settings(self, settings: dict[str, Any], seed: int) -> Array:
        """Return `[tasks, 2]` scores, on new districts and from 50 streets, of the places built with these settings."""
        scores: list[tuple[float, float]] = []
        for name, place in PLACES.items():
            if place.images:
                chosen = _ALL_AT_DEFAULT | settings | {"train.seed": seed}
                roads = self._data / place.roads
                images = self._data / place.images
                scores += self._scores(name, build_city(name, roads, images=images, store=self._store, settings=chosen))
        return np.array(scores)

    def with_coverage(self, share: float, seed: int) -> Array:
        """Return `[tasks, 2]` scores of places that keep their photos in only this share of the blocks."""
        scores: list[tuple[float, float]] = []
        for name in _PATCHY_PLACES:
            place = PLACES[name]
            photos = _of_some_blocks(pd.read_parquet(self._data / str(place.images)), share, seed) if share else None
            settings = {"train.seed": seed}
            variant = f"{name}-{share:.2f}"
            roads = self._data / place.roads
            scores += self._scores(
                name, build_city(variant, roads, images=photos, store=self._store, settings=settings)
            )
        return np.array(scores)


def _row(name: str, by_seed: list[Array]) -> list[str]:
    """Return the means over the tasks, with their standard deviation over seeds."""
    print(name, np.mean(by_seed, axis=0).round(4).tolist(), file=sys.stderr, flush=True)
    means = np.mean(by_seed, axis=1).T
    cells = [f"{one.mean():.3f}" + (f" ± {one.std(ddof=1):.3f}" if len(one) > 1 else "") for one in means]
    return [name, *(cell.replace("0.", ".") for cell in cells)]


def main() -> None:
    """Print the table of ablations and the table of patchy photos."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of real data")
    parser.add_argument("--store", type=lambda path: Path(path).absolute(), default="garner-store/quality")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--only", choices=["ablations", "coverage"])
    arguments = parser.parse_args()
    scorer = Scorer(arguments.data, arguments.store)
    seeds = range(arguments.seeds)
    header = ["Mean over the tasks", "New districts", "From 50 streets"]
    if arguments.only != "coverage":
        rows = [_row(name, [scorer.with_settings(one, seed) for seed in seeds]) for name, one in ABLATIONS.items()]
        print(markdown_table([header, *rows]), end="\n\n", flush=True)
    if arguments.only != "ablations":
        rows = [_row(name, [scorer.with_coverage(one, seed) for seed in seeds]) for name, one in COVERAGES.items()]
        print(markdown_table([header, *rows]))


if __name__ == "__main__":
    main()
