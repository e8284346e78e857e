import os
import traceback

import pytest
import s3fs

from garner_ray.errors import GarnerError
from garner_ray.store import datasets, files


@pytest.fixture(params=["local", "s3"])
def root(request, tmp_path):
    return str(tmp_path) if request.param == "local" else request.getfixturevalue("bucket")


@pytest.fixture
def flaky(flaky_s3, bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", flaky_s3.url)
    s3fs.S3FileSystem.clear_instance_cache()
    yield flaky_s3
    s3fs.S3FileSystem.clear_instance_cache()


def test_local_and_s3_behave_alike(root):
    odd = f"{root}/a/b [1]*?#é.bin"
    files.write(odd, b"0123456789")
    files.write(f"{root}/a/empty", b"")
    files.write(f"{root}/ab", b"x")
    assert (files.read(odd), files.read(odd, limit=4), files.read(odd, start=8, limit=9)) == (
        b"0123456789",
        b"0123",
        b"89",
    )
    assert files.read(f"{root}/a/empty", limit=4) == b""
    assert {name: found.size for name, found in files.walk(f"{root}/a").items()} == {"b [1]*?#é.bin": 10, "empty": 0}
    assert (files.subfolders(root), files.is_folder(f"{root}/a"), files.info(f"{root}/a")) == (["a"], True, None)
    with datasets.local_copy(odd) as path:
        assert path.read_bytes() == b"0123456789"
    files.remove(odd)
    files.remove(odd)
    assert files.info(odd) is None
    with pytest.raises(FileNotFoundError):
        files.read(odd)


def test_a_failed_write_leaves_the_old_file(root):
    def fail_halfway():
        with files.writing(f"{root}/file") as path:
            path.write_bytes(b"ne")
            raise KeyboardInterrupt

    files.write(f"{root}/file", b"old")
    with pytest.raises(KeyboardInterrupt):
        fail_halfway()
    assert list(files.walk(root)) == ["file"]
    assert files.read(f"{root}/file") == b"old"


@pytest.mark.slow
def test_503s_and_a_restart_are_waited_out(flaky, bucket):
    flaky.slow_down_for(3)
    files.write(f"{bucket}/file", b"kept")
    assert flaky.refused
    flaky.restart_after(3)
    assert files.read(f"{bucket}/file") == b"kept"


def test_an_outage_is_an_error_and_never_a_missing_file(flaky, bucket, monkeypatch):
    monkeypatch.setenv("GARNER_S3_PATIENCE_S", "0")
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    flaky.error = ("503 Service Unavailable", "SlowDown", "Slow down")
    for action in (files.info, files.walk, files.is_folder, files.read):
        with pytest.raises(GarnerError, match="Cannot reach"):
            action(f"{bucket}/file")


def test_no_credential_reaches_a_message(flaky, bucket):
    key = os.environ["AWS_ACCESS_KEY_ID"]
    flaky.error = ("403 Forbidden", "InvalidAccessKeyId", f"The key {key} does not exist")
    for action in (lambda: files.write(f"{bucket}/file", b""), lambda: files.absolute(f"s3://{key}:x@bucket/a")):
        with pytest.raises(GarnerError, match="credentials") as caught:
            action()
        assert key not in "".join(traceback.format_exception(caught.value))


def test_a_missing_bucket_is_named(s3_server):
    with pytest.raises(GarnerError, match="bucket does not exist"):
        files.write("s3://no-such-bucket/file", b"")


def test_many_objects_are_looked_up_in_few_requests(bucket, tmp_path, monkeypatch):
    names = [f"{folder}/{number}" for folder in ("a", "é") for number in range(40)]
    files.in_threads(lambda name: files.write(f"{bucket}/{name}", name.encode()), names)
    (tmp_path / "local").write_text("here")
    absent = [f"{bucket}/a/1.5", f"{bucket}/z", f"{bucket}-gone/a", str(tmp_path / "gone")]
    for some in (names, names[::30]):
        uris = [*(f"{bucket}/{name}" for name in some), str(tmp_path / "local"), *absent]
        expected, asked, info = {uri: files.info(uri) for uri in uris}, [], files.info
        with monkeypatch.context() as patch:
            patch.setattr(files, "info", lambda uri, asked=asked, info=info: asked.append(uri) or info(uri))
            assert files.infos(uris) == expected
        assert len(asked) == 3
