"""Runs `norm_linear`, and holds every element to the float64 product of our norm's own output."""

import dataclasses

import ml_dtypes
import numpy as np

import cupy_rmsnorm

from .exact import dtype_of
from .launches import launches


@dataclasses.dataclass
class Case:
    shape: tuple
    outputs: tuple
    dtype: str = "bfloat16"
    options: dict = dataclasses.field(default_factory=dict)
    layouts: dict = dataclasses.field(default_factory=dict)  # of "x", "weight" and "matrices"
    launches: tuple | None = None  # ours, if they are known

    def arrays(self):
        random, width = np.random.default_rng(0), self.shape[-1]

        def draw(*shape, scale=1.0):
            return (random.normal(size=shape) * scale).astype(dtype_of(self.dtype))

        return draw(*self.shape), draw(width), [draw(count, width, scale=width**-0.5) for count in self.outputs]


_ODD = {"x": "ragged", "weight": "offset", "matrices": "ragged"}
_IN_ONE_LAUNCH = {
    "one row": Case((1, 1024), (40,)),
    "q, k and v": Case((2, 1, 576), (48, 20, 9), options={"rounding": "before_weight"}),
    "a layer norm": Case((3, 328), (17, 64), "float16", {"centered": True}),
    "16 rows": Case((4, 4, 264), (35,), options={"weight_offset": 1.0}),
    "misaligned": Case((9, 331), (23, 5), "float16", layouts=_ODD),
    "a strided x": Case((5, 72), (16,), layouts={"x": "transposed", "matrices": "padded"}),
    "one column": Case((2, 1), (3,)),
    "float32": Case((1, 200), (300,), "float32"),
    "float32, 11 rows": Case((11, 133), (12, 30), "float32", layouts=_ODD),
    "many spans": Case((1, 4104), (600,)),
}
CASES = {name: dataclasses.replace(case, launches=("projection",)) for name, case in _IN_ONE_LAUNCH.items()}
CASES["too wide for the norm"] = Case((8, 4099), (24,), launches=("fused_forward", "projection"))


def normalised(x, weight, bias=None, centered=False, **options):
    return (cupy_rmsnorm.layer_norm if centered else cupy_rmsnorm.rms_norm)(x, weight, bias, eps=1e-6, **options)


def check(backend, case):
    x, weight, matrices = case.arrays()
    x, weight = (backend.put(each, case.layouts.get(name, "dense")) for name, each in (("x", x), ("weight", weight)))
    placed = [backend.put(each, case.layouts.get("matrices", "dense")) for each in matrices]
    y = backend.get(normalised(x, weight, **case.options)).astype(np.float64)
    with launches() as launched:
        outputs = cupy_rmsnorm.norm_linear(x, weight, placed, **case.options)
    assert backend.name == "numpy" or case.launches in (None, tuple(launched))

    for output, matrix in zip(map(backend.get, outputs), matrices, strict=True):
        assert output.dtype == matrix.dtype and output.shape == (*case.shape[:-1], len(matrix))
        wide, formats = matrix.astype(np.float64), ml_dtypes.finfo(matrix.dtype)
        exact = y @ wide.T
        of_rounding = np.maximum(abs(exact), float(formats.smallest_normal)) * float(formats.eps) / 2
        of_summing = abs(y) @ abs(wide.T) * 2.0**-20
        assert (abs(output.astype(np.float64) - exact) <= of_rounding + of_summing).all()
