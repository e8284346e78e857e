"""Finds the roads of other cities that are most like some roads of one. One of their shards at a time is in memory."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from garner_ray.analysis.comparability import Comparison, compare
from garner_ray.analysis.embedded import EmbeddedCity, as_frame, with_columns
from garner_ray.analysis.shared_inputs import embeddings_compare, local_inputs, without_unshared
from garner_ray.analysis.traits import Traits
from garner_ray.arrays import Array, unit_rows, vector_matrix
from garner_ray.errors import GarnerError
from garner_ray.stages.roads import ROAD_COLUMNS

log = logging.getLogger(__name__)

# Inputs of a wider reach would tell where in its map a road lies, and not what it is like.
_REACH_M = 600
# To list one road of each street, so many times as many are ranked.
_CANDIDATES_FOR_A_STREET = 16


def _input_names(city: EmbeddedCity) -> set[str]:
    return {name for part in city.trained.input_columns(city.store) for name in part.names}


class OtherCities:
    """Searches other cities by their embeddings if all compare with the `city`'s, and else by the inputs they share."""

    def __init__(self, city: EmbeddedCity, others: Sequence[EmbeddedCity], *, skips_unfit: bool) -> None:
        """A city that cannot be compared at all raises an error, or with `skips_unfit` is named and left out."""
        self._city = city
        self._others: dict[EmbeddedCity, Comparison] = {}
        for other in others:
            comparison = compare(city.vector_space, other.vector_space)
            try:
                comparison.require_same_network()
            except GarnerError as error:
                if not skips_unfit:
                    raise
                log.warning(f"Left out {other.store.name}: {error}")
            else:
                self._others[other] = comparison
        if not self._others:
            raise GarnerError(f"There is no other finished city to compare {city.store.name} with.")
        self.by_embeddings = embeddings_compare(list(self._others.values())) and self._have_same_inputs()
        if not self.by_embeddings:
            for one in (city, *self._others):
                if not one.trained.input_names:
                    raise GarnerError(
                        f"The recipe of {one.store.name} keeps no table of inputs to compare by. Give all the cities "
                        f"one model, with `garner train --model {city.store.name}`, or train them by another --recipe."
                    )

    def _have_same_inputs(self) -> bool:
        """Whether no city lacks an input of another. Even a rare one moves a road's vector past its neighbours'."""
        own = _input_names(self._city)
        for other in self._others:
            unshared = own ^ _input_names(other)
            if unshared:
                log.warning(
                    "Comparing by the inputs that the cities share, and not by embeddings, since only one of "
                    f"{self._city.store.name} and {other.store.name} has {min(unshared)}"
                )
                return False
        return True

    @cached_property
    def _traits(self) -> Traits:
        """The city's own inputs, which set the scale. Those that never vary there say nothing of a query."""
        inputs = self._city.inputs
        assert inputs is not None
        names = local_inputs(inputs.columns[inputs.nunique() > 1], _REACH_M)
        return Traits(inputs[names])

    def _shards(self, other: EmbeddedCity) -> Iterator[Array]:
        """Yield a matrix for each shard. An input that the city lacks is 0, which leaves its roads' order as it is."""
        if self.by_embeddings:
            for file in other.trained.embeddings:
                yield unit_rows(vector_matrix(other.store.read_table(file)["embedding"]))
            return
        wanted = set(without_unshared(self._traits.names, [self._others[other]]))
        parts = [part for part in other.trained.input_columns(other.store) if wanted.intersection(part.names)]
        for shard, roads in enumerate(other.trained.roads):
            frames = [pd.DataFrame(index=range(roads.rows))]
            for part in parts:
                names = [name for name in part.names if name in wanted]
                frames.append(other.store.read_table(part.shards[shard], names).to_pandas())
            yield np.nan_to_num(Traits(pd.concat(frames, axis=1), self._traits).scaled())

    def _candidates(self, query: Array, count: int) -> list[tuple[float, EmbeddedCity, int, int]]:
        """Return the `count` best roads, each as its score, its city, its shard and its row there."""
        import faiss

        # Absolute differences, unlike squares, forgive the few inputs that a map's edge or its drawing puts far out.
        metric = faiss.METRIC_INNER_PRODUCT if self.by_embeddings else faiss.METRIC_L1
        best: list[tuple[float, EmbeddedCity, int, int]] = []
        usual = 1 if self.by_embeddings else np.abs(np.nan_to_num(self._traits.scaled()) - query).sum(axis=1).mean()
        for other in self._others:
            for shard, matrix in enumerate(self._shards(other)):
                index = faiss.IndexFlat(len(query), metric)
                index.add(np.ascontiguousarray(matrix, np.float32))
                (found,), (rows,) = index.search(query[None].astype(np.float32), min(count, len(matrix)))
                scores = found if self.by_embeddings else 1 - found / usual
                best += [(score, other, shard, row) for score, row in zip(scores.tolist(), rows.tolist(), strict=True)]
                best = sorted(best, key=lambda one: -one[0])[:count]
        return best

    def like_mean(self, metres: pd.Series, top: int, *, distinct: bool) -> gpd.GeoDataFrame:
        """Return the roads most like a weighted mean of the city's. `metres` has their weights, by row.

        With `distinct`, one road of each street comes first, and any others only fill up the `top`.
        """
        rows = metres.index.to_numpy()
        weights = metres.to_numpy(np.float32).clip(1)
        if self.by_embeddings:
            query = unit_rows((weights @ unit_rows(self._city.vectors[rows]))[None])[0]
        else:
            query = weights @ np.nan_to_num(self._traits.scaled(rows)) / weights.sum()
        best = self._candidates(query, top * _CANDIDATES_FOR_A_STREET if distinct else top)
        ranked = pd.DataFrame(best, columns=["score", "other", "shard", "row"])
        ranked["city"] = [other.store.name for other in ranked["other"]]
        parts = []
        for (_, shard), hits in ranked.groupby(["city", "shard"]):
            other = hits["other"].iloc[0]
            table = other.store.read_table(other.trained.roads[shard], ROAD_COLUMNS).take(hits["row"].to_numpy())
            parts.append(as_frame(table).set_axis(hits.index))
        roads = pd.concat(parts).sort_index()
        found = ranked[["city", "score"]].assign(compared_by="embeddings" if self.by_embeddings else "inputs")
        if distinct:
            street = roads["name"].astype(object).fillna(pd.Series(shapely.to_wkb(roads.normalize().values)))
            is_repeat = pd.DataFrame({"city": found["city"], "street": street}).duplicated()
            order = is_repeat.argsort(kind="stable")
            roads = roads.take(order)
            found = found.take(order)
        return with_columns(roads[:top].reset_index(drop=True), found[:top].reset_index(drop=True))
