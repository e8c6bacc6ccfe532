"""A Ray cluster on loopback that serves many launches. Starting Ray is a third of a short run's work."""

import secrets
import subprocess
import sys
from contextlib import contextmanager

from retain_grpo.cpu.launch import supervised

_SERVE = """
import signal
from ray.cluster_utils import Cluster

cluster = Cluster()
for _ in range({nodes}):
    cluster.add_node(num_cpus=16, num_gpus={slots}, object_store_memory=3 * 10**8, include_dashboard=False)
print("ready at", cluster.address)
signal.pause()
"""
# Ray would start workers in advance, which do not come from the launcher's fork server and so are never used.
_NO_SPARE_WORKERS = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
_RAY_INIT = "ray_kwargs.ray_init"


class ClusterLauncher:
    """A `QuickLauncher` whose runs join a cluster. Each still gets new workers, which end with it."""

    def __init__(self, launcher, address, token):
        self._launcher = launcher
        self._address = address
        self._token = token

    @classmethod
    @contextmanager
    def started(cls, launcher, nodes, slots):
        """`slots` is the number of ranks that a node can hold."""
        token = {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        command = [sys.executable, "-c", _SERVE.format(nodes=nodes, slots=slots)]
        environment = launcher.environment | _NO_SPARE_WORKERS | token
        with supervised(command, environment, stdout=subprocess.PIPE, cwd=environment["TMPDIR"]) as cluster:
            address = next(line.split()[-1] for line in cluster.stdout if line.startswith("ready at"))
            assert address.startswith("127.0.0.1:")
            yield cls(launcher, address, token)

    def main_ppo(self, overrides, log, **variables):
        # Workers inherit the cluster's environment, and not the run's.
        for_workers = [f'++{_RAY_INIT}.runtime_env.env_vars.{name}="{value}"' for name, value in variables.items()]
        no_resources = [f"{_RAY_INIT}.{name}=null" for name in ("num_cpus", "num_gpus", "object_store_memory")]
        joining = [f"{_RAY_INIT}.address={self._address}", *no_resources, *for_workers]
        return self._launcher.main_ppo([*overrides, *joining], log, **variables, **self._token)
