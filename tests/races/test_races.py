"""The device headers order all accesses across ranks, and need each of their waits and releases."""

import re
import subprocess
from functools import cache
from pathlib import Path

import pytest

from fuser_dist.codegen.printer import header
from tests import emulation

SHAPE = "-DRANKS=3", "-DBLOCKS=2", "-DTHREADS=96", f"-DRANK_BYTES={8 << 20}"
LAYOUT = """
constexpr int COUNTS_START = (2 << 20) - 4096, MAILBOXES_START = 2 << 20, WINDOW_START = 4 << 20;
constexpr int SEATS = 4, SLOT_PARCELS = 256;
"""
MEETINGS = [
    f"{routine} {how}"
    for routine in ("allreduce", "allgather", "reduce_scatter")
    for how in ("product", "staged", "alone")
]
SCENES = {
    "meeting": MEETINGS,
    "routed": ["allgather routed staged", "reduce_scatter routed"],
    "mailbox": ["one shot"],
}
# What can be taken out of a line, and how. `pace` only emulates links.
REMOVABLE = {
    r"\b(?=(wait_until\((?!.*clock_ns)|release_to_peers\(|release_count\())": "if (KEPT({})) ",
    r"(?<=await\()(OFFERED|SUMMED|DONE), ": r"\1, KEPT({}) && ",
    r"exchange % 2 \*": "KEPT({}) * exchange % 2 *",  # the second mailbox
}
WEAKER = {
    "release_to_peers": "fence.acq_rel.gpu",
    "set_flag": "st.relaxed.gpu",
    "acquire_flag": "ld.relaxed.sys",
    "count_up": "atom.relaxed.gpu",
    "release_count": "red.relaxed.gpu",
    "acquire_count": "ld.relaxed.gpu",
    "send": "st.relaxed.gpu",
    "look_at": "ld.relaxed.gpu",
}


def with_switches(name):
    """A header in which the command line can take out each wait and release, and their names."""
    lines, switches = [], []
    for number, line in enumerate(header(name).splitlines(), 1):
        for pattern, replacement in REMOVABLE.items():
            if re.search(pattern, line.partition("//")[0]):
                switches.append(f"{name}.cuh:{number}")
                line = re.sub(pattern, replacement.format(f'"{switches[-1]}"'), line)
        lines.append(line)
    return "\n".join(lines) + "\n", switches


@cache
def program():
    own = {path.name: path.read_text() for path in Path(__file__).parent.glob("*.[ch]*")}
    instructions = r'DEVICE \w+ (\w+)\([^{]*\{[^}"]*asm volatile\("([\w.]+)'
    found = re.findall(instructions, header("peers") + header("mailbox"))
    source = [
        emulation.read("host.h"),
        *(f'#define PTX_{name} "{ptx}"\n' for name, ptx in found),
        own["instructions.h"],
        *map(header, ("device", "packs", "math", "peers")),
        LAYOUT,
        *(with_switches(name)[0].replace("RANKS", "MEMBERS") for name in SCENES),
        own["scenes.cu"],
    ]
    hooks = "-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"
    kernels = emulation.built("".join(source), *SHAPE, *hooks, "-c")
    return emulation.built(own["machine.cpp"], *SHAPE, "-O2", "-ftree-vectorize", kernels)


def fault(scene, seed, *changes):
    command = [program(), f"scene={scene}", f"seed={seed}", *changes]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert bool(done.returncode) == bool(done.stdout), done
    return done.stdout


def is_noticed(change, scenes):
    return any(fault(scene, seed, change) for seed in range(4) for scene in scenes)


@pytest.mark.parametrize("scene", [scene for own in SCENES.values() for scene in own])
def test_nothing_races(scene):
    assert not fault(scene, 0) + fault(scene, 1)


@pytest.mark.parametrize("line", [line for name in SCENES for line in with_switches(name)[1]])
def test_each_wait_and_release_is_missed(line):
    assert is_noticed(f"{line}=", SCENES[line.partition(".")[0]])


@pytest.mark.parametrize("name", WEAKER)
def test_each_weaker_order_or_scope_is_noticed(name):
    assert is_noticed(f"{name}={WEAKER[name]}", ["one shot", *MEETINGS])
