"""Two network namespaces that are linked by a veth pair, each with a host name and a hosts file."""

import contextlib

HOST_ADDRESSES = ("10.9.0.1", "10.9.0.2")


@contextlib.contextmanager
def open_two_hosts(sandboxes):
    """Yield two sandboxes, whose interface `eth0` has the address in `HOST_ADDRESSES`."""
    with sandboxes() as first, sandboxes(first) as second:
        first.run("ip", "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", second.holder.pid)
        for host, address in zip((first, second), HOST_ADDRESSES, strict=True):
            host.run("sh", "-c", f"ip address add {address}/24 dev eth0 && ip link set eth0 up")
            del host.env["GLOO_SOCKET_IFNAME"]
        yield first, second


def start_on_host(host, host_name, hosts_entries, *command, **options):
    """Start `command` with this host name, and with `hosts_entries` in /etc/hosts."""
    hosts_file = host.home / "hosts"
    hosts_file.write_text("\n".join(["127.0.0.1 localhost", *hosts_entries, ""]))
    setup = f'hostname {host_name} && mount --bind "$0" /etc/hosts && exec "$@"'
    return host.start("unshare", "--mount", "--uts", "sh", "-c", setup, hosts_file, *command, **options)
