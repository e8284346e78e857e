import geopandas as gpd
import pytest

from garner_ray.errors import GarnerError
from garner_ray.readers.traces import as_traces


def traced(times):
    fixes = gpd.GeoDataFrame({"trip": "a", "Time": times}, geometry=gpd.points_from_xy([0, 1, 2], [0, 0, 0]), crs=4326)
    return [x for x, _ in as_traces(fixes, "trip").geometry[0].coords]


@pytest.mark.parametrize(
    "times",
    [
        ["100", "9", "10"],
        ["2027-02-01T00:00:01Z", "2027-02-01T01:59:00+02:00", "2027-01-31 23:59:30.5Z"],
        ["01/02/2027 00:00:01", "31/01/2027 23:59:00", "31/01/2027 23:59:30"],
        ["2/1/2027 00:00:01", "1/31/2027 23:59:00", "1/31/2027 23:59:30"],
        ["01.02.2027 08:17", "01.02.2027 08:15", "01.02.2027 08:16"],
        ["1 Feb 2027 00:00:01", "31 Jan 2027 23:59:00", "31 Jan 2027 23:59:30"],
    ],
)
def test_fixes_are_joined_in_the_order_of_their_times(times):
    assert traced(times) == [1, 2, 0]


@pytest.mark.parametrize(
    "times",
    [["01/02/2027 08:00", "02/01/2027 08:00", "03/01/2027 08:00"], ["1", None, "2"], ["23:59", "00:01", "noon"]],
)
def test_times_whose_order_is_in_doubt_are_refused(times):
    with pytest.raises(GarnerError, match="column Time"):
        traced(times)
