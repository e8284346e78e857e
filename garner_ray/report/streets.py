"""What the report's map draws and searches, packed small. The two directions of a street are drawn as one."""

import base64
import warnings
from typing import Any

import numpy as np
import shapely
from scipy.cluster.vq import kmeans2, vq

from garner_ray.arrays import Array, unit_rows
from garner_ray.geometry import local_plane, street_numbers
from garner_ray.results.embedded import EmbeddedCity

CLUSTERS = 8
_COLOUR_LEVELS = 6
_VECTOR_BYTES = 8 << 20
_FEWEST_COMPONENTS = 16
_FITTED_ON = 20_000
_TOLERANCE_M = 1


def _packed(values: Array, dtype: str) -> str:
    return base64.b64encode(np.ascontiguousarray(values, dtype=dtype).tobytes()).decode()


def _components(vectors: Array) -> tuple[Array, float]:
    """As many principal components of the unit vectors as the page has room for, and their share of the variance.

    Among unit vectors the nearest has the highest cosine, and the components keep distances.
    """
    centred = unit_rows(vectors)
    centred -= centred.mean(axis=0)
    sample = centred[:: -(-len(centred) // _FITTED_ON)].astype(np.float64)
    variances, directions = np.linalg.eigh(sample.T @ sample)
    count = max(_FEWEST_COMPONENTS, _VECTOR_BYTES // len(vectors))
    share = variances[::-1][:count].sum() / variances.sum() if variances.sum() > 0 else 1
    return centred @ directions[:, ::-1][:, :count].astype(np.float32), float(share)


def _clusters(components: Array) -> Array:
    """Numbered from the largest down."""
    points = np.ascontiguousarray(components[:, :32])
    sample = points[:: -(-len(points) // _FITTED_ON)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # An empty cluster does no harm.
        centres, _ = kmeans2(sample, min(CLUSTERS, len(np.unique(sample, axis=0))), 20, minit="++", seed=0)
    clusters = vq(points, centres)[0]
    by_size: Array = np.argsort(np.argsort(-np.bincount(clusters), kind="stable"))[clusters]
    return by_size


def _colours(components: Array) -> Array:
    """The ranks of the first three components, as the digits of one number."""
    ranks = np.column_stack([np.searchsorted(np.sort(values), values) for values in components[:, :3].T])
    colours: Array = (ranks * _COLOUR_LEVELS // len(components)) @ _COLOUR_LEVELS ** np.arange(3)
    return colours


def map_data(city: EmbeddedCity) -> dict[str, Any]:
    rows = np.unique(street_numbers(city.lines), return_index=True)[1]
    flat = shapely.transform(city.lines[rows], local_plane(city.lines), interleaved=False)
    points, owners = shapely.get_coordinates(shapely.simplify(flat, _TOLERANCE_M), return_index=True)
    components, variance_share = _components(city.vectors[rows])
    steps = np.abs(components).max(axis=0).clip(1e-12) / 127
    photos = np.zeros(len(city.lines))
    if city.has_photos:
        photographed, counts = city.pooled("photos")
        photos[photographed] = counts.to_numpy()
    roads = city.table.take(rows)
    return {
        "ids": roads["road_id"].to_pylist(),
        "names": roads["name"].fill_null("").to_pylist(),
        "classes": roads["highway"].fill_null("").to_pylist(),
        "points": _packed(points, "<f4"),
        "starts": _packed(np.searchsorted(owners, np.arange(len(rows) + 1)), "<u4"),
        "colours": _packed(_colours(components), "u1"),
        "colourLevels": _COLOUR_LEVELS,
        "clusters": _packed(_clusters(components), "u1"),
        "photos": _packed(photos[rows], "<u4"),
        "components": _packed(np.round(components / steps), "i1"),
        "steps": steps.tolist(),
        "varianceShare": variance_share,
    }
