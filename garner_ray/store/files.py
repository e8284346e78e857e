"""Reads and writes local paths and `s3://` URIs. Writes are atomic, and transient S3 errors are retried."""

import errno
import functools
import hashlib
import logging
import os
import posixpath
import re
import shutil
import stat
import tempfile
import uuid
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import IO, Any, TypeVar, cast

import tenacity
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile

from garner_ray.errors import GarnerError, first_line

log = logging.getLogger(__name__)
T = TypeVar("T")

THREADS = 16
_PERMANENT_S3_ERRORS = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError)
_S3_READ_AHEAD_BYTES = 8 << 20
# A page of a listing costs about as much as asking for ten objects one by one.
_PAGE_KEYS = 1000
_FEWEST_FILES_A_PAGE = 10
_retries = ContextVar("retries", default=True)


@dataclass(frozen=True)
class FileInfo:
    """A file's size in bytes, and its version."""

    size: int
    version: str
    """A value that changes when the file does: the modification time, or S3's ETag."""


def in_threads(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Return `function(item)` for each item, with enough calls at once to hide the latency of S3 or a network disk."""
    with ThreadPoolExecutor(THREADS, initializer=_retries.set, initargs=(_retries.get(),)) as pool:
        return list(pool.map(function, items))


def is_s3(uri: str) -> bool:
    """Whether `uri` is on S3, and not a local path."""
    return uri.startswith("s3://")


def absolute(uri: str, folder: str = ".") -> str:
    """Return a user's path in a form that means the same in every process. A relative one starts from `folder`."""
    scheme = re.match(r"([A-Za-z][A-Za-z0-9+.-]+)://", uri)
    if scheme is None or scheme[1] == "file":
        path = os.path.expanduser(uri.removeprefix("file://"))  # noqa: PTH111
        if is_s3(folder) and not path.startswith("/"):
            return "s3://" + posixpath.normpath(f"{folder.removeprefix('s3://')}/{path}")
        # Not `resolve`: a table's relative paths start from where the user put it, even if it is a link.
        return os.path.abspath(Path(folder, path))  # noqa: PTH100
    if scheme[1] != "s3":
        raise GarnerError(f"{scheme[0]} addresses are not supported. Give a local path or an s3:// URI.")
    if re.match(r"s3://[^/]*[:@]", uri):
        raise GarnerError(
            "An s3:// URI must not hold credentials or a port. Set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY "
            "and AWS_ENDPOINT_URL instead, and write s3://bucket/path."
        )
    return uri.rstrip("/")


def parent(uri: str) -> str:
    """Return the folder that holds `uri`."""
    return uri.rpartition("/")[0] or "/"


def _s3() -> Any:
    import s3fs

    # A cached listing would miss what other workers wrote.
    return s3fs.S3FileSystem(
        use_listings_cache=False,
        config_kwargs={"retries": {"total_max_attempts": 1}, "connect_timeout": 10, "read_timeout": 60},
    )


def _is_transient(error: BaseException) -> bool:
    import aiohttp
    from botocore import exceptions

    if isinstance(error, OSError):
        return not isinstance(error, _PERMANENT_S3_ERRORS) and error.errno != errno.EINVAL
    return isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError | aiohttp.ClientError)


@contextmanager
def without_retries() -> Iterator[None]:
    """Make S3 errors fail at once within the block: for checks, and for cleaning up after S3 may have failed."""
    token = _retries.set(False)
    try:
        yield
    finally:
        _retries.reset(token)


def _call(uri: str, action: Callable[[Any], T]) -> T:
    """Call `action` with the fsspec file system that holds `uri`, and retry transient S3 errors."""
    if not is_s3(uri):
        return action(LocalFileSystem())
    from botocore.exceptions import BotoCoreError

    retry_s = float(os.environ.get("GARNER_S3_PATIENCE_S", "300")) if _retries.get() else 0

    def announce(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 2:
            log.warning(f"S3 is not answering for {uri}; retrying for up to {retry_s:.0f} s")

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        wait=tenacity.wait_random_exponential(multiplier=0.25, max=10),
        stop=tenacity.stop_after_delay(retry_s),
        before_sleep=announce,
        reraise=True,
    )
    try:
        return retrying(action, _s3())
    except (FileNotFoundError, FileExistsError):
        raise
    except Exception as error:
        if not (isinstance(error, OSError | BotoCoreError) or _is_transient(error)):
            raise
        # S3's own message can quote the access key, so neither it nor the chained error is passed on.
        reason = "access was denied" if isinstance(error, PermissionError) else first_line(error)
        reason = re.sub(r"://[^/\s]*@", "://", reason)
        raise GarnerError(
            f"Cannot reach {uri}: {reason}. Check the bucket, the credentials and AWS_ENDPOINT_URL on "
            "every node, then run the command again: finished work is kept."
        ) from None


def read(uri: str, *, start: int = 0, limit: int | None = None) -> bytes:
    """Return the file's bytes from offset `start`, and at most `limit` of them."""
    span = {} if limit is None and not start else {"start": start, "end": limit and start + limit}

    def fetch(filesystem: Any) -> bytes:
        try:
            return cast(bytes, filesystem.cat_file(uri, **span))
        except OSError as error:
            if span and "InvalidRange" in str(error.__cause__):  # An empty S3 object has no range.
                return b""
            raise

    return _call(uri, fetch)


class _S3Object(AbstractBufferedFile):  # type: ignore[misc]
    """A seekable S3 object whose reads are retried. s3fs's own file class would bypass those retries."""

    def _fetch_range(self, start: int, end: int) -> bytes:
        return read(self.path, start=start, limit=end - start)


def open_seekable(uri: str) -> IO[bytes]:
    """Open a file for random access, so that part of a large one can be read."""
    if not is_s3(uri):
        return Path(uri).open("rb")
    return _S3Object(_s3(), uri, block_size=_S3_READ_AHEAD_BYTES, size=_call(uri, lambda s3: s3.size(uri)))


def write(uri: str, data: bytes) -> None:
    """Write a whole file, and make the folders above it. A reader never sees part of it."""
    if is_s3(uri):
        _put(uri, lambda s3: s3.pipe_file(uri, data))
    else:
        with writing(uri) as path:
            path.write_bytes(data)


def _put(uri: str, action: Callable[[Any], None]) -> None:
    try:
        _call(uri, action)
    except FileNotFoundError:
        raise GarnerError(f"Cannot write {uri}: its bucket does not exist. Create it first.") from None


@contextmanager
def writing(uri: str) -> Iterator[Path]:
    """Yield a local path to write to. When the block ends, the file appears at `uri` whole, or not at all."""
    if is_s3(uri):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, Path(uri).name)
            yield path
            _put(uri, lambda s3: s3.put_file(str(path), uri))
        return
    target = Path(uri)
    partial = target.with_name(f".partial-{uuid.uuid4().hex}{target.suffix}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        fix = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Make that place writable"
        raise GarnerError(
            f"Cannot write {uri}: {error.strerror or first_line(error)}. "
            f"{fix}, then run the command again: finished work is kept."
        ) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def move_in(path: Path, uri: str) -> None:
    """Move a finished local file to `uri`. A local `uri` must be on the same disk."""
    if is_s3(uri):
        _put(uri, lambda s3: s3.put_file(str(path), uri))
        path.unlink()
    else:
        with writing(uri) as partial:
            path.replace(partial)


def remove(uri: str) -> None:
    """Remove a file, if it exists."""
    try:
        _call(uri, lambda filesystem: filesystem.rm_file(uri))
    except FileNotFoundError:
        pass
    except OSError as error:
        raise GarnerError(f"Cannot remove {uri}: {error.strerror}. Make that place writable.") from None


def remove_folder(folder: str) -> None:
    """Remove a folder and all that is in it, if it exists."""
    if not is_s3(folder):
        shutil.rmtree(folder, ignore_errors=True)
    else:
        in_threads(remove, [f"{folder}/{name}" for name in walk(folder)])


def info(uri: str) -> FileInfo | None:
    """Return a file's size and version, or None if `uri` is a folder or does not exist."""
    try:
        if is_s3(uri):
            entry = _call(uri, lambda s3: s3.info(uri))
            return FileInfo(entry["size"], str(entry.get("ETag", ""))) if entry["type"] == "file" else None
        status = os.stat(uri)  # noqa: PTH116 - A Path takes longer to make than this call, and photos are many.
        return FileInfo(status.st_size, str(status.st_mtime_ns)) if stat.S_ISREG(status.st_mode) else None
    except (OSError, ValueError):
        return None


def _list_from(bucket: str, keys: list[str], after: str, s3: Any) -> dict[str, Any] | None:
    """Return a page of the listing around some sorted keys, or None if the bucket refuses listings."""
    request = {"Bucket": bucket, "Prefix": posixpath.commonprefix(keys), "StartAfter": max(after, keys[0][:-1])}
    try:
        return dict(s3.call_s3("list_objects_v2", **request))
    except PermissionError:
        return None


def _listed_infos(uris: list[str]) -> dict[str, FileInfo | None]:
    """Look up some sorted objects of one bucket in its listing, for as long as each page settles several of them."""
    bucket = uris[0].split("/")[2]
    keys = [uri.removeprefix(f"s3://{bucket}/") for uri in uris]
    found: dict[str, FileInfo | None] = {}
    last_key = ""
    with suppress(FileNotFoundError):
        while keys:
            page = _call(uris[0], functools.partial(_list_from, bucket, keys, last_key))
            if not page:
                break
            listed = {one["Key"]: FileInfo(one["Size"], str(one.get("ETag", ""))) for one in page.get("Contents", [])}
            last_key = max(listed, default=last_key)
            settled = bisect_right(keys, last_key) if page.get("IsTruncated") else len(keys)
            found |= {f"s3://{bucket}/{key}": listed.get(key) for key in keys[:settled]}
            keys = keys[settled:]
            if settled < _FEWEST_FILES_A_PAGE:
                break
    return found


def infos(uris: Iterable[str]) -> dict[str, FileInfo | None]:
    """Return `info` for many files. On S3, a listing gives up to a thousand of them for one request."""
    wanted = sorted(set(uris))
    batches = []
    for _, of_bucket in groupby(filter(is_s3, wanted), lambda uri: uri.split("/")[2]):
        objects = list(of_bucket)
        batches += [objects[start : start + _PAGE_KEYS] for start in range(0, len(objects), _PAGE_KEYS)]
    found = {uri: file for listed in in_threads(_listed_infos, batches) for uri, file in listed.items()}
    rest = [uri for uri in wanted if uri not in found]
    shares = [rest[first::THREADS] for first in range(THREADS)]
    for looked_up in in_threads(lambda some: {uri: info(uri) for uri in some}, shares):
        found |= looked_up
    return found


def is_folder(uri: str) -> bool:
    """Whether `uri` is a local folder, or an S3 prefix with objects below it."""
    try:
        return bool(_call(uri, lambda filesystem: filesystem.info(uri))["type"] == "directory")
    except (OSError, ValueError):
        return False


def exists(uri: str) -> bool:
    """Whether `uri` is a file or a folder."""
    return bool(info(uri)) or is_folder(uri)


def is_same(one: str, other: str) -> bool:
    """Whether both name one file or folder, by whatever path, link or letter case."""
    with suppress(OSError, ValueError):
        return one == other or (not (is_s3(one) or is_s3(other)) and Path(one).samefile(other))
    return False


def subfolders(folder: str) -> list[str]:
    """Return the sorted names of the folders directly in `folder`, or none if it does not exist."""
    try:
        entries = _call(folder, lambda filesystem: filesystem.ls(folder, detail=True))
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(Path(entry["name"]).name for entry in entries if entry["type"] == "directory")


def _scan_s3(folder: str) -> Iterator[tuple[str, FileInfo]]:
    bucket, _, prefix = f"{folder.removeprefix('s3://')}/".partition("/")
    request = {"Bucket": bucket, "Prefix": prefix}
    with suppress(FileNotFoundError):
        while True:
            page = _call(folder, lambda s3: s3.call_s3("list_objects_v2", **request))
            for entry in page.get("Contents", []):
                if not entry["Key"].endswith("/"):
                    yield entry["Key"].removeprefix(prefix), FileInfo(entry["Size"], str(entry.get("ETag", "")))
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]


def scan(folder: str) -> Iterator[tuple[str, FileInfo]]:
    """Yield each file below `folder` with its relative path, holding one S3 page or one folder's names at a time."""
    if is_s3(folder):
        yield from _scan_s3(folder)
        return
    for root, below, names in os.walk(folder):
        below.sort()
        inside = "".join(f"{part}/" for part in Path(root).relative_to(folder).parts)
        for name in sorted(names):
            found = info(f"{root}/{name}")
            if found:
                yield inside + name, found


def walk(folder: str) -> dict[str, FileInfo]:
    """Return every file below `folder` by its relative path, in sorted order."""
    return dict(sorted(scan(folder), key=lambda entry: entry[0].split("/")))


def content_id(uri: str) -> str | None:
    """Return an id of a file's content, which touching the file does not change, or None if the file is absent."""
    found = info(uri)
    if found is None:
        return None
    if is_s3(uri):
        etag = found.version.strip('"')
        return f"{found.size}-{etag}"
    try:
        with Path(uri).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except OSError as error:
        raise GarnerError(f"Cannot read {uri}: {error.strerror}. Check its permissions.") from None


def names_beside(uri: str) -> list[str]:
    """Return the names in a file's folder. On S3, only those with its stem, as written or in lower or upper case."""
    if not is_s3(uri):
        with suppress(OSError):
            return os.listdir(parent(uri))  # noqa: PTH208 - The folder may hold a million photos.
        return []
    bucket, _, folder = f"{parent(uri).removeprefix('s3://')}/".partition("/")
    stem = Path(uri).stem

    def starting_with(start: str, s3: Any) -> list[str]:
        try:
            page = s3.call_s3("list_objects_v2", Bucket=bucket, Prefix=f"{folder}{start}.", Delimiter="/")
        except PermissionError:  # A bucket may serve objects and refuse listings. No reader sees a sidecar then.
            return []
        return [entry["Key"].removeprefix(folder) for entry in page.get("Contents", [])]

    stems = {stem, stem.lower(), stem.upper()}
    return [name for start in stems for name in _call(uri, functools.partial(starting_with, start))]


def download(uri: str, target: Path) -> None:
    """Copy an S3 object to a local path, and make the folders above that."""
    target.parent.mkdir(parents=True, exist_ok=True)
    _call(uri, lambda s3: s3.get_file(uri, str(target)))
