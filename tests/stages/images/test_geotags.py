import h3.api.basic_int as h3
import pillow_heif
import pytest
from PIL import ExifTags, Image

from tests.made_up import picture, write_located_photo, xmp

pillow_heif.register_heif_opener()


def with_gps(gps):
    exif = Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = gps
    return {"exif": exif}


@pytest.mark.parametrize(
    ("name", "tags"),
    [
        ("a.webp", {"xmp": xmp(GPSLatitude="33,30,0S", GPSLongitude="70,15,36W")}),
        ("a.jpg", {"xmp": xmp(GpsLatitude="-33.5", GpsLongtitude="-70.26")}),
        ("a.jpg", with_gps({1: "S", 2: (33.5, 0.0, 0.0), 3: "W", 4: 70.26})),
        ("a.jpg", with_gps({2: (33.0, 30.0, 0.0), 4: (70.0, 15.0, 36.0)})),
        ("a.heif", {"exif": with_gps({1: "S", 2: (33.0, 30.0, 0.0), 3: "W", 4: (70.0, 15.6, 0.0)})["exif"].tobytes()}),
    ],
)
def test_a_position_is_read_wherever_the_photo_keeps_it(embed, tmp_path, name, tags):
    picture(0).save(tmp_path / name, **tags)
    image = embed(tmp_path, [h3.latlng_to_cell(-33.5, -70.26, 5)]).images[name]
    assert (image["lon"], image["lat"]) == pytest.approx((-70.26, -33.5))


def test_what_cannot_be_placed_or_decoded_is_rejected_for_that(embed, tmp_path):
    write_located_photo(tmp_path / "a.jpg", 0)
    picture(1).save(tmp_path / "b.jpg", **with_gps({2: (33.0, 30.0, 0.0), 4: (70.0, 15.0, 36.0)}))
    for name in ("a.CR2", "b.CR2"):
        (tmp_path / name).write_text("raw")
    reasons = dict(embed(tmp_path).rejects)
    assert list(reasons) == ["a.CR2", "b.CR2", "b.jpg"]
    assert "RAW" in reasons["a.CR2"]
    assert "no hemisphere" in reasons["b.jpg"]
