"""Sources, stores and runs on a real S3 server, SeaweedFS, on loopback."""

import json
import signal
import sys

import numpy as np
import pandas as pd
import pytest
from support import SMALL, TINY_MODEL, format_flags, wait_until

from pathgcn.pipeline import PathGCNError, Store, preprocess
from pathgcn.trainer import train

pytestmark = pytest.mark.xdist_group("s3")
SECRET = "very-secret-key-1234"
STORE_FLAGS = ["--shard-nodes", 300, "--walks", 6, "--walk-sets", 2, "--json"]
CLIENT = "import s3fs, sys; fs = s3fs.S3FileSystem(); "

# Answers two of every 25 connections with a server error or a disconnect, and forwards the others.
FLAKY_PROXY = """
import http.client, http.server, itertools
request_counter = itertools.count()
class Handler(http.server.BaseHTTPRequestHandler):
    def relay(self):
        body, request_index = self.rfile.read(int(self.headers.get("Content-Length", 0))), next(request_counter) % 25
        self.close_connection = True
        if request_index == 7:
            return print("fault", flush=True)
        if request_index == 16:
            return self.send_error(503)
        server = http.client.HTTPConnection("127.0.0.1", 8333)
        server.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
        reply = server.getresponse()
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(reply.read())
    protocol_version = "HTTP/1.1"
    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay
http.server.ThreadingHTTPServer(("127.0.0.1", 8444), Handler).serve_forever()
"""


@pytest.fixture(scope="module")
def s3(sandboxes, program):
    with sandboxes() as sandbox:
        identity = {
            "name": "tests",
            "credentials": [{"accessKey": "tests", "secretKey": SECRET}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (config := sandbox.home / "s3.json").write_text(json.dumps({"identities": [identity]}))
        sandbox.start(
            program("weed"),
            "server",
            "-s3",
            f"-s3.config={config}",
            f"-dir={sandbox.home}",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-volume.max=100",
            "-master.volumeSizeLimitMB=32",
            cwd=sandbox.home,
        )
        sandbox.env |= {
            "AWS_ACCESS_KEY_ID": "tests",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": "http://127.0.0.1:8333",
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        sandbox.await_port(8333)
        probe_script = CLIENT + "fs.exists('bucket') or fs.mkdir('bucket'); fs.pipe('bucket/ready', b'x' * 99999)"
        wait_until(lambda: sandbox.run(sys.executable, "-c", probe_script, check=False).returncode == 0)
        yield sandbox


def glob_objects(s3, pattern):
    return s3.python(CLIENT + "print(*fs.glob(sys.argv[1]))", pattern).split()


def test_jobs_recover_from_a_kill_and_corruption(s3, store, tmp_path):
    assert s3.cli("preprocess", SMALL, "--out", "s3://bucket/store", *STORE_FLAGS)["digest"] == Store.open(store).digest
    corrupt_path = glob_objects(s3, "bucket/store/walks-*/00002/walks/c/0/0/0")[0]
    s3.python(CLIENT + "fs.pipe(sys.argv[1], b'junk')", corrupt_path)
    assert corrupt_path in s3.cli("info", "s3://bucket/store", "--verify", fails=True)
    s3.cli("preprocess", SMALL, "--out", "s3://bucket/store", *STORE_FLAGS)

    options = TINY_MODEL | {"epochs": 10**6, "patience": 0, "checkpoint_seconds": 0.2}  # It cannot finish first.
    argv = ["train", "s3://bucket/store", "--out", "s3://bucket/run"]
    process = s3.start("pathgcn", *argv, *format_flags(options))
    wait_until(lambda: glob_objects(s3, "bucket/run/checkpoints/*"), pause=0.5)
    s3.kill(process)
    assert process.returncode == -signal.SIGKILL and glob_objects(s3, "bucket/run/.lock")
    options["epochs"] = s3.cli("info", "s3://bucket/run", "--json")["epochs"] + 10
    expected = train(store, tmp_path / "run", **options)
    assert s3.cli(*argv, *format_flags(options), "--json")["digest"] == expected["digest"]
    assert s3.cli("predict", "s3://bucket/run", "--out", "s3://bucket/out.csv", "--json")["rows"] == 1500
    contents = s3.python(CLIENT + "print(fs.cat(fs.find('bucket/run') + ['bucket/store/manifest.json']))")
    assert "pathgcn-run" in contents and SECRET not in contents + process.log.read_text()


def test_a_live_job_keeps_its_lease(s3):
    script = """
import time
from pathgcn.pipeline.common.locks import acquire_lock
from pathgcn.pipeline.common.storage import Directory
with acquire_lock(Directory('s3://bucket/busy')):
    time.sleep(200)
"""
    process = s3.start(sys.executable, "-c", script)
    wait_until(lambda: glob_objects(s3, "bucket/busy/.lock"))
    assert "Another job is writing" in s3.cli("preprocess", SMALL, "--out", "s3://bucket/busy", fails=True)
    s3.kill(process)


def test_a_job_that_lost_its_lease_raises_and_keeps_the_new_lease(s3):
    script = """
from pathgcn.pipeline.common.locks import acquire_lock
from pathgcn.pipeline.common.storage import Directory
with acquire_lock(directory := Directory('s3://bucket/taken')) as check_lock:
    check_lock()
    print('acquired')
    directory.write('.lock', b'another job')
    check_lock()
"""
    result = s3.run(sys.executable, "-c", script, check=False)
    assert result.stdout == "acquired\n" and "Another job has taken over" in result.stderr
    assert glob_objects(s3, "bucket/taken/.lock")


@pytest.mark.parametrize("initial", [None, b"expired lease"])
def test_compare_and_swap_rejects_a_write_between_its_read_and_its_write(s3, initial):
    script = f"""
from pathgcn.pipeline.common.storage import Directory

class RacingDirectory(Directory):
    def try_read(self, name):
        content = super().try_read(name)
        if content == initial:
            self.write(name, b'winner')
        return content

initial = {initial!r}
directory = RacingDirectory('s3://bucket/race-{bool(initial)}')
if initial:
    directory.write('file', initial)
assert not directory.compare_and_swap('file', initial, b'loser')
assert directory.read('file') == b'winner'
assert directory.compare_and_swap('file', b'winner', b'next')
"""
    s3.python(script)


def test_transient_faults_are_retried(s3, tmp_path):
    proxy = s3.start(sys.executable, "-c", FLAKY_PROXY)
    s3.await_port(8444)
    result = s3.cli(
        "preprocess",
        "synthetic:nodes=99",
        "--out",
        "s3://bucket/flaky",
        "--walk-sets",
        1,
        "--json",
        env={"AWS_ENDPOINT_URL": "http://127.0.0.1:8444"},
    )
    assert result["digest"] == preprocess("synthetic:nodes=99", tmp_path, walk_sets=1)["digest"]
    assert "fault" in proxy.log.read_text()


def test_wrong_credentials_give_a_message(s3):
    message = s3.cli(
        "preprocess", SMALL, "--out", "s3://bucket/denied", env={"AWS_SECRET_ACCESS_KEY": "wrong-key"}, fails=True
    )
    assert "s3://bucket/denied" in message and "wrong-key" not in message


@pytest.mark.parametrize("password", [SECRET, f"with/{SECRET}"])
def test_rejects_credentials_in_a_url_without_printing_them(password):
    with pytest.raises(PathGCNError, match="may not hold credentials") as caught:
        Store.open(f"s3://tests:{password}@bucket/store")
    assert SECRET not in str(caught.value)


# Calls `preprocess` for each of a JSON list of arguments, and prints each store's digest or the error.
PREPROCESS_SCRIPT = """
import json, sys
from pathgcn.pipeline import PathGCNError, preprocess
for arguments in json.loads(sys.argv[1]):
    try:
        print(preprocess(**arguments, walks=2, walk_sets=1)["digest"])
    except (PathGCNError, OSError) as error:
        print(error)
"""


def preprocess_all(s3, *calls):
    return s3.python(PREPROCESS_SCRIPT, json.dumps(calls, default=str)).splitlines()


@pytest.fixture(scope="module")
def tables(s3, tmp_path_factory):
    """The local original of `s3://bucket/tables`."""
    root, ids = tmp_path_factory.mktemp("tables"), np.arange(40)
    edges = pd.DataFrame({"source": ids, "target": (ids + 1) % 40})
    nodes = pd.DataFrame({"id": ids, "label": ids % 3, "score": np.sin(ids)})
    files = {
        "graph/edges/part-0.csv": edges[:20].to_csv(index=False),
        "graph/edges/part-1.csv": edges[20:].to_csv(index=False),
        "graph/edges/part-2.csv": "",
        "graph/edges/_SUCCESS": "",
        "graph/people/part-0.csv": nodes[:20].to_csv(index=False),
        "graph/people/part-1.csv": nodes[20:].to_csv(index=False),
        "single/edges [1].csv": edges.to_csv(index=False),
        "tu/toy_A.txt": "1, 2\n2, 1\n3, 4\n4, 3\n",
        "tu/toy_graph_indicator.txt": "1\n1\n2\n2\n",
        "delta/part-0.csv": edges.to_csv(index=False),
        "delta/_delta_log/0.json": "{}",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    nodes.to_parquet(root / "single/nodes.parquet")
    np.save(root / "single/x.npy", np.cos(ids))
    paths = [path.relative_to(root) for path in root.rglob("*") if path.is_file()]
    upload = "[fs.pipe_file(f'bucket/tables/{n}', open(f'{sys.argv[1]}/{n}', 'rb').read()) for n in sys.argv[2:]]"
    s3.python(CLIENT + upload, root, *paths)
    return root


def test_sources_at_urls_equal_local_ones(s3, tables, tmp_path):
    cases = [
        {"source": "single/edges [1].csv", "nodes": "single/nodes.parquet", "features": "single/x.npy"},
        {"source": "graph/", "nodes": "graph/people"},
        {"source": "tu"},
    ]
    expected, calls = [], []
    for number, case in enumerate(cases):
        paths = {name: tables / key for name, key in case.items()}
        expected.append(preprocess(out=tmp_path / f"local-{number}", **paths, walks=2, walk_sets=1)["digest"])
        urls = {name: f"s3://bucket/tables/{key}" for name, key in case.items()}
        calls.append(urls | {"out": f"s3://bucket/tables/tu/store-{number}", "scratch": tmp_path / "scratch"})
    assert preprocess_all(s3, *calls, calls[0]) == [*expected, expected[0]]
    assert not list((tmp_path / "scratch").iterdir())
    script = """
from pathgcn.pipeline.common.storage import Directory
from pathgcn.pipeline.sources.remote_inputs import RemoteInput
print(*RemoteInput.open(Directory('s3://bucket/tables/tu'), ()).files)
"""
    assert s3.python(script).split() == ["toy_A.txt", "toy_graph_indicator.txt"]


def test_source_errors_name_the_url_and_leave_no_files(s3, tables, tmp_path):
    root = "s3://bucket/tables"
    cases = {
        f"{root}/absent.csv does not exist": {"source": f"{root}/absent.csv"},
        f"{root}/sing does not exist": {"source": f"{root}/sing"},
        "s3://no-bucket/edges.csv does not exist": {"source": "s3://no-bucket/edges.csv"},
        f"{root}/delta is a table in the Delta Lake format": {"source": f"{root}/delta"},
        f"{root}/single/nodes.parquet has no column 'absent'": {"source": f"{root}/single", "label": "absent"},
        f"--features {root}/single is not a file": {"source": f"{root}/graph", "features": f"{root}/single"},
        "A URL may not hold credentials": {"source": f"{root}/tu", "nodes": f"{root}/a.csv?signature={SECRET}"},
        "An input cannot be at an HTTP URL": {"source": f"http://{SECRET}@127.0.0.1:8333/bucket/ready"},
    }
    messages = preprocess_all(s3, *(case | {"out": tmp_path / "store"} for case in cases.values()))
    for message, expected in zip(messages, cases, strict=True):
        assert message.startswith(expected) and SECRET not in message
    argv = ["preprocess", f"{root}/single", "--out", tmp_path / "store"]
    message = s3.cli(*argv, env={"AWS_SECRET_ACCESS_KEY": "wrong-key"}, fails=True)
    assert f"{root}/single refused access" in message and "wrong-key" not in message
    assert not list(tmp_path.iterdir())


def test_download_resumes_after_a_kill_unless_the_object_changed(s3, tmp_path):
    script = """
import os, sys, s3fs
from pathgcn.pipeline import PathGCNError, preprocess
from pathgcn.pipeline.common.storage import Directory
from pathgcn.pipeline.sources import remote_inputs

out, action, version = sys.argv[1:]
def upload(version):
    text = "source,target\\n" + "".join(f"{n},{(n + int(version)) % 90 + 10}\\n" for n in range(10, 100))
    s3fs.S3FileSystem().pipe_file("bucket/resumed/edges.csv", text.encode())

def read_range(self, name, start, stop, original=Directory.read_range):
    print(start, flush=True)
    if start == 300 and action == "kill":
        os.kill(os.getpid(), 9)
    if start == 300 and action == "change":
        upload(7)
    return original(self, name, start, stop)

upload(version)
Directory.read_range, remote_inputs._RANGE_BYTES, remote_inputs._CONCURRENT_REQUESTS = read_range, 100, 1
try:
    print(preprocess("s3://bucket/resumed/edges.csv", out, walks=2, walk_sets=1)["digest"])
except PathGCNError as error:
    print(error)
"""

    def run_script(action, version):
        return s3.run(sys.executable, "-c", script, tmp_path / "store", action, version, check=False).stdout.split("\n")

    assert run_script("kill", 1) == ["0", "100", "200", "300", ""]
    assert run_script("kill", 2) == ["0", "100", "200", "300", ""]  # The object has the same size and other content.
    *offsets, digest, _ = run_script("finish", 2)
    ids = np.arange(10, 100)
    edges = pd.DataFrame({"source": ids, "target": (ids + 2) % 90 + 10})
    assert offsets == ["300", "400", "500"]
    assert digest == preprocess(edges, tmp_path / "expected", walks=2, walk_sets=1)["digest"]
    assert "s3://bucket/resumed/edges.csv changed during its download" in run_script("change", 2)[-2]
    assert not (tmp_path / "store/.work").exists()
