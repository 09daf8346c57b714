"""A local Ray that contacts nothing beyond loopback. `make test-ray` runs these tests."""

import importlib.util
import os
import tempfile
from pathlib import Path

import pytest

if importlib.util.find_spec("ray") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    # Read when Ray is imported. Without clusters, Ray takes loopback as its address, and does not
    # find one by opening a socket toward a public DNS server.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Outside the fixture, a call to Ray must fail, and not start a Ray with the defaults.
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"


@pytest.fixture(scope="session", autouse=True)
def running_ray():
    import ray

    from shieldkit_adapters.rllib import local_ray

    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before this file"
    # Not tmp_path, which is too long for the names of Ray's sockets.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
        with local_ray(num_cpus=2, num_gpus=0, object_store_memory=100 * 2**20, _temp_dir=folder):
            assert [node["NodeManagerAddress"] for node in ray.nodes()] in (["127.0.0.1"], ["::1"])
            yield
