import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from garner_ray.stages.fetch.reducing import as_stored
from garner_ray.vision.tags import Sphere, sphere_of
from tests.fake_services import jpeg
from tests.made_up import picture, xmp


def opened(data):
    return Image.open(io.BytesIO(data))


@pytest.mark.parametrize(
    ("size", "is_panorama", "stored"),
    [
        ((2048, 2731), False, (768, 1024)),
        ((2048, 1024), False, (1152, 576)),
        ((2048, 400), False, (2048, 400)),
        ((640, 480), False, (640, 480)),
        ((4096, 2048), True, (2048, 1024)),
    ],
)
def test_a_photo_is_never_enlarged_nor_left_too_low_for_a_large_encoder(size, is_panorama, stored):
    assert opened(as_stored(jpeg("1", size), is_panorama)).size == stored


def test_a_progressive_jpeg_becomes_baseline_with_the_same_pixels():
    served = io.BytesIO()
    Image.effect_mandelbrot((1024, 768), (-2, -1, 1, 1), 99).convert("RGB").save(served, "JPEG", progressive=True)
    before, after = opened(served.getvalue()), opened(as_stored(served.getvalue(), False))
    assert "progressive" not in after.info
    assert after.quantization == before.quantization
    assert np.abs(np.asarray(after, float) - np.asarray(before)).mean() < 0.1


@pytest.mark.parametrize("size", [(1024, 768), (2048, 1536)])
def test_the_orientation_is_kept(size):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = opened(as_stored(jpeg("1", size, progressive=True, exif=exif), False))
    assert (stored.size, stored.getexif()[ExifTags.Base.Orientation]) == ((1024, 768), 6)


def test_a_cropped_panorama_is_known_by_its_tags_and_keeps_them():
    tags = xmp(ProjectionType="equirectangular", CroppedAreaImageWidthPixels=3000, FullPanoWidthPixels=6000)
    stored = opened(as_stored(jpeg("1", (3000, 1000), xmp=tags), None))
    assert (stored.width, sphere_of(stored)) == (2048, Sphere(turn=0.5))


def test_another_format_becomes_a_jpeg():
    served = io.BytesIO()
    picture(1).convert("RGBA").save(served, "PNG")
    assert opened(as_stored(served.getvalue(), False)).format == "JPEG"
