"""A kernel launched directly, as in Triton's tutorials. Triton reads a kernel's source, so it needs a file."""

import torch
import triton
import triton.language as tl


@triton.jit
def _double(source, target, size, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(target + offsets, 2 * tl.load(source + offsets, mask=offsets < size), mask=offsets < size)


def _doubled(values):
    result = torch.empty_like(values)
    _double[(1,)](values.contiguous(), result, values.numel(), BLOCK=64)
    return result


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return _doubled(values)

    @staticmethod
    def backward(ctx, gradient):
        return _doubled(gradient)


@triton.jit
def _square(source, target, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    matrix = tl.load(source + offsets)
    tl.store(target + offsets, tl.dot(matrix, matrix))


def squared(matrix):
    result = torch.empty_like(matrix)
    _square[(1,)](matrix, result, SIZE=len(matrix))
    return result


class Squaring(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        squared(values.new_ones(16, 16))
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient
