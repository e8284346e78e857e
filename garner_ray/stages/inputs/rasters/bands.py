"""Decides what a raster's values mean: which stand for unknown, and whether the others are numbers or class codes."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from pydantic import BaseModel

from garner_ray.arrays import Array
from garner_ray.errors import GarnerError, did_you_mean
from garner_ray.readers.unknown import REAL_PREFIX
from garner_ray.readers.vectors import MAX_WIDTH, MOST_SEPARATE_VALUES
from garner_ray.stages.inputs import ALL_COLUMNS, Layer
from garner_ray.stages.inputs.rasters.opening import layer_setting
from garner_ray.store import datasets, files

MAX_CLASS_COLUMNS = 64

Histogram = list[tuple[float, int]]
"""A band's distinct values in order, with how often each was sampled. Of many, it has the lowest and the highest."""

_VALUES_AT_EACH_END = 150
# CORINE, the largest usual legend, has 44 classes.
_MOST_LIKELY_CLASSES = 48
# NumPy's fill is 1e20 and NetCDF's 9.97e36. Real values reach 1e19, as molecules in a column of air.
_LEAST_HUGE_FILL = 9e19
_USUAL_FILLS = (
    *(-(10.0**digits - last) for digits in range(2, 10) for last in (1, 0.1, 0.01)),
    *(10.0**digits - 1 for digits in range(3, 10)),
    -8888, -200, -128, 254, 255, -32768, -32767, 32767, 65534, 65535, -(2**31), 1 - 2**31, 2**31 - 1, 2**32 - 1,
    -(2**63), 2**63, 2**64,
)  # fmt: skip
_LAND_COVER_LEGENDS = {
    "WorldCover": {*range(10, 101, 10), 95},
    "Copernicus Global Land Cover": {*range(20, 101, 10), *range(111, 117), *range(121, 127), 200},
    "NLCD": {11, 12, 21, 22, 23, 24, 31, 41, 42, 43, 51, 52, 71, 72, 73, 74, 81, 82, 90, 95},
    "CORINE": {
        111, 112, 121, 122, 123, 124, 131, 132, 133, 141, 142, 211, 212, 213, 221, 222, 223, 231, 241, 242, 243, 244,
        311, 312, 313, 321, 322, 323, 324, 331, 332, 333, 334, 335, 411, 412, 421, 422, 423, 511, 512, 521, 522, 523,
    },
}  # fmt: skip


class Band(BaseModel, frozen=True):
    """How one band's stored values become inputs."""

    name: str
    scale: float
    offset: float
    unknown: list[float]
    """Stored values that stand for unknown, besides NaN, huge values and what the raster itself masks."""
    classes: list[float] | None
    """The codes that get a column each, or None for a band of numbers."""
    notes: list[str]
    """What the log says of the band."""

    def known(self, stored: Array) -> Array:
        """Return the stored values with NaN for those that are unknown."""
        return np.where((np.abs(stored) >= _LEAST_HUGE_FILL) | np.isin(stored, self.unknown), np.nan, stored)


def _band_number(raster: Any, name: str, layer: Layer) -> int:
    """Return the number of the band that the user names as `band3`, or by its description in the file."""
    described = zip(raster.descriptions, raster.indexes, strict=True)
    numbers = {text: number for text, number in described if text and raster.descriptions.count(text) == 1}
    numbers |= {f"band{number}": number for number in raster.indexes}
    if name not in numbers:
        raise GarnerError(f"{layer.file} is a raster, and has no band {name!r}. {did_you_mean(name, numbers)}")
    return int(numbers[name])


def is_vector(band_count: int) -> bool:
    """Whether so many bands are read as one vector, as those of a satellite embedding are."""
    return band_count > MOST_SEPARATE_VALUES


def choose_bands(raster: Any, layer: Layer) -> dict[str, int]:
    """Return the numbers of the layer's bands by name. By default that is every band but one of transparency."""
    if layer.columns is None:
        numbers = [number for number in raster.indexes if raster.colorinterp[number - 1].name != "alpha"]
    else:
        numbers = [_band_number(raster, name, layer) for name in layer.columns]
    bands = {f"band{number}": number for number in numbers}
    if not 0 < len(bands) <= MAX_WIDTH:
        setting = layer_setting(layer, 'columns = ["band1"]')
        raise GarnerError(
            f"{layer.file} gives {len(bands):,} bands or time steps, and a layer needs 1 to {MAX_WIDTH:,}. "
            f"Name some with {setting}."
        )
    if is_vector(len(bands)) and layer.classes:
        raise GarnerError(
            f"The {len(bands):,} bands of {layer.file} are one vector, which has no classes. Leave `classes` out, "
            f"or name up to {MOST_SEPARATE_VALUES} bands with `columns`."
        )
    for name in layer.codes.keys() - {ALL_COLUMNS}:
        if name not in bands:
            raise GarnerError(
                f"`unknown` names {name!r}, which is not read of {layer.file}. {did_you_mean(name, bands)}"
            )
    if any(raster.dtypes[number - 1].startswith("complex") for number in bands.values()):
        raise GarnerError(f"{layer.file} holds complex numbers. Save their magnitude as a GeoTIFF.")
    if layer.encoding:
        raise GarnerError(f"{layer.file} is a raster, which has no text encoding. Leave `encoding` out.")
    return bands


def histogram(values: Array, counts: Array) -> Histogram:
    """Add up the counts of each distinct finite value."""
    is_finite = np.isfinite(values)
    distinct, which = np.unique(values[is_finite], return_inverse=True)
    totals = np.bincount(which, counts[is_finite]).astype(int)
    place = np.arange(len(distinct))
    is_kept = np.minimum(place, place[::-1]) < _VALUES_AT_EACH_END
    return list(zip(distinct[is_kept].tolist(), totals[is_kept].tolist(), strict=True))


def _also_in_32_bits(codes: Any) -> Array:
    """Return the codes, followed by what a raster of 32-bit floats would store for them."""
    with np.errstate(over="ignore"):
        return np.concatenate([np.array(codes, dtype=kind) for kind in (np.float64, np.float32)])


def _declared_codes(layer: Layer, name: str) -> tuple[list[float], list[float]]:
    """Return the values that the user declared as unknown in a band, and those declared as real."""
    codes = layer.codes.get(ALL_COLUMNS, ()) + layer.codes.get(name, ())
    try:
        real = [float(code.removeprefix(REAL_PREFIX)) for code in codes if code.startswith(REAL_PREFIX)]
        return [float(code) for code in codes if not code.startswith(REAL_PREFIX)], real
    except ValueError:
        raise GarnerError(f"{layer.file} is a raster, so `unknown` must be numbers, not {list(codes)}.") from None


def _is_fill(values: Array) -> Array:
    """Whether each value is a usual code for no data, and lies beyond the other values by a quarter of its size."""
    is_usual = np.isin(values, _also_in_32_bits(_USUAL_FILLS))
    ordinary = values[~is_usual]
    beyond = np.where(values > 0, values - ordinary.max(initial=0), ordinary.min(initial=0) - values)
    return np.asarray(is_usual & (beyond > np.abs(values) / 4))


def _legend_in_file(raster: Any, number: int, uri: str) -> str | None:
    """Return the name of what the file has to mark a band as classes, if it has anything."""
    import pyogrio
    import rasterio.shutil

    tags = raster.tags(number)
    if "flag_values" in tags or tags.get("LAYER_TYPE") == "thematic":
        return "a list of classes"
    # Rasterio has no call for category names or attribute tables, but a VRT of the raster lists them.
    with rasterio.MemoryFile(ext="vrt") as memory:
        rasterio.shutil.copy(raster, memory.name, driver="VRT")
        band = ElementTree.fromstring(memory.read()).findall("VRTRasterBand")[number - 1]
    if band.find("CategoryNames") is not None:
        return "category names"
    if band.find("GDALRasterAttributeTable/FieldDefn[Type='2']") is not None:  # Type 2 is text.
        return "an attribute table"
    for table in (name for name in datasets.companions(uri) if name.lower() == f"{uri.lower()}.vat.dbf"):
        with tempfile.TemporaryDirectory() as folder, suppress(RuntimeError):
            copy = Path(folder, "table.dbf")
            copy.write_bytes(files.read(table))
            if "object" in pyogrio.read_info(copy)["dtypes"]:
                return "an attribute table"
    is_coloured = any(len({entry.get(f"c{n}") for n in "123"}) > 1 for entry in band.iterfind("ColorTable/Entry"))
    return "a colour table" if is_coloured else None


def _is_colour(raster: Any, number: int) -> bool:
    return raster.colorinterp[number - 1].name in ("red", "green", "blue")


def _land_cover_product(values: Array) -> str | None:
    return next((name for name, codes in _LAND_COVER_LEGENDS.items() if set(values) - {0} <= codes), None)


def _is_run(values: Array) -> bool:
    """Whether whole values follow each other with hardly a gap."""
    return bool(0.9 * np.ptp(values) < len(values) - 0.5)


def _are_plainly_numbers(raster: Any, number: int, values: Array) -> bool:
    """Whether a band of whole values, which the file does not mark as classes, can be taken for numbers."""
    count = len(values)
    unit = raster.units[number - 1] or raster.tags(number).get("GRIB_UNIT")
    # The mean of a mask of 0 and 1 is its share.
    if unit not in (None, "1", "none", "[-]") or not 1 < count <= _MOST_LIKELY_CLASSES or set(values) == {0, 1}:
        return True
    if raster.dtypes[number - 1].startswith("float"):  # R and Earth Engine may save codes as floats.
        return count < 3 or not (_land_cover_product(values) or (values[0] >= 0 and values[-1] <= 20))
    if _land_cover_product(values):
        return False
    are_heights_of_a_plain = _is_run(values) and count >= 8 and values[-1] > _MOST_LIKELY_CLASSES
    return bool(values[0] < 0 or are_heights_of_a_plain or raster.width * raster.height < 4 * count)


def _why_classes(raster: Any, number: int, values: Array, layer: Layer) -> str | None:
    """Return why a band with these known values holds classes, or None for numbers. Stop if it could be either."""
    is_scaled = (raster.scales[number - 1], raster.offsets[number - 1]) != (1, 0)
    if is_scaled or (values % 1).any() or not len(values) or _is_colour(raster, number):
        return None
    legend = _legend_in_file(raster, number, layer.file)
    is_few = len(values) <= _MOST_LIKELY_CLASSES
    if legend and is_few:
        return f"it has {legend}"
    if not legend and _are_plainly_numbers(raster, number, values):
        return None
    has_codes = "int" in raster.dtypes[number - 1] and np.count_nonzero(values) > 1 and not _is_run(values)
    product = _land_cover_product(values) if has_codes else None
    if product:
        return f"its codes are those of {product}"
    shown = ", ".join(f"{value:.0f}" for value in values[:8])
    if len(values) > 8:
        shown += ", …"
    evidence = f"{len(values) if is_few else 'many'} distinct whole values ({shown})"
    if legend:
        evidence = f"{legend} and {evidence}"
    message = (
        f"band{number} of {layer.file} could hold classes or numbers: it has {evidence}. For each class's share, "
        f"write {layer_setting(layer, 'classes = true')}. For the mean, write `classes = false`."
    )
    if 255 in values:
        message += " If 255 stands for unknown, add `unknown = [255]`."
    raise GarnerError(message)


def interpret_band(raster: Any, number: int, sampled: Histogram, layer: Layer) -> Band:
    """Decide how to read a band, from the raster's metadata, the layer's settings and the values that were sampled."""
    name = f"band{number}"
    scale = raster.scales[number - 1]
    offset = raster.offsets[number - 1]
    values, counts = np.array(sampled).reshape(-1, 2).T
    declared, real = map(np.array, _declared_codes(layer, name))
    # A code may be given as it is stored, or as it is after the scale and offset.
    codes = _also_in_32_bits([*declared, *np.round((declared - offset) / (scale or 1), 6)])
    is_unknown = (np.abs(values) >= _LEAST_HUGE_FILL) | np.isin(values, codes)
    # A mask of 0 and 255 has no fill, and a picture's 255 is white.
    if set(values[~is_unknown]) != {0, 255} and not _is_colour(raster, number):
        is_unknown[~is_unknown] = _is_fill(values[~is_unknown]) & ~np.isin(values[~is_unknown], real)
    found = zip(values[is_unknown], counts[is_unknown], strict=True)
    notes = [f"{value:.7g} is taken for unknown, at {count:,.0f} sampled points" for value, count in found if count]
    if len(declared):
        notes.append(f"you declared as unknown: {', '.join(f'{code:g}' for code in declared)}")
    unknown = sorted({*values[is_unknown].tolist(), *codes[np.isfinite(codes)].tolist()})
    values = values[~is_unknown]
    counts = counts[~is_unknown]
    classes = None
    if layer.classes is None:
        reason = _why_classes(raster, number, values, layer)
    else:
        reason = "you set that" if layer.classes else None
    if reason:
        if (values % 1).any() or len(sampled) >= 2 * _VALUES_AT_EACH_END:
            raise GarnerError(
                f"{name} of {layer.file} cannot hold classes: it has fractions, or hundreds of distinct values. "
                "Leave `classes` out, or name other bands with `columns`."
            )
        commonest = np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), MAX_CLASS_COLUMNS)]
        classes = sorted(values[commonest].tolist())
        notes.append(f"read as classes, since {reason}: {', '.join(f'{code:.0f}' for code in classes)}")
        if len(classes) < np.count_nonzero(counts):
            notes.append(f"those are the {len(classes)} commonest of its {np.count_nonzero(counts)} classes")
    return Band(name=name, scale=scale, offset=offset, unknown=unknown, classes=classes, notes=notes)
