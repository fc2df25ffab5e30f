"""A job on two hosts: network namespaces with one cable between them, and no other way out."""

import json
import os
import re
import shutil
import subprocess

import pytest

from tests.collectives.launchers import each_launcher

ADDRESSES = ("10.77.0.1", "10.77.0.2")
PROGRAM = """
import os, socket
import numpy as np
import fuser_dist as fuser

world, data = fuser.world(), np.arange(1e6).reshape(4, -1)
x = fuser.shard(data, fuser.DeviceMesh(range(4)), ("x", None))
assert np.array_equal(fuser.jit(lambda x: fuser.ops.sum(x, axis=0))(x).gather(), data.sum(0))
place = world.rank, socket.gethostname(), world.local_rank, world.local_size
os.write(1, "rank {} on {} is {} of {}\\n".format(*place).encode())
"""
# In the place of ssh. Options come first, then the address, then the command.
SHELL = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=${1##*.}
shift
exec ip netns exec PREFIX$host unshare --uts sh -c "hostname host$host; $*"
"""


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def hosts(tmp_path):
    """The first host's namespace, and the program that runs a command on either host."""
    prefix, made = f"fuser{os.getpid()}-", []
    try:
        try:
            for n in "12":
                ip("netns", "add", prefix + n)
                made.append(prefix + n)
            peer = ["peer", "name", "cable", "netns", made[1]]
            ip("-n", made[0], "link", "add", "cable", "type", "veth", *peer)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2 and the right to make network namespaces")
        for name, address in zip(made, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for device in ("lo", "cable"):
                ip("-n", name, "link", "set", device, "up")
        shell = tmp_path / "shell"
        shell.write_text(SHELL.replace("PREFIX", prefix))
        shell.chmod(0o755)
        yield made[0], shell
    finally:
        for name in made:
            ip("netns", "delete", name)


@each_launcher
def test_a_job_runs_across_two_hosts(launcher, hosts, tmp_path):
    first, shell = hosts
    slots = f"{ADDRESSES[0]}:3,{ADDRESSES[1]}:1"
    options = {
        "mpich": ["-launcher", "ssh", "-launcher-exec", shell, "-iface", "cable", "-hosts", slots],
        "openmpi": ["--mca", "plm_rsh_agent", shell, "--bind-to", "none", "--host", slots],
    }[launcher.name]
    named = ["unshare", "--uts", "sh", "-c", 'hostname host1; exec "$@"', "sh"]
    status, output = launcher.run(
        *(4, "-c", PROGRAM),
        options=options,
        prefix=[shutil.which("ip"), "netns", "exec", first, *named],
        UCX_TLS="tcp,self",  # or it would find that the hosts share memory
    )
    assert status == 0, output
    assert sorted(re.findall("rank .* of .", output)) == [
        "rank 0 on host1 is 0 of 3",
        "rank 1 on host1 is 1 of 3",
        "rank 2 on host1 is 2 of 3",
        "rank 3 on host2 is 0 of 1",
    ]
    (cable,) = json.loads(ip("-n", first, "-json", "-statistics", "link", "show", "cable"))
    assert cable["stats64"]["rx"]["bytes"] > 2e6
