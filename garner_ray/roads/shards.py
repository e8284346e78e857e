"""The tasks of prepare-roads, and what they store."""

import pyarrow as pa
import pyarrow.compute as pc
import shapely

from garner_ray.arrays import vector_column, vector_matrix
from garner_ray.cells import cell_names, parents
from garner_ray.graphs.matrices import normalise, with_self_loops
from garner_ray.roads.describe import describe_roads
from garner_ray.roads.links import link_roads
from garner_ray.roads.read import read_roads
from garner_ray.roads.settings import RoadSettings
from garner_ray.roads.vocabulary import VOCABULARY, attribute_matrix
from garner_ray.store.city import CityStore, StageStore
from garner_ray.store.manifest import Receipt, StoredFile
from garner_ray.store.sharded import shard_starts, write_graph

_BLOCK_ROADS = 32_000
_AREA_RESOLUTION = 5
_PROBLEMS = ["unreadable_lanes", "unreadable_maxspeed"]


def write_blocks(stage: StageStore, settings: RoadSettings, *, source_id: str, area_wkb: str | None) -> Receipt:
    """`source_id` is an argument so that a changed file does not find the old file's receipt."""
    roads, counts = read_roads(settings, shapely.from_wkb(area_wkb))
    starts = range(0, len(roads), _BLOCK_ROADS)
    blocks = [stage.write_table("block", roads.slice(start, _BLOCK_ROADS)) for start in starts]
    return Receipt(tables={"blocks": blocks}, counts=dict(counts))


def describe_block(blocks: pa.Table, city: CityStore) -> pa.Table:
    return describe_roads(city.read_tables([StoredFile(**block) for block in blocks.to_pylist()]))


def write_road_shard(stage: StageStore, described: pa.Table) -> Receipt:
    described = described.sort_by([("cell", "ascending"), ("road_id", "ascending")]).replace_schema_metadata()
    given = [name for name in described.column_names if name == "attributes"]
    roads = described.drop_columns(["start", "end", "cell", *_PROBLEMS, *given])
    attributes = vector_matrix(described["attributes"]) if given else attribute_matrix(roads)
    vocabulary = [f"given_{number}" for number in range(attributes.shape[1])] if given else VOCABULARY
    roads = roads.add_column(roads.num_columns - 1, "h3", pa.array(cell_names(described["cell"].to_numpy())))
    return Receipt(
        tables=stage.write_tables(
            roads=roads,
            attributes=pa.table({"attributes": vector_column(attributes)}),
            junctions=described.select(["start", "end"]),
        ),
        counts={
            "roads": len(roads),
            "shards": 1,
            "length_km": pc.sum(roads["length_m"]).as_py() / 1000,
            **{problem: pc.sum(described[problem]).as_py() for problem in _PROBLEMS},
        },
        facts={
            "vocabulary": list(vocabulary),
            "area": sorted(set(parents(described["cell"].to_numpy(), _AREA_RESOLUTION).tolist())),
        },
    )


def write_topology(stage: StageStore, junction_shards: list[StoredFile]) -> Receipt:
    """Works on the whole city's junction ids, 16 bytes a road, so that links across shards need no halo."""
    junctions = stage.city.read_tables(junction_shards)
    links = link_roads(*(junctions[end].to_numpy(zero_copy_only=False) for end in ("start", "end")))
    topology, starts = normalise(with_self_loops(links)), shard_starts(junction_shards)
    tables = {
        "topology": write_graph(stage, "topology", topology, starts),
        "topology_reversed": write_graph(stage, "topology_reversed", topology.T.tocsr(), starts),
    }
    return Receipt(tables=tables, counts={"links": links.nnz})
