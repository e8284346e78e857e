"""The table in docs/evaluation.md: every recipe and the untrained baselines, three seeds, spatial splits."""

import argparse
import logging
from pathlib import Path

from garner_ray.pipeline import config
from garner_ray.printing import markdown_table
from garner_ray.probes import METRIC_NAMES
from garner_ray.settings import Choices
from garner_ray.stages.evaluate import EVALUATE, format_score
from garner_ray.store import files
from garner_ray.store.city import CityStore
from garner_ray.studies import StudyPipeline

ROADS_ALONE = {"images.enabled": False}
CITIES: dict[str, Choices] = {
    "manhattan": {"roads.source": "manhattan/roads.gpkg", "evaluate.speeds": "manhattan/speeds.csv", **ROADS_ALONE},
    **{
        name: {"roads.source": f"osm/{name}.osm.pbf", **ROADS_ALONE} for name in ("malta", "baltimore", "liechtenstein")
    },
    "london": {
        "roads.source": "london/roads.gpkg",
        "images.source": "london/photos.csv",
        "images.encoder": "timm/resnet18.a1_in1k",
        "evaluate.queries": "london/queries.csv",
    },
}
METHODS = (
    "attributes",
    "pooled photos",
    "smoothed inputs",
    "all inputs, ridge",
    "all inputs, trees",
    "paper",
    "multiscale, untrained",
    "multiscale",
    "masked, untrained",
    "masked",
    "pretrained, untrained",
    "pretrained",
)
METRICS = ("mae", "auroc", "recall_at_10", "mrr")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of real data")
    parser.add_argument("--store", default="garner-store/recipes", help="a second run goes on from what this holds")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(asctime)s  %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("garner_ray").setLevel(logging.INFO)
    study = {"evaluate.studies": ["recipes"], "evaluate.seeds": 3, "evaluate.random_splits": 0}
    columns: dict[str, dict[str, str]] = {}
    with StudyPipeline() as pipeline:
        for name, sources in CITIES.items():
            choices = config.checked(sources | study, folder=str(arguments.data))
            outcomes = pipeline.run(CityStore(files.absolute(arguments.store), name), EVALUATE, choices)
            for result in outcomes[EVALUATE].manifest.facts["results"]:
                if result["metric"] in METRICS:
                    # Without training there is no seed to vary.
                    text = format_score(result) if result["seeds"] > 1 else format_score(result).partition(" ")[0]
                    columns.setdefault(f"{name.title()} {METRIC_NAMES[result['metric']]}", {})[result["method"]] = text
    rows = [[method, *(column.get(method, "") for column in columns.values())] for method in METHODS]
    print(markdown_table([["Method", *columns], *rows]))


if __name__ == "__main__":
    main()
