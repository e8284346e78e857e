"""Draws pictures of streets, which stand in for photos in the demo."""

import csv
import io
from typing import Any

import numpy as np
import shapely
from PIL import Image, ImageDraw

from garner_ray.analysis.export.city import table_shards
from garner_ray.store import files
from garner_ray.store.city import CityStore

_PICTURES = 400
_WIDTH = 320
_HEIGHT = 240
_HORIZON = 130


def draw_street(road: dict[str, Any], rng: np.random.Generator) -> bytes:
    """Return a JPEG of a road: wide and lined with tall buildings if it is a main road, and with trees otherwise."""
    is_main = road["highway"] in ("trunk", "primary", "secondary")
    picture = Image.new("RGB", (_WIDTH, _HEIGHT), (150, 190, 235))
    draw = ImageDraw.Draw(picture)
    middle = _WIDTH // 2
    half_width = 50 + 35 * (road["lanes"] or 1)
    draw.rectangle((0, _HORIZON, _WIDTH, _HEIGHT), (165, 160, 150) if is_main else (95, 140, 80))
    draw.polygon([(middle, _HORIZON), (middle + half_width, _HEIGHT), (middle - half_width, _HEIGHT)], (70, 70, 75))
    if not road["oneway"]:
        draw.line((middle, _HORIZON, middle, _HEIGHT), "white", 3)
    for nearness in (0.2, 0.35, 0.55, 0.85):
        for side in (-1, 1):
            x = middle + side * nearness * (half_width + 70)
            ground = _HORIZON + nearness * 70
            size = nearness * 45
            if rng.random() < (0.9 if is_main else 0.35):
                top = ground - size * rng.uniform(3, 6 if is_main else 4)
                draw.rectangle((x - size, top, x + size, ground), tuple(rng.integers(120, 220, 3).tolist()), "black")
            else:
                draw.line((x, ground, x, ground - 2 * size), (90, 60, 30), 4)
                draw.ellipse((x - size, ground - 3.4 * size, x + size, ground - 1.4 * size), (40, 115, 45))
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG")
    return encoded.getvalue()


def draw_pictures(city: CityStore) -> str:
    """Draw pictures along the city's roads, unless they exist already, and return the path of their table."""
    table = city.uri("drawn-pictures/pictures.csv")
    if files.info(table):
        return table
    rng = np.random.default_rng(0)
    roads = [road for shard in table_shards(city, "roads") for road in shard.to_pylist()]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["image_id", "path", "lon", "lat"])
    for number, choice in enumerate(rng.choice(len(roads), _PICTURES)):
        point = shapely.from_wkb(roads[choice]["geometry"]).interpolate(rng.random(), normalized=True)
        files.write(city.uri(f"drawn-pictures/{number}.jpg"), draw_street(roads[choice], rng))
        writer.writerow([f"drawn-{number}", f"{number}.jpg", point.x, point.y])
    files.write(table, text.getvalue().encode())
    return table
