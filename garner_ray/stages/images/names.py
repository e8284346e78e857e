"""Interprets the name of a picture's file: which point it is a view of, and whether it is a photo at all."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

_ANGLES = "|".join(str(angle) for angle in range(360) if angle % 30 == 0 or angle % 45 == 0)
VIEW = rf"_(?:{_ANGLES})|_Direction_[0-9]+(?:_.*)?"
"""The pattern of the suffix after a point's id in the name of one of its views. The second form is ZenSVI's."""
IN_TAR = r"@.+\.[tT][aA][rR]"
"""The pattern of the suffix that makes a photo's id unique when an earlier tar has the same key."""
_MADE_FROM_A_PHOTO = re.compile(r"(depth|mask|seg|segmented|segmentation|semantic|normal)(s|_?maps?)?", re.IGNORECASE)


def stems(paths: Iterable[str]) -> list[str]:
    """Return each path's file name without its ending."""
    return [PurePosixPath(path).stem for path in paths]


def point_of(stem: str) -> str | None:
    """Return the id of the point that a file's stem names a view of, such as `7` for `7_90`, or else None."""
    found = re.fullmatch(rf"(.+?)(?:{VIEW})", stem)
    return found[1] if found else None


def is_made_from_a_photo(words: list[str]) -> bool:
    """Whether any of these folder names, or parts of a file name, marks a depth map or a mask."""
    return any(map(_MADE_FROM_A_PHOTO.fullmatch, words))
