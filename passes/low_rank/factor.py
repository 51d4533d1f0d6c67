"""Truncated SVD of a matrix that is read in blocks, and the choice of ranks.

For inputs X, the rank-r matrix nearest to W in its outputs is W V V', where V holds the leading
eigenvectors of G = (XW)'(XW). A share of W'W is added for inputs that the sample lacks; without a
sample it is all of G, which gives the plain SVD. A large G is never formed: subspace iteration
needs only its products with a thin matrix.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.linalg
from scipy.linalg.blas import sgemm

from shrink.ir.weights import Matrix

_EXACT_COLUMNS = 1024
_OVERSAMPLING = 16
_ITERATION_FLOPS = 4e11  # a few seconds. Giant matrices get one iteration, and others up to six.


@dataclass(frozen=True)
class Sample:
    """What a layer's kernel makes of real inputs."""

    outputs: np.ndarray  # X W
    input_power: float  # the mean of X squared


@dataclass(frozen=True)
class Spectrum:
    """W is about `left[:, :r] @ right[:r]`, for any r up to their width."""

    left: np.ndarray
    right: np.ndarray  # orthonormal rows
    energy: np.ndarray  # of each direction, descending


def decompose(matrix: Matrix, rank: int, sample: Sample | None = None) -> Spectrum:
    rows, columns = matrix.shape
    seen, prior = np.zeros((0, columns), np.float32), 1.0
    if sample is not None and sample.input_power > 0:
        count = len(sample.outputs)
        seen = sample.outputs / np.float32(math.sqrt(count * sample.input_power))
        # The share of W'W shrinks as the sample grows against the number of input features.
        prior = min(1.0, max(0.01, 0.1 * rows / count))

    if columns <= _EXACT_COLUMNS:
        gram = (seen.T @ seen).astype(np.float64)
        for _, block in matrix.blocks():
            gram += prior * (block.T @ block)
        energy, basis = _leading(gram, rank)
        return Spectrum(multiply(matrix, basis), basis.T, energy)

    width = min(columns, rank + _OVERSAMPLING)
    basis = np.random.default_rng(0).standard_normal((width, columns), np.float32).T
    flops = 4 * rows * columns * width  # two products with the matrix
    for _ in range(min(6, max(1, int(_ITERATION_FLOPS / flops)))):
        product = np.asfortranarray(seen.T @ (seen @ basis))
        for _, block in matrix.blocks():
            # Accumulates in place: the product of a giant layer takes hundreds of megabytes.
            thin = sgemm(1.0, block.T, basis, trans_a=True)
            product = sgemm(prior, block.T, thin, beta=1.0, c=product, overwrite_c=True)
        del basis
        basis = scipy.linalg.qr(product, mode="economic", overwrite_a=True, check_finite=False)[0]
    left, reached = multiply(matrix, basis), seen @ basis
    energy, rotation = _leading(prior * (left.T @ left) + reached.T @ reached, rank)
    left = left @ rotation
    return Spectrum(left, rotation.T @ basis.T, energy)


def multiply(matrix: Matrix, thin: np.ndarray) -> np.ndarray:
    product = np.empty((matrix.shape[0], thin.shape[1]), np.float32)
    for rows, block in matrix.blocks():
        np.matmul(block, thin, out=product[rows])
    return product


def _leading(gram: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = scipy.linalg.eigh(gram, driver="evd", overwrite_a=True)
    leading = np.ascontiguousarray(vectors[:, ::-1][:, :count], dtype=np.float32)
    return np.maximum(values[::-1][:count], 0).astype(np.float64), leading


def orthonormal_left(spectrum: Spectrum, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """The factors at `rank`: orthonormal columns in the first, and the scale in the second."""
    left, right = spectrum.left[:, :rank], spectrum.right[:rank]
    squares = np.einsum("ij,ij->j", left, left)
    # The plain SVD's columns are orthogonal already, and a giant QR takes long.
    is_plain_svd = np.allclose(squares, spectrum.energy[:rank], rtol=1e-3, atol=0)
    if is_plain_svd and squares.min() > 1e-6 * squares.max():
        return left / np.sqrt(squares), right * np.sqrt(squares)[:, None]
    orthonormal, triangle = scipy.linalg.qr(left, mode="economic", check_finite=False)
    return orthonormal, triangle @ right


def share_ranks(
    energies: Sequence[np.ndarray], planned: Sequence[int], costs: np.ndarray
) -> list[int]:
    """Ranks that keep the most of each layer's energy, for no more than the planned ranks cost.

    `costs[layer]` lists what one rank takes of each resource. The gains are relative, and a layer
    keeps half of its planned rank, since a flat spectrum does not mean that a layer matters little.
    """
    ranks = [(rank + 1) // 2 for rank in planned]
    spare = (np.array(planned) - ranks) @ costs
    kept = [np.cumsum(energy) + np.finfo(float).tiny for energy in energies]

    def next_gain(layer: int) -> tuple[float, int]:
        gain = energies[layer][ranks[layer]] / kept[layer][ranks[layer] - 1]
        return -gain / costs[layer][0], layer

    gains = [next_gain(layer) for layer, rank in enumerate(ranks) if rank < len(energies[layer])]
    heapq.heapify(gains)
    while gains:
        _, layer = heapq.heappop(gains)
        if np.all(costs[layer] <= spare):
            spare = spare - costs[layer]
            ranks[layer] += 1
            if ranks[layer] < len(energies[layer]):
                heapq.heappush(gains, next_gain(layer))
    return ranks
