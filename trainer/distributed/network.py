"""Select the network interface of Gloo and NCCL.

By default Gloo advertises the address of the host name, which is 127.0.1.1 on Debian and Ubuntu, and NCCL may select
a bridge that other hosts cannot reach.
"""

import ipaddress
import os
import re
import socket
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    from torch.distributed import Store

_LOOPBACK_ADDRESS = "127.0.0.1"


def _has_nccl_file_setting() -> bool:
    """Whether NCCL's configuration files name an interface. An environment variable would override them."""
    paths = [os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"]
    contents = [Path(path).read_bytes() for path in paths if os.access(path, os.R_OK)]
    return any(re.search(rb"^NCCL_SOCKET_IFNAME=", content, re.MULTILINE) for content in contents)


def select_interface(local_address: str) -> None:
    """Use the interface that has `local_address`, for each backend whose interface the user has not set."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == local_address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            if not _has_nccl_file_setting():
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # Without `=`, NCCL matches a prefix.
            return


def find_source_address(host: str) -> str:
    """This host's address on the route to `host`, or the loopback address if there is no route."""
    for family, socket_type, _, _, destination in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, socket_type) as probe:
                probe.connect(destination)  # Connecting a UDP socket sends no packet.
                return str(probe.getsockname()[0])
        except OSError:
            continue
    return _LOOPBACK_ADDRESS


def _negotiate_local_address(store: "Store", rank: int, size: int) -> str:
    """The address on the route to `MASTER_ADDR`. On that host, it is the one on the route to a remote rank."""
    keys = [f"pathgcn/address/{index}" for index in range(size)]
    address = find_source_address(os.environ["MASTER_ADDR"])
    store.set(keys[rank], address)
    if not ipaddress.ip_address(address).is_loopback:
        return address
    for key in keys:
        peer_address = store.get(key).decode()
        if not ipaddress.ip_address(peer_address).is_loopback:
            return find_source_address(peer_address)
    return _LOOPBACK_ADDRESS


def join_rendezvous(url: str, rank: int, size: int, local_size: int, timeout: timedelta) -> "Store":
    """Return the store for `torch.distributed.init_process_group`, after selecting this rank's interface."""
    from torch.distributed import rendezvous

    store: Store = next(rendezvous(url, rank, size, timeout=timeout))[0]
    store.set_timeout(timeout)
    select_interface(_LOOPBACK_ADDRESS if local_size == size else _negotiate_local_address(store, rank, size))
    return store
