"""Frames and settings as a notebook holds them."""

from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import pytest

from garner_ray import GarnerError, build_city
from garner_ray.readers.layers import in_degrees
from tests.made_up import street_grid

UNTRAINED = {"train.steps": 0}


def test_columns_of_any_dtype_come_back_with_the_roads(garner, tmp_path):
    streets = street_grid(4)
    numbers = np.arange(len(streets))
    odd = {
        "band": pd.qcut(numbers, 3),
        "grade": pd.Categorical(numbers % 2),
        "mixed": pd.Categorical([[1, "a"][n % 2] for n in numbers]),
        "span": pd.IntervalIndex.from_arrays(numbers, numbers + 1),
        "month": pd.period_range("2020-01", periods=len(streets), freq="M"),
        "wait": pd.to_timedelta(numbers, unit="s"),
        "seen": pd.date_range("2020", periods=len(streets), tz="Europe/Helsinki"),
        "rare": pd.arrays.SparseArray(numbers % 2),
        "wave": numbers * 1j,
        "half": numbers.astype("float16"),
        "cost": [Decimal(int(n)) for n in numbers],
        "uid": [UUID(int=int(n)) for n in numbers],
        "tags": [{}] * len(streets),
        "shapes": pd.Series(list(streets.geometry), dtype=object),
        "self": numbers,
    }
    for name, values in odd.items():
        streets[name] = values
    streets["middle"] = streets.to_crs(3879).centroid
    streets.attrs["made"] = object
    settings = UNTRAINED | {"roads.columns": ["band"]}
    roads = build_city("town", streets, store=tmp_path, settings=settings).embeddings()
    assert set(odd) <= set(roads)
    assert set(roads["band"]) == set(map(str, odd["band"]))
    assert "2020-01" in set(roads["month"])
    assert set(roads["rare"]) == {0, 1}
    for ending in ("gpkg", "csv", "parquet"):
        garner("export", "--store", tmp_path, "--table", "roads", "--out", tmp_path / f"roads.{ending}")


def test_an_empty_frame_is_called_empty(tmp_path):
    for use in (lambda frame: build_city("town", frame, store=tmp_path), lambda frame: in_degrees(frame, "It")):
        with pytest.raises(GarnerError, match="is empty"):
            use(street_grid(3)[:0])


def test_a_path_is_taken_wherever_a_setting_names_a_file(tmp_path):
    street_grid(4).to_file(path := tmp_path / "roads.gpkg")
    settings = {"roads.source": path, "inputs.layers": {"rails": path, "trams": {"file": path}}}
    assert len(build_city("town", store=tmp_path, settings=settings | UNTRAINED).embeddings())
