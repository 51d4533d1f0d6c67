"""Carry weights over to a grid that is `factor` times coarser.

A coarse pixel stands for the mean of `factor` fine ones. So a linear layer L becomes P L U, where
U repeats each coarse pixel and P averages: taps that land in one coarse pixel are added up, and a
Dense kernel is summed over the pooled positions.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from shrink.ir.weights import Matrix


@dataclass(frozen=True)
class Window:
    """A convolution along one axis."""

    size: int
    stride: int
    dilation: int
    pad: int  # zeros before the first pixel


def same_padding(length: int, size: int, stride: int, dilation: int) -> int:
    """The zeros that `padding="same"` puts before the first pixel."""
    reach = (math.ceil(length / stride) - 1) * stride + (size - 1) * dilation + 1
    return max(reach - length, 0) // 2


def offsets(fine: Window, factor: int, output_factor: int) -> np.ndarray:
    """The coarse pixel that each tap reads, for each fine output within one coarse output."""
    phases = np.arange(output_factor)[:, None] * fine.stride
    return (phases + np.arange(fine.size) * fine.dilation - fine.pad) // factor


def tap_matrix(read: np.ndarray, coarse: Window) -> np.ndarray:
    """How much of each fine tap goes to each coarse tap. `read` comes from `offsets`."""
    taps = np.clip(np.rint((read + coarse.pad) / coarse.dilation), 0, coarse.size - 1)
    hits = taps == np.arange(coarse.size)[:, None, None]
    return np.asarray(hits.mean(axis=1), np.float32)


def resample_kernel(kernel: np.ndarray, matrices: Sequence[np.ndarray]) -> np.ndarray:
    for axis, matrix in enumerate(matrices):
        kernel = np.moveaxis(np.tensordot(matrix, kernel, (1, axis)), 0, axis)
    return kernel


def sum_rows(
    kernel: Matrix, fine: Sequence[int], coarse: Sequence[int], factors: Sequence[int]
) -> np.ndarray:
    """The kernel of a Dense after Flatten, once the shape before goes from `fine` to `coarse`."""
    summed = np.zeros((math.prod(coarse), kernel.shape[1]), np.float32)
    for rows, block in kernel.blocks():
        places = np.unravel_index(np.arange(rows.start, rows.stop), fine)
        pooled = [place // factor for place, factor in zip(places, factors, strict=True)]
        targets = np.ravel_multi_index(pooled, tuple(coarse), mode="clip")
        unique, inverse = np.unique(targets, return_inverse=True)
        ones = np.ones(len(targets), np.float32)
        summed[unique] += scipy.sparse.csr_array((ones, (inverse, np.arange(len(ones))))) @ block
    return summed
