"""The network interface of Gloo and NCCL."""

import os
import sys

import pytest
from two_hosts import HOST_ADDRESSES, open_two_hosts, start_on_host

from pathgcn.pipeline.common.ray_cluster import override_environment
from pathgcn.trainer.distributed.network import select_interface

VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
RANK_SCRIPT = """
import os
from pathgcn.trainer.config import Compute
from pathgcn.trainer.distributed.world import init_process_group

with init_process_group(Compute(device="cpu", timeout=60)) as world:
    print(world.all_gather(os.environ["GLOO_SOCKET_IFNAME"] + os.environ["NCCL_SOCKET_IFNAME"]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface has another name")
@pytest.mark.parametrize(
    ("environment", "nccl_file", "expected"),
    [
        ({}, "", ["lo", "=lo"]),
        ({"GLOO_SOCKET_IFNAME": "ib0"}, "", ["ib0", "=lo"]),
        ({"NCCL_SOCKET_IFNAME": "^docker"}, "", ["lo", "^docker"]),
        ({}, "NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME=ib0\n", ["lo", None]),
    ],
)
def test_user_settings_are_kept(tmp_path, environment, nccl_file, expected):
    (tmp_path / "nccl.conf").write_text(nccl_file)
    with override_environment(dict.fromkeys(VARIABLES) | environment | {"NCCL_CONF_FILE": str(tmp_path / "nccl.conf")}):
        select_interface("127.0.0.1")
        assert [os.environ.get(name) for name in VARIABLES] == expected


def test_ranks_connect_although_host_names_resolve_to_loopback(sandboxes):
    with open_two_hosts(sandboxes) as hosts:
        ranks = []
        for rank, host in enumerate(hosts):
            entries = [f"127.0.1.1 host{rank}", f"{HOST_ADDRESSES[1 - rank]} host{1 - rank}"]
            variables = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "host0", "MASTER_PORT": "29500"}
            command = [sys.executable, "-P", "-c", RANK_SCRIPT]
            ranks.append(start_on_host(host, f"host{rank}", entries, *command, env=variables))
        for process in ranks:
            assert process.wait(120) == 0, process.log.read_text()
            assert "['eth0=eth0', 'eth0=eth0']" in process.log.read_text()
