"""GroupNorm that stays fast in channels-last when groups are narrow."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.engine.precision import is_channels_last

_VECTOR_BYTES = 32
"""PyTorch vectorises along a group's channels, and is several times slower when they do not fill a register."""
_NATIVE_AREA = 1024
"""From this many pixels, its forward pass goes along whole rows of channels instead."""


def is_narrow(channels: int, groups: int, dtype: torch.dtype) -> bool:
    return channels * dtype.itemsize < _VECTOR_BYTES * groups and channels % groups == 0


def group_norm(
    x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    affine = weight is not None and bias is not None
    ours = is_narrow(x.shape[1], num_groups, x.dtype) and affine and is_channels_last(x)
    return (_GroupNorm.apply if ours else F.group_norm)(x, num_groups, weight, bias, eps)


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        context.groups, context.eps = groups, eps
        count, channels, area = x.flatten(2).shape
        if area >= _NATIVE_AREA:
            output, mean, inverse = torch.native_group_norm(x, weight, bias, count, channels, area, groups, eps)
            mean, inverse = mean[..., None], inverse[..., None]
        else:
            exact, size = x.float(), x[0].numel() // groups
            mean = _sums(exact, groups).sum(2, keepdim=True) / size
            output = exact - _spread(mean, channels)
            inverse = (_sums(output.square(), groups).sum(2, keepdim=True) / size + eps).rsqrt()
            scale = _spread(inverse * weight.view(groups, -1), channels)
            output = torch.addcmul(bias[:, None, None], output, scale, out=output).to(x.dtype)
        context.save_for_backward(x, mean, inverse, weight)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, inverse_deviation, weight = context.saved_tensors
        channels, groups = x.shape[1], context.groups
        if torch.is_grad_enabled():  # For second derivatives, which must know how the statistics depend on x.
            again = torch.func.vjp(lambda x, weight: F.group_norm(x, groups, weight, eps=context.eps), x, weight)
            by_input, by_weight = again[1](gradient)
            return by_input, None, by_weight, gradient.sum((0, 2, 3)), None
        x, gradient, weight, size = x.float(), gradient.float(), weight.view(groups, -1), x[0].numel() // groups
        buffer = gradient * x
        by_bias = _sums(gradient, groups)
        by_weight = (_sums(buffer, groups) - by_bias * mean) * inverse_deviation
        by_input = None
        if context.needs_input_grad[0]:
            scale = weight * inverse_deviation
            slope = (by_weight * scale).sum(2, keepdim=True).mul_(inverse_deviation).div_(-size)
            shift = (by_bias * scale).sum(2, keepdim=True).div_(-size).addcmul_(slope, mean, value=-1)
            torch.addcmul(_spread(shift, channels), x, _spread(slope, channels), out=buffer)
            by_input = buffer.addcmul_(gradient, _spread(scale, channels))
        return by_input, None, by_weight.sum(0).flatten(), by_bias.sum(0).flatten(), None


def _sums(x: Tensor, groups: int) -> Tensor:
    """Over each image's pixels, as images x groups x channels of a group."""
    return x.sum((2, 3)).view(len(x), groups, -1)


def _spread(values: Tensor, channels: int) -> Tensor:
    """From the shape of `_sums`, or one value for each group, to a shape that broadcasts over the feature map."""
    count, groups, _ = values.shape
    return values.expand(count, groups, channels // groups).reshape(count, channels, 1, 1)
