"""The distance-weighted size of a shape, by Shapely's exact overlay: an answer that shares no code with ours."""

import numpy as np
import shapely
from pyproj import Proj


def weighted_size(shape, place, radius_m, discs=64):
    """The integral of `1 - (distance / radius)²` over a shape in metres: its mean size within discs of even areas."""
    near = shape.intersection(shapely.box(*np.subtract(place, radius_m), *np.add(place, radius_m)))
    nearest = (near.distance(shapely.Point(place)) / radius_m) ** 2
    if near.is_empty or nearest >= 1:
        return 0
    # Smaller discs hold nothing. The steps grow from there, since the size rises fastest at first.
    steps = (np.arange(discs) + 0.5) / discs
    radii_m = radius_m * np.sqrt(nearest + (1 - nearest) * steps**2)
    within = shapely.intersection(near, shapely.buffer(shapely.Point(place), radii_m, quad_segs=128))
    return (1 - nearest) * np.mean(2 * steps * (shapely.area(within) if shape.area else shapely.length(within)))


def in_degrees(shapes, lon, lat):
    """Shapes in metres from a centre, as longitudes from -180 to 180 and latitudes."""
    plane = Proj(proj="aeqd", lon_0=lon, lat_0=lat)
    return shapely.transform(shapely.segmentize(shapes, 200), lambda x, y: plane(x, y, inverse=True), interleaved=False)
