import io
import json
import logging

import geopandas as gpd
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import shapely
from hypothesis import example, given, settings
from hypothesis import strategies as st

from garner_ray.errors import GarnerError
from garner_ray.readers.layers import read_layer, scan_layer
from garner_ray.stages.images.catalog import read_photo_table

CLEAN = "id,lon,lat\n007,-0.5,51.25\nZoë,2,3\n"
ROWS = [["007", -0.5, 51.25], ["Zoë", 2, 3]]


def rows_of(path):
    return pa.concat_tables(read_photo_table(str(path))).to_pandas()[["image_id", "lon", "lat"]].to_numpy().tolist()


def workbook(*rows):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    book.save(saved)
    return saved.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        "sep=;\nPhotos, spring;;\n\n ID ;Longitude (deg);LAT;\n007;-0,5;51,25;\n;;;\nZoë;2;3\n".encode("cp1252"),
        "id,lon,lat\n007,\u22120.5,51.25° N\nid,lon,lat\nZoë,\uff12,3\n".encode(),
        "id,lon,lat\n007,(0.5),51.25\nZoë,2 E,3\n".encode(),
        "\n".join(json.dumps(dict(zip(("id", "lon", "lat"), row, strict=True))) for row in ROWS).encode(),
        workbook(["Photos"], [], ["id", "lon", "lat"], *ROWS),
        pd.DataFrame(ROWS, columns=["id", "lon", "lat"]).to_parquet(),
    ],
    ids=["BOM", "UTF-16", "European Excel", "typed by hand", "accounting", "JSON Lines", "xlsx", "Parquet"],
)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, content):
    (tmp_path / "table").write_bytes(content)
    assert rows_of(tmp_path / "table") == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id,lon,lat\n2.60037E+16,1,2\n", "rounded a long number"),
        (workbook(["id", "lon", "lat"], [2.6003698152608405e16, 1, 2]), "rounded a long number"),
        (b"id,lon,lat\na,1,5,2,5\n", "more cells than its header"),
        (b'id,lon,lat\n"a,1,2\nb,3,4\nc,5,6\n', "line 2: a quote is never closed"),
        (b"id,lat,lon,LAT\na,1,2,3\n", "two columns"),
        (b"id,east,north\na,1,2\n", "needs a header row"),
        (b'{"id": ' + b"[" * 100_000, "nested too deeply"),
        (CLEAN.encode("utf-16")[:-1], "is not text in UTF-16"),
        (workbook(["id"])[:900], "not a whole xlsx"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_ambiguous_or_broken_names_its_cause(tmp_path, content, message):
    (tmp_path / "table").write_bytes(content)
    with pytest.raises(GarnerError, match=message):
        rows_of(tmp_path / "table")


@given(
    st.lists(
        st.tuples(
            st.from_regex(r'[-0-9a-cé][-0-9a-cé ,;"]{0,18}[0-9]', fullmatch=True),
            st.floats(-90, 90, allow_subnormal=False),
        ),
        min_size=1,
    ),
    st.sampled_from([(",", "."), (";", ","), ("\t", "."), ("|", ",")]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
@pytest.mark.slow
def test_what_pandas_writes_is_read_back(tmp_path_factory, rows, marks, encoding):
    path, expected = tmp_path_factory.mktemp("table") / "table.csv", [[name, round(x, 7), 1.5] for name, x in rows]
    pd.DataFrame(expected, columns=["id", "lon", "lat"]).to_csv(path, sep=marks[0], decimal=marks[1], encoding=encoding)
    assert rows_of(path) == expected


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8", "utf-8-sig", "cp1252"])
@pytest.mark.parametrize("plain_rows", [0, 30_000])
def test_what_spreadsheets_save_needs_no_name_wherever_the_first_accent_is(tmp_path, caplog, encoding, plain_rows):
    (tmp_path / "table").write_bytes(("id,lon,lat\n" + "a,1,2\n" * plain_rows + "Straße «é»,2,3\n").encode(encoding))
    logging.getLogger("garner_ray").addHandler(caplog.handler)
    assert rows_of(tmp_path / "table")[-1] == ["Straße «é»", 2, 3]
    assert ("is read as windows-1252" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize(("encoding", "name"), [("cp1250", "Łódź"), ("cp1251", "Київ"), ("shift_jis", "銀座通り")])
def test_a_named_encoding_is_obeyed_or_refused(tmp_path, encoding, name):
    (path := tmp_path / "table").write_bytes(f"id,lon,lat\n{name},2,3\n".encode(encoding))
    assert pa.concat_tables(read_photo_table(str(path), encoding=encoding))["image_id"].to_pylist() == [name]
    with pytest.raises(GarnerError, match="is not text in utf-8"):
        list(read_photo_table(str(path), encoding="utf-8"))


@settings(max_examples=400)
@given(
    st.lists(st.text("aeTlöäåéüßñçøŁź", min_size=1, max_size=6) | st.text(st.characters(categories=["L"]), min_size=1)),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
@example(["Töölö"], "\n")
@example(["한강"], "\n")
def test_valid_utf8_is_never_taken_for_another_encoding(tmp_path_factory, names, newline):
    path, names = tmp_path_factory.getbasetemp() / "utf8.csv", [*names, "a"]
    path.write_bytes(newline.join(["id,lon,lat", *(f"{name},2,3" for name in names)]).encode())
    assert rows_of(path) == [[name, 2, 3] for name in names]


@pytest.mark.parametrize("named", ["utf-8-sig", "utf-8"])
@pytest.mark.parametrize("saved", ["utf-8-sig", "utf-8"])
def test_utf8_may_be_named_with_or_without_its_bom(tmp_path, named, saved):
    (path := tmp_path / "table").write_bytes(CLEAN.encode(saved))
    assert pa.concat_tables(read_photo_table(str(path), encoding=named))["image_id"].to_pylist() == ["007", "Zoë"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", [CLEAN, "id,lon,lat\n007,2,3\nZoe,2,3\n"])
def test_utf16_without_a_bom_must_be_named(tmp_path, encoding, text):
    (path := tmp_path / "table").write_bytes(text.encode(encoding))
    expected = [line.partition(",")[0] for line in text.splitlines()[1:]]
    assert pa.concat_tables(read_photo_table(str(path), encoding=encoding))["image_id"].to_pylist() == expected
    with pytest.raises(GarnerError, match=r"UTF-16 without a BOM.*name its encoding"):
        rows_of(path)


def test_bare_carriage_returns_mean_an_old_mac_file(tmp_path, caplog):
    (tmp_path / "table").write_bytes(CLEAN.replace("\n", "\r").encode("macroman"))
    logging.getLogger("garner_ray").addHandler(caplog.handler)
    assert rows_of(tmp_path / "table") == ROWS
    assert "is read as macroman" in caplog.text


@pytest.mark.parametrize("name", ["a.shp", "a.csv"])
@pytest.mark.parametrize(("saved", "named"), [("utf-8", None), ("cp1252", None), ("utf-8", "utf-8-sig")])
def test_a_layer_that_declares_no_encoding_is_decoded_as_a_table_is(tmp_path, name, saved, named):
    path, names, line = tmp_path / name, ["Töölö", "Cœur"], shapely.LineString([(1, 2), (3, 4)])
    if name == "a.csv":
        pd.DataFrame({"name": names, "wkt": line.wkt}).to_csv(path, index=False, encoding=saved)
    else:
        gpd.GeoDataFrame({"name": names}, geometry=[line] * 2, crs=4326).to_file(path, encoding=saved)
        (tmp_path / "a.cpg").unlink()
    for bounds in (None, (0, 0, 5, 5)):
        frame = read_layer(path, label=name, shape="LineString", encoding=named, bounds=bounds)
        assert list(frame["name"]) == names
        assert bool(frame.attrs.get("notes")) == (saved == "cp1252")
    batches = scan_layer(path, label=name, shape="LineString", layer=None, is_wanted=lambda column: column == "name")
    assert list(pd.concat(batches)["name"]) == names


def test_a_layer_that_declares_its_encoding_is_held_to_it(tmp_path):
    streets = gpd.GeoDataFrame({"name": ["Łódzka"]}, geometry=[shapely.LineString([(1, 2), (3, 4)])], crs=4326)
    streets.to_file(path := tmp_path / "a.shp", encoding="cp1250")
    assert list(read_layer(path, label="a", shape=None)["name"]) == ["Łódzka"]
    (path := tmp_path / "a.geojson").write_bytes(streets.to_json(ensure_ascii=False).encode("cp1250"))
    with pytest.raises(GarnerError, match=r"roads\.encoding"):
        read_layer(path, label="a", shape=None)
    assert list(read_layer(path, label="a", shape=None, encoding="cp1250")["name"]) == ["Łódzka"]
