"""The suite can see faults: it fails when a barrier or a bounds check is taken out of the kernels."""

import os
import subprocess
import sys

import pytest

from .support.backends import Backend
from .support.oracle import Case, check

FAULTS = {
    "barrier of a row's sum": ("tile/reduce.cuh", "      block_barrier();\n", "", (40, 1024)),
    "barrier of the column sums": (
        "tile/column_sums.cuh",
        "if (k > 0 || follows_another) block_barrier();",
        "",
        (700, 1024),
    ),
    "wait for the cluster": ("tile/reduce.cuh", "if (turn == 0) cluster_wait();", "", (2, 40000)),
    "wait for the mail": ("tile/reduce.cuh", "wait_for_mail(mailbox, turn / 2 % 2);", "", (2, 40000)),
    "wait for the previous kernel": ("fused/fused_forward.cu", "wait_for_previous_kernel();", "", (3, 64)),
    "bound on the rows": (
        "tile/fragment.cuh",
        "if (live && tile.holds(k)) packet",
        "if (tile.holds(k)) packet",
        (63, 64),
    ),
    "bound on the columns": ("tile/fragment.cuh", "if (live && tile.holds(k)) packet", "if (live) packet", (3, 56)),
    "barrier of a shifted store": (
        "tile/shifted_store.cuh",
        "  warp_barrier();  // the last",
        "// the last",
        (9, 123),
    ),
    "mask past the row's end": ("tile/fragment.cuh", "      zero_overhang(tile);\n", "", (3, 61)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, monkeypatch):
    # A broken kernel overshoots by whole tiles, which would reach past the usual guards into this process's heap.
    monkeypatch.setattr("tests.support.backends.GUARD", 1 << 20)
    *edit, shape = FAULTS[fault]
    with Backend("emulator") as sound:
        check(sound, Case(shape))
    with pytest.raises((AssertionError, RuntimeError), match="off by more|beside an array|before"):  # noqa: RUF043, SIM117
        with Backend("emulator", edits=(tuple(edit),)) as faulty:
            check(faulty, Case(shape))


PROGRAM = """
from tests.support.backends import Backend
from tests.support.oracle import Case, check
for name in "emulator", "emulator-staged":
    with Backend(name, edits={edits!r}) as backend:
        check(backend, Case((15, 56)))
        check(backend, Case((300, 331), "add", layouts={{"all": "offset", "dy": "transposed"}}))
"""


@pytest.mark.parametrize("is_faulty", [pytest.param(False, marks=pytest.mark.thorough), True])
def test_the_emulator_under_address_sanitizer(is_faulty):
    library = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(library):
        pytest.skip("g++ has no AddressSanitizer here")
    edits = (
        ("tile/fragment.cuh", "if (live && tile.holds(k, b / kSize))", "if (tile.holds(k, b / kSize))"),
    ) * is_faulty
    environment = {"LD_PRELOAD": library, "ASAN_OPTIONS": "detect_leaks=0", "CUPY_RMSNORM_TEST_SANITIZED": "1"}
    command = [sys.executable, "-c", PROGRAM.format(edits=edits)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert ("heap-buffer-overflow" in done.stderr, done.returncode != 0) == (is_faulty, is_faulty), done.stderr[:3000]
