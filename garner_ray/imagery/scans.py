"""Leaves out the scans of a progressive JPEG that a picture of a quarter of its size would hardly show.

Mapillary's photos are progressive. Decoding those at a smaller size saves little by itself, since most of the time
goes into the Huffman codes of scans that add only the finest detail and the last bits.
"""

import re

from PIL.JpegImagePlugin import JpegImageFile

_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
# A block's coarsest coefficients: how many come first in zigzag order, and their places in a quantisation table.
_COARSE_COUNT, _COARSE_PLACES = 6, (1, 2, 8, 9, 16)
# A file whose coarse coefficients would be left in larger steps than this needs its last bits.
_LARGEST_STEP = 32


def without_fine_scans(data: bytes, picture: JpegImageFile) -> bytes:
    """`picture` is `data`, just opened. A file with no proper end is left as it is, for the decoder to refuse."""
    assert picture.fp is not None
    step = max(picture.quantization[min(picture.quantization)][place] for place in _COARSE_PLACES)
    at = data.rfind(_START_OF_SCAN, 0, picture.fp.tell())
    kept = [data[:at]]
    while not data.startswith(_END_OF_IMAGE, at):
        header_end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if (following := _MARKER.search(data, header_end)) is None:
            return data
        first_coefficient, _, bits = data[header_end - 3 : header_end]
        is_refinement, missing_bits = divmod(bits, 16)
        is_detail = data.startswith(_START_OF_SCAN, at) and first_coefficient > 0
        if not (is_detail and (is_refinement or first_coefficient >= _COARSE_COUNT)):
            if is_detail and step << missing_bits > _LARGEST_STEP:
                return data
            kept.append(data[at : following.start()])
        at = following.start()
    return b"".join([*kept, _END_OF_IMAGE])
