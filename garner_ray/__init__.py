"""Road embeddings from road networks and street-level photos.

The names in `__all__` are public, as are those of `garner_ray.nn`. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from garner_ray.errors import GarnerError
from garner_ray.version import __version__ as __version__

__all__ = [
    "City", "DistrictSplit", "GarnerError", "Prediction", "Predictor", "RoadVectors", "ScoreTable", "Views",
    "build_city", "evaluate", "open_city", "sweep",
]  # fmt: skip

if TYPE_CHECKING:
    from garner_ray.analysis.export.views import Views
    from garner_ray.api.city import City, build_city, open_city
    from garner_ray.api.estimators import DistrictSplit, RoadVectors
    from garner_ray.api.experiments import evaluate, sweep
    from garner_ray.api.prediction import Prediction, Predictor
    from garner_ray.evaluation.score_table import ScoreTable
else:
    _MODULE_OF_NAME = {
        **dict.fromkeys(("City", "build_city", "open_city"), "garner_ray.api.city"),
        **dict.fromkeys(("DistrictSplit", "RoadVectors"), "garner_ray.api.estimators"),
        **dict.fromkeys(("Prediction", "Predictor"), "garner_ray.api.prediction"),
        **dict.fromkeys(("evaluate", "sweep"), "garner_ray.api.experiments"),
        "ScoreTable": "garner_ray.evaluation.score_table",
        "Views": "garner_ray.analysis.export.views",
    }

    def __getattr__(name: str) -> object:
        """Import the API on first use, so that `garner --help` and Ray's workers do not wait for GeoPandas."""
        if name in _MODULE_OF_NAME:
            return getattr(import_module(_MODULE_OF_NAME[name]), name)
        raise AttributeError(f"module 'garner_ray' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
