"""The program of a rank that `supervisor.py` starts, and the files through which the two communicate."""

import os
import pickle
import select
import signal
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from pathgcn.pipeline.common.errors import Interrupted, PathGCNError
from pathgcn.trainer.distributed.rank import RankOutcome, RankRequest, configure_rank_process, run_rank

HEARTBEAT_SECONDS = 1


@dataclass(frozen=True)
class ControlDirectory:
    """Only its owner has access to it, so its pickles are trusted."""

    path: Path

    @property
    def rendezvous(self) -> str:
        return f"file://{self.path / 'rendezvous'}"

    def get_heartbeat_path(self, rank: int) -> Path:
        return self.path / f"{rank}.heartbeat"

    def write_request(self, request: RankRequest) -> None:
        (self.path / "request").write_bytes(pickle.dumps(request))

    def read_request(self) -> RankRequest:
        request: RankRequest = pickle.loads((self.path / "request").read_bytes())
        return request

    def write_outcome(self, rank: int, outcome: RankOutcome) -> None:
        partial_path = self.path / f"{rank}.partial"
        partial_path.write_bytes(pickle.dumps(outcome))
        partial_path.replace(self.path / f"{rank}.outcome")

    def read_outcome(self, rank: int) -> RankOutcome | None:
        path = self.path / f"{rank}.outcome"
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def read_outcomes(self, rank_count: int) -> list[RankOutcome]:
        """The outcomes that have been written."""
        return [outcome for rank in range(rank_count) if (outcome := self.read_outcome(rank))]


def _send_heartbeats(path: Path) -> None:
    """Touch `path` until standard input closes, which means that the supervisor has exited; then exit too."""
    while not select.select([sys.stdin], [], [], HEARTBEAT_SECONDS)[0]:
        path.touch()
    os._exit(1)


def _run_and_capture(request: RankRequest, rendezvous: str, rank: int) -> RankOutcome:
    try:
        result = run_rank(request, rendezvous)
        return RankOutcome(time.time(), result=result)
    except Interrupted as interruption:
        return RankOutcome(time.time(), signal_number=interruption.signal_number)
    except KeyboardInterrupt:
        return RankOutcome(time.time(), signal_number=signal.SIGINT)
    except (PathGCNError, OSError, MemoryError) as error:
        message = str(error) or "A rank ran out of memory. Lower --memory."
        return RankOutcome(time.time(), error=message, is_connection_error=isinstance(error, ConnectionError))
    except Exception:
        return RankOutcome(time.time(), error=f"Rank {rank} failed:\n{traceback.format_exc()}")


def main(directory: ControlDirectory) -> None:
    rank = int(os.environ["RANK"])
    threading.Thread(target=_send_heartbeats, args=[directory.get_heartbeat_path(rank)], daemon=True).start()
    request = directory.read_request()
    configure_rank_process(request)
    outcome = _run_and_capture(request, directory.rendezvous, rank)
    directory.write_outcome(rank, outcome)
    sys.stderr.flush()
    os._exit(1 if outcome.result is None else 0)  # A broken process group can hang the interpreter's shutdown.


if __name__ == "__main__":
    main(ControlDirectory(Path(sys.argv[1])))
