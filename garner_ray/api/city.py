"""A finished city, and how to open or build one. Only building and evaluating a city may start Ray."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

import geopandas as gpd
import numpy as np
import numpy.typing as npt
import pandas as pd
import shapely
from pydantic import SkipValidation

from garner_ray.analysis.changes import changes
from garner_ray.analysis.embedded import EmbeddedCity, before_own_columns
from garner_ray.analysis.export.views import Views, city_views
from garner_ray.analysis.places import embed_shapes, with_shapes_columns
from garner_ray.analysis.predict.prediction import predict
from garner_ray.analysis.run_table import held_out_scores, run_table
from garner_ray.analysis.search.across import OtherCities
from garner_ray.analysis.search.queries import rows_among, rows_of_roads
from garner_ray.analysis.street_types import StreetTypes, street_types
from garner_ray.analysis.survey import labelled_rows, streets_to_survey
from garner_ray.api.arguments import (
    Codes,
    Expected,
    File,
    Flag,
    LabelKind,
    Labels,
    Names,
    Number,
    RoadId,
    SettingsByName,
    Text,
    WholeNumber,
    checked,
    listed,
)
from garner_ray.api.building import Build
from garner_ray.api.finished import check_finished, with_results
from garner_ray.api.labels import labels_on_roads
from garner_ray.api.maps import Map, city_map
from garner_ray.api.opened import AnyCity, OpenedCity
from garner_ray.api.prediction import Prediction
from garner_ray.api.searching import SearchRequest
from garner_ray.arrays import Array
from garner_ray.errors import GarnerError
from garner_ray.pipeline import GOAL, config
from garner_ray.pipeline.in_memory import as_file
from garner_ray.readers.tables import read_shapes
from garner_ray.readers.text_tables import cell_text
from garner_ray.readers.traces import as_traces
from garner_ray.report import views
from garner_ray.report.page import PageOptions
from garner_ray.settings import Choices
from garner_ray.stages.evaluate import EVALUATE, Evaluation
from garner_ray.stages.fetch import FETCH
from garner_ray.stages.images import IMAGES
from garner_ray.stages.roads import ROADS
from garner_ray.store import files, runs
from garner_ray.store.city import CityStore, default_store, existing_city, list_cities

if TYPE_CHECKING:
    from garner_ray.recipes.road_encoder import RoadEncoder

_ByName: TypeAlias = Annotated[Mapping[str, Any], Expected("a dict, by name", Mapping)]
_FileOrFrame: TypeAlias = Annotated[File | pd.DataFrame, Expected("a frame or a path", str, os.PathLike, pd.DataFrame)]
_RunOrCity: TypeAlias = Annotated[str | OpenedCity, Expected("a run's name, or a City")]
_CitiesOrAll: TypeAlias = Annotated[
    Literal["all"] | Sequence[OpenedCity], Expected("a list of cities, from open_city, or 'all'")
]
_Colouring: TypeAlias = Annotated[
    str | pd.Series | StreetTypes, Expected("a name, a Series by road_id, or street types", str, pd.Series, StreetTypes)
]


class City(OpenedCity):
    """A city's last finished embeddings. Get one from `open_city` or `build_city`. It caches what it reads."""

    def __repr__(self) -> str:
        return f"<City {self._city.store.name}: {sum(file.rows for file in self._city.trained.roads):,} roads>"

    def _repr_html_(self) -> str:
        return self.map()._repr_html_()

    def __deepcopy__(self, memo: object) -> "City":
        """Return the city itself, which never changes. scikit-learn copies every parameter for each fold."""
        return self

    def vectors(self) -> npt.NDArray[np.float32]:
        """Return the embeddings as a read-only `[roads, dim]` array, in the order of `embeddings()`."""
        return self._city.vectors

    def embeddings(self) -> gpd.GeoDataFrame:
        """Return a row for each road, with its attributes, your own columns, its line in WGS 84 and its `embedding`."""
        frame = self._city.roads.copy()
        frame.insert(1, "embedding", list(self._city.vectors))
        return frame

    def views(self) -> Views:
        """Return what a model learns from: X, C, the other inputs, and the three graphs with their weights."""
        return city_views(self._city)

    def module(self) -> "RoadEncoder":
        """Return the model as a torch module that maps road indices to their vectors, with gradients."""
        from garner_ray.analysis.export.module import road_encoder

        return road_encoder(self._city)

    @checked
    def search(
        self,
        *,
        road: SkipValidation[str | Collection[str] | pd.DataFrame | None] = None,
        photo: File | None = None,
        text: Text | None = None,
        route: SkipValidation[File | shapely.Geometry | gpd.GeoDataFrame | None] = None,
        queries: SkipValidation[File | pd.DataFrame | None] = None,
        top: WholeNumber = 10,
        min_distance_m: Number = 0,
        distinct: Flag = True,
        why: Flag = False,
        calibrate: SkipValidation[File | pd.DataFrame | None] = None,
        in_cities: _CitiesOrAll = (),
    ) -> gpd.GeoDataFrame:
        """Return the `top` roads for one kind of query, best first, one for each place unless `distinct` is false.

        `road` is a `road_id` or several, and `route` a line. Results lie at least `min_distance_m` from those.
        `photo` is a file, and `text` needs a CLIP encoder. Both look among the roads that have photos.
        `queries` is a folder of photos, or a table with a `path`, a `road_id` or a `text` in each row.
        With `why`, the results for one road say in what they `agree` with it, and in what they `differ`.
        `calibrate` is a table of photos like the queries, with `path`, `lon` and `lat`. It gives a `confidence`.
        `in_cities` lists other cities to look in, in place of this one, or is `"all"` for the store's others.
        """
        if why and in_cities:
            raise GarnerError("--why compares roads of one city. Leave it out to search other cities.")
        if why and (road is None or len(rows_of_roads(self._city, road)) > 1):
            raise GarnerError("--why compares the results with one road. Give one --road, or leave it out.")
        kinds = {"road": road, "route": route, "photo": photo, "text": text, "queries": queries}
        given = [(kind, query) for kind, query in kinds.items() if query is not None]
        if len(given) != 1:
            raise GarnerError("Search by exactly one of a road, a route, a photo, a text and a set of queries.")
        if top < 1 or not min_distance_m >= 0:
            raise GarnerError("Ask for at least one road, and for a distance that is not negative.")
        kind, query = given[0]
        others = None
        if in_cities:
            others = OtherCities(self._city, self._other_cities(in_cities), skips_unfit=in_cities == "all")
        request = SearchRequest(
            self._city, self._search, top=top, min_distance_m=min_distance_m, distinct=distinct, others=others
        )
        if kind == "queries" or (photo is not None and files.is_folder(files.absolute(os.fspath(photo)))):
            return request.for_each(query, calibrate)
        found = request.for_one(kind, query, calibrate)
        if not why:
            return found
        asked = rows_of_roads(self._city, query)[0]
        texts = [self._features.traits.likeness(asked, row) for row in self._city.rows_of(found["road_id"])]
        return before_own_columns(found, pd.DataFrame(texts, columns=["agree", "differ"]))

    def _other_cities(self, given: "_CitiesOrAll") -> list[EmbeddedCity]:
        """Return the given cities, or for `"all"` the store's other finished ones."""
        if not isinstance(given, str):
            return [city._city for city in given]
        own = self._city.store
        others = [CityStore(own.store, name) for name in list_cities(own.store) if name != own.name]
        return [EmbeddedCity(city) for city in with_results(others, GOAL)]

    @checked
    def predict(
        self,
        labels: Labels | None = None,
        *,
        column: Text | None = None,
        kind: LabelKind = "auto",
        per_km: Flag = False,
        unknown: Codes = (),
        coverage: Number = 0.9,
        encoding: Text | None = None,
        without: Names = (),
        for_city: AnyCity | None = None,
        for_city_labels: Labels | None = None,
    ) -> Prediction:
        """Predict every road from `labels`: a label file or a frame with its `column`, or values by `road_id`.

        Without `labels`, it fills in the roads' own `column`. Points that have no values are events, such as crashes,
        as is any table with `kind="counts"`. They are counted for each road, or for each kilometre if `per_km` is set.
        `unknown` lists the codes, such as -999, that stand for no value.
        For numbers and counts, the interval from a road's `lower` to its `upper` holds the truth with
        probability `coverage`.
        `encoding` names a label file's text encoding, such as `cp1250`. `without` names inputs to leave out.
        With `for_city`, which must have this city's model, it predicts that city's roads instead. There are scores
        and intervals only if `for_city_labels` labels some of those roads.
        """
        if not 0 < coverage < 1:
            raise GarnerError(f"The coverage is {coverage:g}. It must lie between 0 and 1, as 0.9 does.")
        if for_city is None and for_city_labels is not None:
            raise GarnerError("--for-city-labels labels the roads of another city. Name that city with --for-city.")
        if encoding and not any(isinstance(one, str | os.PathLike) for one in (labels, for_city_labels)):
            raise GarnerError("encoding applies to a file of labels, and these labels are in memory. Leave it out.")
        given, source = labels_on_roads(self._city, labels, column=column, kind=kind, encoding=encoding)
        names = ",".join(map(str, listed(without))).split(",")
        other_labels = None
        if for_city and for_city_labels is not None:
            other_labels = labels_on_roads(
                for_city._city, for_city_labels, column=column, kind=kind, encoding=encoding, source="for_city_labels"
            )
        predicted = predict(
            self._features,
            given,
            source,
            kind,
            coverage,
            without=[name.strip() for name in names if name.strip()],
            unknown=_codes(unknown),
            per_km=per_km,
            title=column,
            other=for_city._features if for_city else None,
            other_labels=other_labels,
        )
        return Prediction(**vars(predicted))

    @checked
    def compare(self, first: RoadId, second: RoadId, *, top: WholeNumber = 5) -> pd.DataFrame:
        """Return the `top` inputs in which two roads agree, and those in which they differ, with both roads' values."""
        if top < 1:
            raise GarnerError("Ask for at least one input.")
        one, other = self._city.rows_of([first, second])
        return self._features.traits.compare(one, other, top)

    @checked
    def diff(self, earlier: _RunOrCity = runs.PREVIOUS) -> gpd.GeoDataFrame:
        """Compare the city with an `earlier` one: by default the run that this one replaced, or a run by its name.

        Each row has a `road_id`, the `earlier_road_id` that it continues, and its `change`: removed, added, changed,
        split, joined, new id or unchanged. They come in that order, and then by how far their vectors moved.
        """
        before = EmbeddedCity(self._city.store, run=earlier) if isinstance(earlier, str) else earlier._city
        return changes(self._city, before)

    @checked
    def runs(self, labels: Labels | None = None, **options: Any) -> pd.DataFrame:
        """Return a row for each of the city's runs. Given `labels`, and `predict`'s options, it scores each run."""
        table = run_table(self._city.store)
        if labels is None and not options:
            return table
        cities = (City(EmbeddedCity(self._city.store, run=name)) for name in table["run"])
        return table.join(pd.DataFrame([held_out_scores(city.predict(labels, **options)) for city in cities]))

    @checked
    def street_types(
        self, count: WholeNumber | None = None, *, with_cities: _CitiesOrAll = (), seed: WholeNumber = 0
    ) -> StreetTypes:
        """Group the streets into `count` types, or the most stable number, also over `with_cities` or `"all"`."""
        return street_types([self._city, *self._other_cities(with_cities)], count, _seed(seed))

    @checked
    def survey(
        self,
        budget: WholeNumber,
        labels: Labels | None = None,
        *,
        column: Text | None = None,
        among: Any = None,
        kind: LabelKind = "auto",
        unknown: Codes = (),
        encoding: Text | None = None,
        seed: WholeNumber = 0,
    ) -> gpd.GeoDataFrame:
        """Return the `budget` streets whose labels would teach the most, best first, with one road of each.

        `labels` are those that you have so far, as for `predict`. `among` narrows the survey to some roads: a list of
        `road_id`s, a frame or a file with that column, or polygons.
        """
        labelled: Array = np.arange(0)
        if labels is not None or column:
            given, source = labels_on_roads(self._city, labels, column=column, kind=kind, encoding=encoding)
            labelled = labelled_rows(self._city.lines, given, source, kind, _codes(unknown))
        elif kind != "auto" or _codes(unknown) or encoding:
            raise GarnerError("--kind, --unknown and --encoding describe labels. Give --labels, or leave them out.")
        rows = None if among is None else rows_among(self._city, among)
        return streets_to_survey(self._city, budget, labelled, rows, _seed(seed))

    @checked
    def embed(
        self,
        shapes: Any,
        *,
        trace_by: Text | None = None,
        radius_m: Number = 0,
        layer: Text | None = None,
        encoding: Text | None = None,
    ) -> gpd.GeoDataFrame:
        """Return your points, lines or polygons, each with an `embedding`, its `roads` and their `road_length_m`.

        `shapes` is a file, a frame or a list. A line is matched to the roads that it travels. `trace_by` names the
        column that groups points into GPS traces. With `radius_m`, each shape takes all the roads within that distance.
        """
        frame = read_shapes(shapes, layer, encoding)
        frame = as_traces(frame, trace_by) if trace_by else frame
        vectors, found = embed_shapes(self._city, np.asarray(frame.geometry.values), radius_m)
        return with_shapes_columns(frame, found.assign(embedding=list(vectors)))

    @checked
    def map(
        self,
        colour_by: _Colouring | None = None,
        *,
        since: Text | None = None,
        credits: Names = (),
        own_photos: Flag = False,
        photos_mb: Number = 5,
        base_map: Text | None = None,
    ) -> Map:
        """Return the city's map, which a notebook shows and `save` writes as one HTML file.

        `colour_by` is the name of an input, a phrase or a column; values by `road_id`; or street types. `since` names
        a run, and adds the change from that.
        """
        lead = None
        if isinstance(colour_by, StreetTypes):
            lead = views.of_types(colour_by, self._city)
        elif isinstance(colour_by, pd.Series):
            lead = views.of_values(colour_by, self._city)
        options = PageOptions(
            colour_by=[colour_by] if isinstance(colour_by, str) else [],
            credits=listed(credits),
            own_photos=own_photos,
            photos_mb=photos_mb,
            base_map=base_map,
        )
        return city_map(self._city, options, since=since, lead=lead)

    @checked
    def evaluate(
        self,
        *,
        function: Labels | None = None,
        speeds: Labels | None = None,
        queries: _FileOrFrame | None = None,
        labels: _ByName | None = None,
        vectors: _ByName | None = None,
        settings: SettingsByName | None = None,
    ) -> pd.DataFrame:
        """Run `garner evaluate`, and return the `mean` and `sd` of each task, method, split and metric.

        `labels` has further tasks by name, each as `predict` takes them. `vectors` has further methods by name: each a
        file, a frame with ids, or an array in the order of `embeddings()`.
        """
        store = self._city.store
        run = self._city.run
        given = {"function": function, "speeds": speeds, "queries": queries}
        chosen: Choices = {
            EVALUATE.key(name): as_file(store, name, one) for name, one in given.items() if one is not None
        }
        for setting, by_name in (("labels", labels), ("vectors", vectors)):
            if by_name:
                paths = {name: as_file(store, setting, self._with_ids(one)) for name, one in by_name.items()}
                chosen[EVALUATE.key(setting)] = paths
        outcomes = Build(EVALUATE, config.checked({**(settings or {}), **chosen}), run).of_city(store)
        evaluation = Evaluation.of(outcomes[EVALUATE].manifest)
        self._read_from(EmbeddedCity(store, run=run))  # The settings may have trained the city again.
        if not evaluation.results:
            reasons = "; ".join(f"{task}, because {facts['skipped']}" for task, facts in evaluation.tasks.items())
            raise GarnerError(f"Every task was skipped: {reasons}.")
        return pd.DataFrame(evaluation.results)

    def _with_ids(self, given: object) -> object:
        """Return an array with a row for each road as a frame with their ids, and anything else unchanged."""
        if not isinstance(given, np.ndarray):
            return given
        road_ids = self._city.table["road_id"].to_pylist()
        if len(given) != len(road_ids):
            raise GarnerError(f"An array needs a row for each of the {len(road_ids):,} roads, and has {len(given):,}.")
        return pd.DataFrame({"road_id": road_ids, "value": list(given)})


def _codes(unknown: object) -> list[str]:
    return [text for text in map(cell_text, listed(unknown)) if text]


def _seed(seed: int) -> int:
    if not 0 <= seed < 2**32:
        raise GarnerError(f"The seed is {seed}. It must be from 0 to {2**32 - 1}.")
    return seed


def _store(store: File | None) -> str:
    return files.absolute(os.fspath(store)) if store else default_store()


def open_stored(city: CityStore, choices: Choices | None = None, *, run: str | None = None) -> City:
    """Open a city's latest result or a named `run`, with a warning if the latest is out of date given the `choices`."""
    check_finished(city, GOAL, choices or {}, run)
    return City(EmbeddedCity(city, choices, run))


@checked
def open_city(name: Text, store: File | None = None, *, run: Text | None = None) -> City:
    """Open a trained city, or a named `run` of it. `store` defaults to `$GARNER_STORE` or else `./garner-store`.

    It logs a warning if the city's sources or settings have changed since its latest result was made.
    """
    return open_stored(existing_city(_store(store), name), run=run)


@checked
def build_city(
    name: Text,
    roads: Any = None,
    *,
    images: _FileOrFrame | None = None,
    store: File | None = None,
    settings: SettingsByName | None = None,
    run: Text | None = None,
) -> City:
    """Build a city as `garner run` does, skipping the stages that are up to date, and return it.

    `roads` is a GeoDataFrame of lines, an OSMnx graph or a path. `images` is a path, or a frame of photos or of their
    vectors; a new city without any is built from its roads alone. `settings` go by their dotted names. `run` keeps
    the result under that name.
    """
    city = CityStore(_store(store), name)
    given = ((ROADS, roads), (IMAGES, images))
    choices = config.checked(dict(settings or {}))
    sources = {stage.key("source"): as_file(city, stage.name, one) for stage, one in given if one is not None}
    choices |= config.checked(sources)
    if not any((config.remembered(city) | choices).get(stage.key("source")) for stage in (IMAGES, FETCH)):
        choices.setdefault(IMAGES.key("enabled"), False)
    Build(GOAL, choices, run).of_city(city)
    return City(EmbeddedCity(city))
