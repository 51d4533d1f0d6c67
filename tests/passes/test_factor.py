import keras
import numpy as np
import pytest

from shrink.ir import weights
from shrink.passes.low_rank import factor
from tests.quality.support import error, noise


@pytest.mark.parametrize("shape", [(300, 1200), (1200, 300)])
def test_blockwise_factors_are_as_good_as_the_exact_svd(shape, monkeypatch):
    monkeypatch.setattr(weights, "_BLOCK_ELEMENTS", 50_000)
    values = (noise(shape[0], 200) / np.arange(1, 201, dtype="float32")) @ noise(
        200, shape[1], seed=1
    )
    layer = keras.layers.Dense(shape[1])
    layer.build((None, shape[0]))
    layer.kernel.assign(values)
    spectrum = factor.decompose(weights.Matrix(layer, layer.kernel, shape[1]), 30)
    left, right = factor.orthonormal_left(spectrum, 20)
    singular = np.linalg.svd(values, compute_uv=False)
    best = np.linalg.norm(singular[20:]) / np.linalg.norm(singular)
    assert error(left @ right, values) == pytest.approx(best, rel=1e-3)
    np.testing.assert_allclose(left.T @ left, np.eye(20), atol=1e-4)


def test_a_kernel_of_zeros_gives_factors_that_can_still_learn():
    layer = keras.layers.Dense(32, kernel_initializer="zeros")
    layer.build((None, 32))
    spectrum = factor.decompose(weights.Matrix(layer, layer.kernel, 32), 4)
    left, right = factor.orthonormal_left(spectrum, 4)
    assert np.linalg.matrix_rank(left) == 4 and not right.any()
