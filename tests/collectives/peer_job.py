"""A job whose last rank meets a fault after all ranks have agreed on a call, and before it has
launched its kernels. So the others wait for it on the GPU."""

import os
import signal
import sys
import time

import numpy as np

import fuser_dist as fuser
from fuser_dist.frontend.session import current_session
from tests.peer_programs import assert_own_part, layer, layer_inputs, through_peers
from tests.support import mesh_of

fault, rows = sys.argv[1], int(sys.argv[2])
os.write(1, f"pid {os.getpid()}\n".encode())
world, spec = fuser.world(), ("x", None) if rows > 1 else None
whole, inputs = layer_inputs(mesh_of(world.size), rows, 256, 128 * world.size, spec)
step = fuser.jit(lambda *given: layer(*given, 0, spec))
with through_peers():
    step(*inputs)
fuser.synchronize()


def meet_fault(_):
    time.sleep(1)
    print("fault at", time.time(), flush=True)
    if fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "raise":
        raise ValueError("planted")
    time.sleep(1000 if fault == "stuck" else 2)


if world.rank == world.size - 1:
    current_session().backend.peers.take_turn = meet_fault
if fault == "stuck":  # only now, since starting a GPU may take longer
    world.watchdog._seconds = 3
result = step(*inputs)
fuser.synchronize()  # the others wait here
assert_own_part(result, layer(*whole, 0, spec, np))
print("result", flush=True)
