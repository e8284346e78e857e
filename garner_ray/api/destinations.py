"""Checks a file that a user asks for, before any work is done to fill it."""

from collections.abc import Sequence
from dataclasses import dataclass

from garner_ray.analysis.export.protection import ending_of, refuse_to_overwrite, written_through
from garner_ray.store import files


@dataclass(frozen=True)
class Destination:
    """A file to write. It must not be a source of the store's cities, or one of the store's own files."""

    path: str
    store: str
    option: str = "save"
    """The flag or the method that named the file, for messages."""
    read_now: Sequence[tuple[str, str]] = ()
    """Further files that must not be overwritten, since the same command reads them: a description and a path each."""

    def checked(self, endings: Sequence[str] = ()) -> str:
        """Return the absolute path to write to. Raise an error if that is protected, or has none of any `endings`."""
        out = files.absolute(self.path)
        refuse_to_overwrite(self.option, out, self.store, self.read_now)
        if endings:
            ending_of(out, endings, self.option)
        return written_through(out)
