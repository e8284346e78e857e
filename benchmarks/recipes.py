"""The table in docs/evaluation.md: every recipe and the plain baselines on the paper's three tasks."""

import argparse
import logging
from pathlib import Path

import numpy as np
import pandas as pd

from garner_ray.evaluation.studies import StudyPipeline
from garner_ray.pipeline import config
from garner_ray.printing import markdown_table
from garner_ray.probes.metrics import METRIC_NAMES
from garner_ray.settings import Choices
from garner_ray.stages.evaluate import EVALUATE, format_score
from garner_ray.store import files
from garner_ray.store.city import CityStore

ROADS_ALONE = {"images.enabled": False}
CITIES: dict[str, Choices] = {
    "san_francisco": {
        "roads.source": "san_francisco/roads.gpkg",
        "images.source": "san_francisco/clip_vectors.parquet",
        "evaluate.function": "san_francisco/zoning.csv",
    },
    "manhattan": {"roads.source": "manhattan/roads.gpkg", "evaluate.speeds": "manhattan/speeds.csv", **ROADS_ALONE},
    "raleigh": {"roads.source": "raleigh/roads.gpkg"},
    "london": {
        "roads.source": "london/roads.gpkg",
        "images.source": "london/photos.csv",
        "images.encoder": "ViT-B-32-quickgelu/openai",
        "evaluate.queries": "london/queries.csv",
    },
}
METHODS = {
    "embeddings": "The default",
    "untrained model": "The default, untrained",
    "pretrained": "The pretrained recipe",
    "paper": "The paper's recipe",
    "paper, untrained": "The paper's recipe, untrained",
    "attributes": "Attributes",
    "pooled photos": "Pooled photos",
    "smoothed inputs": "Smoothed inputs",
    "all inputs, ridge": "All inputs, ridge",
    "all inputs, trees": "All inputs, trees",
}
METRICS = ("macro_f1", "mae", "recall_at_10")
_QUERY_SHARE = 0.15


def _split_raleighs_photos(data: Path, folder: Path) -> Choices:
    """Raleigh has no queries of its own, so some of its photos are held out as those."""
    photos = pd.read_parquet(data / "raleigh/clip_vectors.parquet")
    is_query = np.random.default_rng(0).random(len(photos)) < _QUERY_SHARE
    folder.mkdir(parents=True, exist_ok=True)
    photos[~is_query].to_parquet(folder / "photos.parquet")
    photos[is_query].to_parquet(folder / "queries.parquet")
    return {"images.source": folder / "photos.parquet", "evaluate.queries": folder / "queries.parquet"}


def main() -> None:
    """Run the study of recipes on each city, and print one table of their scores."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of real data")
    parser.add_argument("--store", default="garner-store/recipes", help="a second run goes on from what this holds")
    parser.add_argument("--city", action="append", choices=list(CITIES), help="score only these")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(asctime)s  %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("garner_ray").setLevel(logging.INFO)
    store = files.absolute(arguments.store)
    study = {"evaluate.studies": ["recipes"], "evaluate.random_splits": 3, "evaluate.spatial_splits": 2}
    columns: dict[str, dict[str, list[str]]] = {}
    with StudyPipeline() as pipeline:
        for name in arguments.city or CITIES:
            choices = CITIES[name] | study
            if name == "raleigh":
                choices |= _split_raleighs_photos(arguments.data, Path(store, "raleigh-photos"))
            outcomes = pipeline.run(
                CityStore(store, name), EVALUATE, config.checked(choices, folder=str(arguments.data))
            )
            for result in outcomes[EVALUATE].manifest.facts["results"]:
                if result["metric"] in METRICS:
                    heading = f"{name.replace('_', ' ').title()} {METRIC_NAMES[result['metric']]}"
                    column = columns.setdefault(heading, {})
                    column.setdefault(result["method"], []).append(format_score(result).partition(" ")[0])
    rows = [
        [title, *(" / ".join(one.get(method, [])) for one in columns.values())] for method, title in METHODS.items()
    ]
    print(markdown_table([["Spatial / random splits", *columns], *rows]))


if __name__ == "__main__":
    main()
