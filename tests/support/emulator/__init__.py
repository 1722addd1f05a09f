"""A device that compiles the real kernel source for the CPU and runs it on host memory."""

import ctypes
import fcntl
import functools
import hashlib
import importlib.resources
import os
import struct
import subprocess
import threading
from pathlib import Path

from cupy_rmsnorm._plan.source import KERNELS, source

HERE = Path(__file__).parent
CACHE = HERE.parents[2] / "build" / "emulator"
FLAGS = ("-std=c++17", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-pipe", "-w")
LEAN = ("-fno-exceptions", "-fno-asynchronous-unwind-tables", "-fno-rtti", "-nostdlib")  # no kernel needs those
# Fibers switch stacks behind the sanitizer's back, so it checks the heap alone.
SANITIZING_GCC = ("g++", "-fsanitize=address", "--param=asan-stack=0", "-fno-gnu-unique")
_one_at_a_time = threading.Lock()


def _clang():
    """The one in the ziglang package. It builds a variant in a third of g++'s time, and the tests build thousands."""
    return str(importlib.resources.files("ziglang") / "zig"), "clang"


def _build(text, *command):
    library = CACHE / f"{hashlib.sha256(repr((text, FLAGS, command[1:])).encode()).hexdigest()[:32]}.so"
    if library.exists():
        return str(library)
    CACHE.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the ranks of a distributed test all want the same variant at once
        if not library.exists():
            unfinished = library.with_suffix(".part")
            command = [*command, *FLAGS, "-x", "c++", "-", "-o", unfinished]
            environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
            done = subprocess.run(command, input=text, text=True, capture_output=True, env=environment)
            if done.returncode:
                raise RuntimeError(done.stderr[:4000])
            unfinished.replace(library)
    return str(library)


@functools.cache
def _launcher():
    text = (
        (HERE / "scheduler.cpp")
        .read_text("utf-8")
        .replace('#include "scheduler.h"', (HERE / "scheduler.h").read_text("utf-8"))
    )
    launch = ctypes.CDLL(_build(text, "g++", "-O2"), ctypes.RTLD_GLOBAL).emulate_launch
    launch.restype = ctypes.c_char_p
    return launch


@functools.cache
def _entry(variant, command, edits):
    ours = ("device/intrinsics.cuh", "scheduler.h")
    replacements = {name: (HERE / Path(name).name).read_text("utf-8") for name in ours}
    for name, old, new in edits:
        text = (KERNELS / name).read_text("utf-8")
        assert old in text, f"{name} no longer has {old!r}"
        replacements[name] = text.replace(old, new)
    _launcher()
    return getattr(ctypes.CDLL(_build(source(variant, replacements), *command)), variant.entry)


class Emulator:
    """`seed` shuffles the order of a block's threads. `edits` are (file, old, new) changes to the kernel source."""

    def __init__(self, limits, seed=0, sanitize=False, edits=()):
        self.limits, self.seed, self.edits = limits, seed, edits
        compiler = SANITIZING_GCC if sanitize else _clang()
        # Without symbolic binding, the variants' inline functions would stand in for each other.
        self.command = (*compiler, *LEAN, "-fno-semantic-interposition", "-Wl,-Bsymbolic")
        self.launched, self.compiled = [], set()

    def kernel(self, variant):
        cluster = dict(variant.macros)["CLUSTER"]
        self.compiled.add(variant)

        def launch(blocks, arguments, addresses, stream):
            # Most launches take less time than optimising them would.
            entry = _entry(variant, (*self.command, "-O1" if blocks * variant.threads > 16384 else "-O0"), self.edits)
            arguments = struct.pack(f"={len(addresses)}Q", *addresses) + arguments
            with _one_at_a_time:
                fault = _launcher()(entry, arguments, blocks, variant.threads, cluster, self.seed)
            self.launched.append(variant.kernel)
            if fault:
                raise RuntimeError(f"{variant.kernel}: {fault.decode()}")

        return launch


class LaunchLog:
    """A device that compiles and runs nothing. `launches` has each one's variant, blocks and arguments."""

    def __init__(self, limits):
        self.limits, self.compiled, self.launches = limits, set(), []

    def kernel(self, variant):
        self.compiled.add(variant)
        return lambda blocks, arguments, addresses, stream: self.launches.append((variant, blocks, arguments))
