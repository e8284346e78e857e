"""The Python API, for a notebook."""

from garner_ray.api.city import City, build_city, open_city
from garner_ray.api.estimators import DistrictSplit, RoadVectors
from garner_ray.api.prediction import Prediction, Predictor

__all__ = ["City", "DistrictSplit", "Prediction", "Predictor", "RoadVectors", "build_city", "open_city"]
