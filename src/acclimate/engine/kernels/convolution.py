"""Convolution that keeps its input for the backward pass only if its kernel is trained."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.engine.kernels import saving, winograd
from acclimate.engine.precision import autocast_operands, is_channels_last

SMALLEST_INPUT = 2**20
"""In values. A smaller convolution is too quick to repay the Python around it."""


class _Geometry(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def is_plain(self, kernel: Tensor) -> bool:
        """Whether it keeps the image's size, with no stride, dilation or groups."""
        keeps_size = kernel.shape[2:] == tuple(2 * side + 1 for side in self.padding)
        return keeps_size and self.stride == self.dilation == (1, 1) and self.groups == 1


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    lean: bool,
) -> Tensor:
    """Unless the pass is `lean`, the activation before keeps the input anyway, and only Winograd's form is a gain."""
    usual = x.ndim == 4 and not isinstance(padding, str) and x.shape[1] == weight.shape[1] * groups
    if not (usual and ((lean and x.numel() >= SMALLEST_INPUT) or winograd.pays(x, weight))):
        return F.conv2d(x, weight, bias, stride, padding, dilation, groups)
    geometry = _Geometry(_pair(stride), _pair(padding), _pair(dilation), groups)
    return _Convolution.apply(*autocast_operands(x, weight, bias), geometry)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, kernel: Tensor, bias: Tensor | None, geometry: _Geometry) -> Tensor:
        context.geometry, context.blank = geometry, saving.shape_only(x)
        context.save_for_backward(x if context.needs_input_grad[1] else None, kernel)
        if geometry.is_plain(kernel) and winograd.pays(x, kernel):
            return winograd.convolve(x, kernel, bias)
        if geometry.is_plain(kernel) and kernel.shape[2:] == (1, 1) and is_channels_last(x):
            # Detached, because a view could not be changed in place by the next layer.
            return F.linear(x.permute(0, 2, 3, 1), kernel.flatten(1), bias).permute(0, 3, 1, 2).detach()
        return F.conv2d(x, kernel, bias, *geometry)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, kernel = context.saved_tensors
        geometry, wanted = context.geometry, list(context.needs_input_grad[:3])
        by_input = by_kernel = by_bias = None
        # The input's gradient is itself a convolution, and forward kernels are the faster ones.
        if wanted[0] and geometry.is_plain(kernel) and _repays_mirroring(gradient, kernel):
            mirrored = kernel.transpose(0, 1)
            if kernel.shape[2:] != (1, 1):
                mirrored = mirrored.flip(2, 3).contiguous(memory_format=torch.channels_last)
            by_input, wanted[0] = _Convolution.apply(gradient, mirrored, None, geometry), False
        if any(wanted):
            x = context.blank() if x is None else x
            native, by_kernel, by_bias = torch.ops.aten.convolution_backward(
                gradient, x, kernel, [len(kernel)], *geometry[:3], False, [0, 0], geometry.groups, wanted
            )
            by_input = native if wanted[0] else by_input
        return by_input, by_kernel if wanted[1] else None, by_bias if wanted[2] else None, None


def _repays_mirroring(gradient: Tensor, kernel: Tensor) -> bool:
    """The kernel is copied on every pass, so it must be small beside the feature map."""
    return gradient.numel() >= kernel.numel()


def _pair(value: Any) -> tuple[int, ...]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])
