"""Run a command and measure its time, memory and disk use."""

import contextlib
import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

PATHGCN_COMMAND = [sys.executable, "-P", "-m", "pathgcn.cli"]


def read_resident_bytes(process):
    """Anonymous plus shared memory of a process and its descendants. File pages are excluded: they can be evicted."""
    total = 0
    with contextlib.suppress(psutil.Error, OSError):
        for member in (process, *process.children(recursive=True)):
            lines = Path(f"/proc/{member.pid}/status").read_text().splitlines()
            total += sum(int(line.split()[1]) << 10 for line in lines if line.startswith(("RssAnon", "RssShmem")))
    return total


def read_other_disk_bytes(directory):
    """The used space of the file system of `directory`, without that directory."""
    return shutil.disk_usage(directory).used - sum(path.lstat().st_blocks * 512 for path in directory.rglob("*"))


def read_input_bytes():
    """The bytes that finished child processes have read from disk, excluding page cache hits."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock * 512


def measure_process(*command, disk_directory=None):
    """The command's JSON result, with its `wall` seconds, `peak` GiB, `read_bytes` and stderr `messages`.

    `peak_disk_bytes` is the peak size of `disk_directory`: its initial size plus the growth of its file system, which
    includes deleted files that are still mapped, and what other processes write.
    """
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        other_disk_bytes = read_other_disk_bytes(disk_directory) if disk_directory else 0
        start, peak_bytes = time.perf_counter(), 0
        initial_read_bytes, peak_disk_bytes = read_input_bytes(), 0
        process = psutil.Popen(list(map(str, command)), stdout=stdout, stderr=stderr, stdin=subprocess.DEVNULL)
        while process.poll() is None:
            peak_bytes = max(peak_bytes, read_resident_bytes(process))
            if disk_directory:
                peak_disk_bytes = max(peak_disk_bytes, shutil.disk_usage(disk_directory).used - other_disk_bytes)
            time.sleep(0.05)
        wall_seconds = time.perf_counter() - start
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise SystemExit(f"{stderr.read()}The command exited with status {process.returncode}.")
        return json.load(stdout) | {
            "wall": wall_seconds,
            "peak": peak_bytes / 2**30,
            "peak_disk_bytes": peak_disk_bytes,
            "read_bytes": read_input_bytes() - initial_read_bytes,
            "messages": stderr.read(),
        }


def measure_pathgcn(*argv, disk_directory=None):
    return measure_process(*PATHGCN_COMMAND, *argv, "--json", disk_directory=disk_directory)


def load_or_measure(cache_path, *argv, disk_directory=None):
    """`measure_pathgcn`, with its result cached at `cache_path` so that a benchmark can resume."""
    if not cache_path.exists():
        result = measure_pathgcn(*argv, disk_directory=disk_directory)
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        cache_path.write_text(json.dumps(result))
    return json.loads(cache_path.read_text())
