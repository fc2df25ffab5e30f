"""A job of three ranks in which the last one meets the fault that the argument names."""

import os
import signal
import subprocess
import sys
import time

import numpy as np

import fuser_dist as fuser
from fuser_dist import ops

fault = sys.argv[1]
os.write(1, f"pid {os.getpid()}\n".encode())


def meets(name):
    return fault == name and fuser.world().rank == 2


def may_raise(when):
    if meets(f"raise {when}"):
        raise ValueError("planted")


def poll():
    may_raise("in a poll")


@fuser.jit
def total(x):
    may_raise("while compiling")
    if meets("late"):
        time.sleep(1)
    return ops.sum(x)


may_raise("first")
if meets("exit first"):
    sys.exit(0)
if meets("stuck first"):
    time.sleep(1000)

world = fuser.world()
if meets("raise while NCCL starts") or meets("stuck while NCCL starts"):
    from fuser_dist.runtime.cuda.transports import Nccl

    def connect(*_):
        may_raise("while NCCL starts")
        time.sleep(1000)

    Nccl.connect = connect
x = fuser.shard(np.arange(6.0), fuser.DeviceMesh([0, 1, 2]), ("x",))
assert total(x).item() == 15

may_raise("between calls")
if meets("exit"):
    sys.exit(int(sys.argv[2]))
if meets("killed"):
    os.kill(os.getpid(), signal.SIGKILL)
if meets("vanish"):
    os._exit(int(sys.argv[2]))
if meets("frozen"):
    os.kill(os.getpid(), signal.SIGSTOP)
if meets("stuck") or meets("interrupted"):
    print("asleep", flush=True)
    time.sleep(1000)  # stuck here
if meets("late"):
    time.sleep(1)
    child = [sys.executable, "-c", "import fuser_dist; assert fuser_dist.world().size == 1"]
    subprocess.run(child, check=True)
if fault in ("raise in a poll", "stuck in a library"):
    world.watch(poll)
    with world.waiting("a library"):
        time.sleep(1000)
if meets("caught in a call"):
    world.network.exchange = lambda *_: sys.exit("planted")
if fault == "disagree":
    y = fuser.shard(np.arange(9.0), x.mesh, ("x",))
    total(y)
    x = y if world.rank == 2 else x

print("result", total(x).item(), flush=True)  # the others wait here

if fault == "finalize":
    from mpi4py import MPI

    MPI.Finalize()
    time.sleep(0.3)
if fault == "all vanish":
    os._exit(0)
if meets("outlast"):
    time.sleep(float(os.environ["FUSER_DIST_TIMEOUT"]) + 2)
    print("saved", flush=True)
