"""The mean over an image's pixels, with a gradient that leaves a channels-last network in channels-last.

PyTorch writes that gradient out in the other layout. It spreads to each layer before, whose kernels then run several
times more slowly. Squeeze-and-excitation does this in every block.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.engine.precision import is_channels_last


def mean(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    options = dict(zip(("dim", "keepdim"), args, strict=False)) | kwargs
    axes, keep = options.pop("dim", None), options.pop("keepdim", False)
    over_pixels = isinstance(axes, tuple | list) and sorted(axis % 4 for axis in axes) == [2, 3]
    if options or not (over_pixels and _is_affected(x)):
        return torch.mean(x, *args, **kwargs)
    return _Mean.apply(x) if keep else _Mean.apply(x).flatten(1)


def adaptive_avg_pool2d(x: Tensor, output_size: Any) -> Tensor:
    ours = output_size in (1, (1, 1), [1, 1]) and _is_affected(x)
    return _Mean.apply(x) if ours else F.adaptive_avg_pool2d(x, output_size)


def _is_affected(x: Tensor) -> bool:
    return x.requires_grad and is_channels_last(x)


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.shape = x.shape
        return x.mean((2, 3), keepdim=True)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return (gradient / context.shape[2:].numel()).expand(context.shape)
