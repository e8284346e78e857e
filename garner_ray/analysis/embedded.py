"""A city's finished embeddings, with the roads and photos that they were made from, in memory."""

from collections.abc import Iterable
from functools import cached_property

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import shapely
from pyproj import Proj
from scipy import sparse

from garner_ray.analysis.comparability import VectorSpace
from garner_ray.arrays import Array, vector_matrix
from garner_ray.columns.profile import profile_inputs
from garner_ray.errors import GarnerError
from garner_ray.geo.lines import local_plane, road_lines, street_numbers
from garner_ray.geo.network import RoadNetwork
from garner_ray.graphs.sharded import shard_starts
from garner_ray.pipeline import config
from garner_ray.recipes import recipe_named
from garner_ray.recipes.settings import DEFAULT_DIM
from garner_ray.settings import Choices, Settings
from garner_ray.stages.roads import OWN_SUFFIX, ROADS
from garner_ray.stages.train import TRAIN
from garner_ray.store import runs
from garner_ray.store.city import CityStore


def as_frame(table: pa.Table) -> gpd.GeoDataFrame:
    """Convert a table of roads to a GeoDataFrame. Integer columns with missing values stay integers."""
    nullable = {pa.int32(): pd.Int32Dtype(), pa.int64(): pd.Int64Dtype()}
    frame = table.drop_columns("geometry").to_pandas(types_mapper=nullable.get)
    return gpd.GeoDataFrame(frame, geometry=road_lines(table), crs=4326)


def with_columns(roads: gpd.GeoDataFrame, found: pd.DataFrame) -> gpd.GeoDataFrame:
    """Insert the columns of `found` after `road_id`. A user's column whose name clashes with one gets a suffix."""
    taken = {name.casefold() for name in found}
    rest = roads.drop(columns="road_id")
    rest = rest.rename(columns={name: name + OWN_SUFFIX for name in rest if name.casefold() in taken})
    return gpd.GeoDataFrame(pd.concat([roads[["road_id"]], found, rest], axis=1))


def before_own_columns(roads: gpd.GeoDataFrame, found: pd.DataFrame) -> gpd.GeoDataFrame:
    """Insert the columns of `found` after those that `with_columns` has inserted."""
    place = roads.columns.get_loc("u")
    inserted = roads.iloc[:, 1:place]
    return with_columns(roads.drop(columns=inserted.columns), pd.concat([inserted, found], axis=1))


class EmbeddedCity:
    """A trained city. Each table and array is read when first needed, and all list the roads in the same order."""

    def __init__(self, store: CityStore, choices: Choices | None = None, run: str | None = None) -> None:
        self.trained = TRAIN.named(store, run)
        self.store = runs.store_of_run(store.stage(TRAIN.name), run)
        self.run = run
        self._choices = choices or {}

    @cached_property
    def present_settings(self) -> Settings:
        """The city's settings today. They may say where a file has moved to, but never what the run was made from."""
        return config.resolve(config.remembered(self.store) | self._choices)

    @cached_property
    def table(self) -> pa.Table:
        """The roads as an Arrow table, with their lines as WKB."""
        return self.store.read_tables(self.trained.roads)

    @cached_property
    def roads(self) -> gpd.GeoDataFrame:
        """The roads as a GeoDataFrame in WGS 84, indexed by row."""
        return as_frame(self.table)

    @cached_property
    def lines(self) -> Array:
        """The roads' lines, in longitude and latitude."""
        return np.asarray(self.roads.geometry.values)

    @cached_property
    def plane(self) -> Proj:
        """A projection to metres around the city."""
        return local_plane(self.lines)

    @cached_property
    def flat_lines(self) -> Array:
        """The roads' lines on the `plane`, in metres."""
        return np.asarray(shapely.transform(self.lines, self.plane, interleaved=False))

    @cached_property
    def tree(self) -> shapely.STRtree:
        """The spatial index of the `flat_lines`."""
        return shapely.STRtree(self.flat_lines)

    @cached_property
    def streets(self) -> Array:
        """A number for each road that the two directions of a street share, from 0 in order of first appearance."""
        return street_numbers(self.lines)

    @cached_property
    def street_shares(self) -> Array:
        """Each road's share of its street: a half if the street runs both ways."""
        return np.asarray(1 / np.bincount(self.streets)[self.streets])

    @cached_property
    def network(self) -> RoadNetwork:
        """The roads and their junctions, to match routes to."""
        ends = self.store.read_tables(self.trained.junctions).to_pandas()
        junctions = pd.factorize(ends[["start", "end"]].to_numpy().ravel())[0].reshape(-1, 2)
        return RoadNetwork(self.tree, junctions, is_oneway=self.street_shares == 1)

    def street_means(self, values: Array) -> Array:
        """Return a row for each of the `streets`: the mean of its roads' rows."""
        means = sparse.csr_array((self.street_shares.astype(np.float32), (self.streets, np.arange(len(values)))))
        return np.asarray(means @ values)

    @cached_property
    def _ids(self) -> pd.Index:
        return pd.Index(self.roads["road_id"].to_numpy(object), dtype=object)

    @cached_property
    def vectors(self) -> Array:
        """The `[roads, dimensions]` embeddings, read-only."""
        shards = self.trained.embeddings
        starts = shard_starts(shards)
        vectors = np.empty((starts[-1], self.trained.embedding_dim), dtype=np.float32)
        for start, file in zip(starts[:-1], shards, strict=True):
            vectors[start : start + file.rows] = vector_matrix(self.store.read_table(file)["embedding"])
        vectors.flags.writeable = False
        return vectors

    def pooled(self, column: str) -> tuple[Array, pa.ChunkedArray]:
        """Return the rows of the roads that have photos, and their `photos` counts or their mean `embedding`."""
        starts = shard_starts(self.trained.roads)
        shards = [(start, file) for start, file in zip(starts, self.trained.pooled or [], strict=False) if file.rows]
        tables = [(start, self.store.read_table(file, ["row", column])) for start, file in shards]
        rows = np.concatenate([start + table["row"].to_numpy() for start, table in tables])
        return rows, pa.concat_tables(table for _, table in tables)[column]

    @property
    def has_photos(self) -> bool:
        """Whether the embeddings were made with image vectors."""
        return self.trained.pooled is not None

    @cached_property
    def inputs(self) -> pd.DataFrame | None:
        """The numbers that the embeddings were made from. None for a recipe that has no table of inputs."""
        if not self.trained.input_names:
            return None
        parts = [part for part in self.trained.input_columns(self.store) if part.form != "vector"]
        tables = [self.store.read_tables(part.shards, part.names) for part in parts]
        return pd.concat([table.to_pandas() for table in tables], axis=1)

    @cached_property
    def vector_space(self) -> VectorSpace:
        """The model and the inputs behind the embeddings, from which `compare` tells what they can be compared with."""
        trained = self.trained
        card = self.trained.card
        model = trained.model[0].path
        # Photos and layers are fitted to each city alone.
        is_shared = "network" in card and set(card.get("kinds", ())) <= recipe_named(card["recipe"]).shared_kinds
        network = trained.settings.get(ROADS.key("network"), ROADS.settings().network)
        inputs = profile_inputs(self.store, trained.roads, trained.input_columns(self.store), trained.pooled, network)
        width = "" if trained.embedding_dim == DEFAULT_DIM else f" in {trained.embedding_dim} values"
        shared_id = f"{card['network']}{width}" if is_shared else model
        return VectorSpace(owner=self.store.name, model=model, shared_id=shared_id, inputs=inputs)

    def rows_of(self, road_ids: Iterable[str]) -> Array:
        """Return the row of each `road_id`, or raise an error that names the first unknown one."""
        asked = pd.Index(road_ids, dtype=object)
        rows: Array = self._ids.get_indexer(asked)
        if (rows < 0).any():
            raise GarnerError(
                f"{self.store.name} has no road {asked[rows.argmin()]!r}. Its ids look like {self._ids[0]!r}: "
                "`garner export --table roads` lists them, and the report's map shows them."
            )
        return rows
