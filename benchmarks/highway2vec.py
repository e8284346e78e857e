"""srai's Highway2Vec, with its defaults, for each street of an OSM file. Its loader would ask Overpass instead."""

import sys
import tempfile
from typing import Any

import geopandas as gpd
import osmium
import osmnx
import pandas as pd
import shapely
from srai.embedders import Highway2VecEmbedder
from srai.loaders import OSMWayLoader

from garner_ray.stages.roads.ways import is_in_network


def _streets(extract: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        xml = f"{folder}/drive.osm"
        with osmium.BackReferenceWriter(xml, ref_src=extract) as writer:
            for way in osmium.FileProcessor(extract, osmium.osm.WAY).with_filter(osmium.filter.KeyFilter("highway")):
                if is_in_network(way.tags.get, "drive"):
                    writer.add(way)
        return osmnx.graph_to_gdfs(osmnx.convert.to_undirected(osmnx.graph_from_xml(xml, retain_all=True)))


def main(extract: str, out: str) -> None:
    """Train Highway2Vec on the drivable streets of an OSM file, and write their vectors as GeoParquet."""
    loader = OSMWayLoader("drive")
    loader._graph_from_polygon = lambda _: _streets(extract)
    _, streets = loader.load(gpd.GeoDataFrame(geometry=[shapely.box(-180, -90, 180, 90)], crs=4326))
    # Each street is a region of its own.
    regions = streets[["geometry"]].rename_axis("region_id")
    joint = gpd.GeoDataFrame(index=pd.MultiIndex.from_arrays([regions.index, streets.index]))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    vectors = Highway2VecEmbedder().fit_transform(regions, streets, joint, trainer_kwargs=quiet)
    regions.assign(embedding=list(vectors.loc[regions.index].to_numpy())).to_parquet(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
