"""Synthetic inputs: a town, its pictures, OSM files, and a CLIP small enough to run in a moment."""

import csv
import json
import shutil
import tarfile
from pathlib import Path
from xml.sax.saxutils import quoteattr

import geopandas as gpd
import numpy as np
import pyarrow as pa
import shapely
from PIL import ExifTags, Image

from garner_ray.analysis.export.city import table_shards
from garner_ray.store.city import CityStore


def street_grid(side, *, lon=24.9, lat=60.2, spacing_m=130, seed=0):
    """A jittered grid with some streets missing and some one-way."""
    rng = np.random.default_rng(seed)
    steps = np.stack(np.divmod(np.arange(side * side), side), axis=1) + rng.uniform(-0.25, 0.25, (side * side, 2))
    points = [lon, lat] + steps * spacing_m / 111_000 / [np.cos(np.radians(lat)), 1]
    points[:, 0] = (points[:, 0] + 180) % 360 - 180
    pairs = [(n, n + 1) for n in range(side * side) if (n + 1) % side] + [(n, n + side) for n in range(side**2 - side)]
    pairs = np.array(pairs)[rng.random(len(pairs)) < 0.85]
    columns = {
        "u": pairs[:, 0],
        "v": pairs[:, 1],
        "highway": rng.choice(["primary", "residential", "tertiary"], len(pairs)),
        "oneway": rng.random(len(pairs)) < 0.3,
        "maxspeed": rng.choice(["30", "50", ""], len(pairs)),
        "name": [f"Street {number}" for number in range(len(pairs))],
    }
    return gpd.GeoDataFrame(columns, geometry=shapely.linestrings(points[pairs]), crs=4326)


def picture(seed, size=(64, 48)):
    blocks = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.BICUBIC)


def panorama(seed, size=(64, 32)):
    """Its right edge runs on into its left one."""
    blocks = np.tile(np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8), (1, 3, 1))
    return Image.fromarray(blocks).resize(size, Image.Resampling.BICUBIC, (4, 0, 8, 3))


def write_located_photo(path, seed):
    """Its EXIF says 33.5° S, 70.26° W."""
    exif = Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {1: "S", 2: (33.0, 30.0, 0.0), 3: "W", 4: (70.0, 15.0, 36.0)}
    picture(seed).save(path, exif=exif)


def xmp(**tags):
    elements = "".join(f"<tag:{name}>{value}</tag:{name}>" for name, value in tags.items())
    spaces = "xmlns:x='adobe:ns:meta/' xmlns:rdf='http://www.w3.org/1999/02/22-rdf-syntax-ns#' xmlns:tag='urn:tag'"
    return f"<x:xmpmeta {spaces}><rdf:RDF><rdf:Description>{elements}</rdf:Description></rdf:RDF></x:xmpmeta>".encode()


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_town(folder, *, side=14, photos=120):
    streets = street_grid(side)
    streets.to_file(folder / "roads.gpkg")
    (folder / "photos").mkdir()
    west, south, east, north = streets.total_bounds
    rng, rows = np.random.default_rng(1), []
    for number in range(photos):
        picture(number).save(folder / f"photos/{number}.png")
        position = {"lon": rng.uniform(west, east), "lat": rng.uniform(south, north)}
        rows.append({"image_id": f"{number:03}", "path": f"photos/{number}.png", **position})
    write_csv(folder / "photos.csv", rows)
    return folder


TWO_WORKERS = ["--workers", "2"]


def town_options(town, encoder):
    settings = ["roads.shard_roads=100", "images.shard_photos=16", "graphs.index_mib=0.002", "train.sample_size=200"]
    return [
        *("--city", "town", "--roads", f"{town}/roads.gpkg", "--images", f"{town}/photos.csv"),
        *("--encoder", str(encoder), "--steps", "20"),
        *(word for setting in settings for word in ("--set", setting)),
    ]


def last_of_each(options):
    """Options that are all a flag and a value. A later one replaces an earlier one of its flag or its `--set` key."""
    pairs = zip(options[::2], map(str, options[1::2]), strict=True)
    kept = {(flag, value.partition("=")[0] if flag == "--set" else ""): (flag, value) for flag, value in pairs}
    return [word for pair in kept.values() for word in pair]


def write_tiny_clip(folder, seed=0, vocab_size=49408):
    """Untrained weights, saved as a user's own open_clip folder would be."""
    import open_clip
    import safetensors.torch
    import torch

    config = {
        "embed_dim": 16,
        "vision_cfg": {"image_size": 32, "layers": 1, "width": 32, "head_width": 16, "patch_size": 8},
        "text_cfg": {"context_length": 16, "vocab_size": vocab_size, "width": 16, "heads": 2, "layers": 1},
    }
    torch.manual_seed(seed)
    safetensors.torch.save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return folder


def write_osm(path, nodes, ways):
    """`nodes` maps ids to (lon, lat). Each way is its node ids and its tags; it is residential unless they differ."""
    lines = ["<?xml version='1.0'?>", "<osm version='0.6'>"]
    lines += [f"<node id='{number}' lon='{lon}' lat='{lat}'/>" for number, (lon, lat) in nodes.items()]
    for number, (members, tags) in enumerate(ways, start=1):
        lines += [f"<way id='{number}'>", *(f"<nd ref='{member}'/>" for member in members)]
        lines += [f"<tag k='{k}' v={quoteattr(v)}/>" for k, v in ({"highway": "residential"} | tags).items() if v]
        lines.append("</way>")
    path.write_text("\n".join([*lines, "</osm>"]))
    return path


def table_of(city, name):
    return pa.concat_tables(table_shards(city, name))


def unpack_release(name, folder):
    """Unpacks a store that a release wrote. `tests/store/test_releases.py` describes them."""
    with tarfile.open(Path(__file__).parent / f"store/{name}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def copy_of(city, store):
    shutil.copytree(city.uri(), store / city.name)
    return CityStore(str(store), city.name)
