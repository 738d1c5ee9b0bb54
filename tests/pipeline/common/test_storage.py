import http.server
import threading
from unittest.mock import Mock

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from pathgcn.pipeline.common import storage
from pathgcn.pipeline.common.errors import CorruptDataError, PathGCNError
from pathgcn.pipeline.common.storage import Directory
from pathgcn.pipeline.store.manifest import BuildRequest


@pytest.fixture
def remote(monkeypatch, tmp_path):
    monkeypatch.setattr(storage, "_FIRST_RETRY_SECONDS", 0)
    monkeypatch.setattr(storage, "_WRITE_RACE_SECONDS", 0)
    return Directory(f"memory://{tmp_path.name}")


def test_transient_errors_are_retried(remote, monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "cat_file", Mock(side_effect=[TimeoutError, OSError, ValueError, b"data"]))
    assert remote.read("file") == b"data"


@pytest.mark.parametrize(
    ("error", "expected_type", "message", "attempt_count"),
    [
        (TimeoutError("no response"), OSError, "failed 4 times: no response", 4),
        (PermissionError("denied"), PermissionError, "Check the credentials", 1),
        (FileNotFoundError(), CorruptDataError, "is missing", 1),
        (KeyboardInterrupt("stop"), KeyboardInterrupt, "stop", 1),
    ],
)
def test_retries_are_limited(remote, monkeypatch, error, expected_type, message, attempt_count):
    monkeypatch.setattr(MemoryFileSystem, "cat_file", cat_file := Mock(side_effect=error))
    with pytest.raises(expected_type, match=message):
        remote.read("file")
    assert cat_file.call_count == attempt_count


def test_compare_and_swap_writes_only_over_the_expected_content(remote):
    assert not remote.compare_and_swap("file", b"a", b"b")
    assert remote.compare_and_swap("file", None, b"a")
    assert not remote.compare_and_swap("file", None, b"b")
    assert not remote.compare_and_swap("file", b"other", b"b")
    assert remote.compare_and_swap("file", b"a", b"c")
    assert remote.read("file") == b"c"


def test_url_keeps_its_host_and_port(monkeypatch):
    class WebHdfsHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path.startswith("/webhdfs/v1/store/file?") else 404)
            self.end_headers()
            self.wfile.write(b'{"FileStatus": {"type": "FILE", "length": 7}}')

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), WebHdfsHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            assert Directory(f"webhdfs://127.0.0.1:{server.server_port}/store").get_file_size("file") == 7
        finally:
            server.shutdown()


def test_file_url_names_this_host():
    assert str(Directory("file:///a/b")) == str(Directory("file://localhost/a/b")) == "/a/b"
    with pytest.raises(PathGCNError, match="names the host 'other'"):
        Directory("file://other/a/b")


def test_a_record_with_a_missing_field_is_corrupt(tmp_path):
    directory, request = Directory(tmp_path), BuildRequest({"seed": 0}, {}, 1)
    directory.write_record("record.json", request)
    assert directory.read_struct("record.json", BuildRequest) == request
    directory.write_record("record.json", {"given": {}, "sources": {}})
    with pytest.raises(CorruptDataError, match=r"record\.json is corrupt: .*memory"):
        directory.read_struct("record.json", BuildRequest)
