import numpy as np
import pandas as pd
import pytest
import shapely

from garner_ray import build_city, open_city
from tests.made_up import street_grid


def next_months(streets):
    """One street has gone, one is new, one has a new limit, and one is cut in two at a new junction."""
    later, two_way = streets.copy(), streets.index[~streets["oneway"]]
    gone, faster, cut = two_way[[30, 130, 230]]
    later.loc[faster, "maxspeed"] = "80"
    start, end = streets.geometry[cut].coords
    middle = np.mean([start, end], axis=0)
    halves = streets.loc[[cut, cut]].assign(u=[streets["u"][cut], 9000], v=[9000, streets["v"][cut]])
    halves.geometry = shapely.linestrings([[start, middle], [middle, end]])
    corner = np.array(streets.geometry[0].coords[0])
    new = streets.loc[[0]].assign(v=9001, name="New Street", oneway=False)
    new.geometry = [shapely.LineString([corner, corner - 0.002])]
    later = pd.concat([later.drop([gone, cut]), halves, new], ignore_index=True)
    return later, dict(zip(("removed", "changed", "split"), streets["name"][[gone, faster, cut]], strict=True))


@pytest.fixture(scope="session")
def two_months(tmp_path_factory):
    """A store whose city `grid` was built as the run `jan`, and then updated. Do not change it."""
    store, streets = tmp_path_factory.mktemp("months"), street_grid(18, spacing_m=200)
    later, edited = next_months(streets)
    build_city("grid", streets, store=store, run="jan")
    return store, open_city("grid", store, run="jan"), build_city("grid", later, store=store), edited
