"""Reads what a map's page holds, as anyone who is sent it could."""

import base64
import json
import re
import zlib
from contextlib import suppress

import numpy as np


def data_of(path):
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', path.read_text("utf-8"))[1])


def unpacked(text):
    return zlib.decompress(base64.b64decode(text))


def values_of(column):
    codes = np.frombuffer(unpacked(column["codes"]), "u1").reshape(4, -1).T.copy().view("<u4")[:, 0]
    distinct = [np.nan, *json.loads(unpacked(column["distinct"]))]
    return [distinct[code] for code in codes]


def text_of(path):
    """The page without the map's library, followed by everything in its data that can be unpacked."""
    texts = [path.read_text("utf-8").partition("</script>")[0]]
    for text in re.findall(r'"([A-Za-z0-9+/=]{12,})"', json.dumps(data_of(path))):
        with suppress(ValueError, zlib.error):
            texts.append(unpacked(text).decode("latin-1"))
    return "\n".join(texts)
