"""Runs the tutorial's commands as they are written, against stand-ins for the download services."""

import re
import shlex
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely

from garner_ray import open_city
from garner_ray.cli.main import main
from garner_ray.demo.helsinki import helsinki_extract

TUTORIAL = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()
SURVEY = Path("visits.csv")


def count_trees():
    """Do the reader's part: add a column to the survey, with more trees on minor streets, and skip a few streets."""
    visits = pd.read_csv(SURVEY)
    usual = np.where(visits["highway"].isin(["primary", "secondary"]), 2, 12)
    visits["trees"] = pd.Series(np.random.default_rng(0).poisson(usual)).iloc[:-5]
    visits.to_csv(SURVEY, index=False)


def add_photos(services):
    """Put a photo in the middle of every eighth road."""
    roads = open_city("helsinki").embeddings().geometry[::8]
    for number, point in enumerate(shapely.line_interpolate_point(roads.values, 0.5, normalized=True)):
        services.add_photo(f"photo-{number}", point.x, point.y)


@pytest.mark.slow  # Its last step loads a real encoder's weights.
def test_the_tutorial_leads_from_a_place_name_to_maps_of_predictions(services, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GARNER_STORE", raising=False)
    services.places["Helsinki, Finland"] = [("boundary", shapely.box(24.9, 60.1, 25.0, 60.2))]
    services.extracts["finland"] = (shapely.box(19, 59, 32, 71), Path(helsinki_extract()).read_bytes())

    printed = ""
    for command in re.findall(r"^garner (.*)", TUTORIAL, re.M):
        arguments = shlex.split(command, comments=True)
        if "--source" in arguments:
            add_photos(services)
        assert main(arguments) == 0, command
        printed += capsys.readouterr().out
        if arguments[0] == "survey" and SURVEY.name in arguments:
            count_trees()

    for page in ("helsinki.html", "limits.html", "visits.html", "trees.html"):
        assert "maplibre" in Path(page).read_text()
    trees = gpd.read_file("trees.gpkg", layer="predictions")
    assert trees["prediction"].notna().all()
    assert trees["label"].count() == 45
    is_main = trees["highway"].isin(["primary", "secondary"])
    assert trees["prediction"][is_main].mean() < trees["prediction"][~is_main].mean() - 3
    assert "garner recipe" in printed
