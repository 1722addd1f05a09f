"""What the tests of hard inputs share between arrays and tensors."""

import pytest

Y = [0.3651, 0.7303, 1.0954, 1.4606]


DX = [0.2434, 0.1217, 0, -0.1217]


def near(values):
    return pytest.approx(values, abs=1e-4)
