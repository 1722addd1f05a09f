"""Compiling a variant with NVRTC, which needs no GPU."""

import re
from typing import NamedTuple

from cuda.bindings import nvrtc

from cupy_rmsnorm._plan.source import COMPILER_OPTIONS, source

VERSION = nvrtc.nvrtcVersion()[1:]


class Compiled(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int
    ptx: str


def _text(program, size_of, read):
    buffer = b" " * size_of(program)[1]
    read(program, buffer)
    return buffer.decode()


def compile_variant(variant, arch):
    _, program = nvrtc.nvrtcCreateProgram(source(variant).encode(), b"kernel.cu", 0, [], [])
    # The last two are what CuPy adds.
    options = [*COMPILER_OPTIONS, f"-arch=sm_{arch}", "-Xptxas=-v", "-ftz=true", "-default-device"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    log = _text(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log[:4000]
    ptx = _text(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    nvrtc.nvrtcDestroyProgram(program)

    def figure(pattern):
        return max(map(int, re.findall(pattern, log)), default=0)

    return Compiled(
        figure(r"Used (\d+) registers"), figure(r"(\d+) bytes spill stores"), figure(r"(\d+) bytes smem"), ptx
    )
