import sys

SCRIPT = """
import ray
from pathgcn.pipeline.common.ray_cluster import connect_ray

ray.util.get_node_ip_address = lambda: "192.0.2.1"
ray.init = None
with connect_ray("local"):
    pass
"""


def test_rejects_a_private_ray_that_would_listen_beyond_loopback(sandbox):
    result = sandbox.run(sys.executable, "-P", "-c", SCRIPT, check=False)
    assert "PathGCNError: Ray was imported before pathgcn could confine it" in result.stderr
