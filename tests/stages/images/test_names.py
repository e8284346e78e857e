"""Which file is whose photo, in tars and beside tables."""

import io
import json
import tarfile

import pytest

from garner_ray.errors import GarnerError
from garner_ray.store.manifest import fingerprint
from tests.stages.images.test_catalog import write_table


def write_tar(path, members):
    """Write a tar of these members. A number as content stands for a JSON file with that longitude."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            data = (content if isinstance(content, str) else json.dumps({"lon": content, "lat": 1})).encode()
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


def longitudes(embed):
    return {name: image["lon"] for name, image in embed.images.items()}


def test_tars_that_share_keys_keep_their_ids_as_tars_come_and_go(embed, tmp_path):
    for folder, lon in (("train", 2), ("val", 3)):
        write_tar(tmp_path / folder / "0.tar", {"a.jpg": folder, "a.json": lon})
    assert longitudes(embed(tmp_path)) == {"a": 2, "a@val/0.tar": 3}
    (tmp_path / "train/0.tar").unlink()
    write_tar(tmp_path / "early.tar", {"a.jpg": "early", "a.json": 4})
    assert longitudes(embed(tmp_path)) == {"a": 2, "a@val/0.tar": 3, "a@early.tar": 4}
    assert embed.encoded == ["a@early.tar"]
    assert embed.vectors["a"] == embed.vector_of(b"train")


def test_a_samples_views_share_its_position_and_its_masks_are_not_photos(embed, tmp_path):
    sample = {"v1.0/7.front.jpg": "f", "v1.0/7.back.jpg": "b", "v1.0/7.depth.png": "d", "v1.0/7.meta.json": 2}
    by_position = {"51.5_3.jpg": "x", "51.5_3.json": 3, "51.6_4.png": "y", "51.6_4.json": 4}
    found = longitudes(embed(write_tar(tmp_path / "a.tar", sample | by_position)))
    assert found == {"v1.0/7.front": 2, "v1.0/7.back": 2, "51.5_3": 3, "51.6_4": 4}
    with pytest.raises(GarnerError, match=r"7\.edges\.png, 7\.jpg"):
        embed(write_tar(tmp_path / "b.tar", {"7.jpg": "a", "7.edges.png": "b", "7.json": 2}))


def test_masks_are_passed_over_and_two_candidates_stop_the_run(embed, tmp_path):
    table = write_table(tmp_path, "id,lon,lat\n5,1,2\n", "Masks/5.png", "street/5.jpg")
    assert embed(table).vectors == {"5": embed.vector_of(b"street/5.jpg")}
    with pytest.raises(GarnerError, match=r"2019/5\.jpg, .*street/5\.jpg"):
        embed(write_table(tmp_path, "id,lon,lat\n5,1,2\n", "2019/5.jpg"))


def test_views_that_were_cut_from_a_panorama_are_flat(embed, tmp_path):
    views = ["a_b_120.jpg", "a_b_240.jpg", "c_Direction_45_FOV_60.png"]
    embed(write_table(tmp_path, "id,lon,lat,is_pano\na_b,1,2,true\nc,1,2,true\n", *views))
    photos = embed.city.read_tables(
        [pack.file("photos") for pack in embed.city.stage("images").receipts(f"encoded-{fingerprint('hash')}")]
    )
    assert dict(zip(*photos.select(["image_id", "is_panorama"]).to_pydict().values(), strict=True)) == {
        name[:-4]: False for name in views
    }


@pytest.mark.parametrize(
    "position",
    ["0°7'12\"W;51°30'N;;", "W 0 7.2;N 51 30;;", "-0:07:12;51:30:00;;", "0.12;51.5;West;North", "0,12° W;51,5°;;"],
)
def test_degrees_as_tools_and_people_write_them(embed, tmp_path, position):
    header = "SourceFile;FileName;GPSLongitude;GPSLatitude;GPSLongitudeRef;GPSLatitudeRef"
    image = embed(write_table(tmp_path, f"{header}\n./day/a.jpg;a.jpg;{position}\n", "day/a.jpg")).images["day/a.jpg"]
    assert (image["lon"], image["lat"]) == pytest.approx((-0.12, 51.5))
