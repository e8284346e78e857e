"""Leaves out the one scan of a progressive JPEG that a picture of a quarter of its size does not show.

Mapillary's photos are progressive. Decoding those at a smaller size saves little by itself, since most of the time
goes into Huffman codes. Two fifths of the codes add only the last bit to the detail in brightness. Leaving out
more, and above all any colour, moves a vision transformer's vectors, though hardly a ResNet's.
"""

import re

from PIL.JpegImagePlugin import JpegImageFile

_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
# A scan's last header byte, when it refines coefficients that lack one bit to lack none.
_ADDS_LAST_BIT = 0x10
# Where a block's coarsest detail is in a quantisation table.
_COARSE_PLACES = (1, 2, 8, 9, 16)
# A file that stores those in larger steps, as below quality 75, needs its last bit.
_LARGEST_STEP = 8


def without_last_bit(data: bytes, picture: JpegImageFile) -> bytes:
    """`picture` is `data`, just opened. A file with no proper end is left as it is, for the decoder to refuse."""
    assert picture.fp is not None
    brightness, _, _, table = picture.layer[0]
    if max(picture.quantization[table][place] for place in _COARSE_PLACES) > _LARGEST_STEP:
        return data
    at = data.rfind(_START_OF_SCAN, 0, picture.fp.tell())
    kept = [data[:at]]
    while not data.startswith(_END_OF_IMAGE, at):
        header_end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if (following := _MARKER.search(data, header_end)) is None:
            return data
        first_coefficient, _, bits = data[header_end - 3 : header_end]
        is_detail = data.startswith(_START_OF_SCAN, at) and first_coefficient > 0
        if not (is_detail and data[at + 5] == brightness and bits == _ADDS_LAST_BIT):
            kept.append(data[at : following.start()])
        at = following.start()
    return b"".join([*kept, _END_OF_IMAGE])
