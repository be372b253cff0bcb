"""Frozen kernels kept in oneDNN's own layout, which it would otherwise rebuild for every pass.

That rebuilding is a large part of a wide layer's time on a single image.
"""

from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from acclimate.engine.precision import autocast_operands, is_channels_last

SMALLEST_KERNEL = 2**18
"""In values. A smaller one is rebuilt within the cache."""


def suits(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    if type(layer) is not nn.Conv2d or layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        return False
    kernel = layer._parameters.get("weight")  # None where a hook computes it for each pass.
    if kernel is None or kernel.numel() < SMALLEST_KERNEL or "forward" in vars(layer):
        return False
    return torch.backends.mkldnn.is_available() and (
        kernel.dtype == torch.float32
        or (kernel.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


class PackedConvolution:
    """A tap for passes over one image. The second copy of the kernel is made when it is first of use."""

    def __init__(self, layer: nn.Conv2d) -> None:
        self.layer, self.kernel = layer, layer.weight
        self.geometry = layer.padding, layer.stride, layer.dilation, layer.groups
        self.packed: dict[tuple[torch.Size, int], Tensor] = {}

    def __call__(self, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        layer = self.layer
        if kwargs or layer.weight is not self.kernel or not is_channels_last(args[0]):
            return forward(*args, **kwargs)
        x, bias = autocast_operands(*args, layer.bias)
        trained = x.requires_grad or (bias is not None and bias.requires_grad)
        if trained or (x.dtype, x.shape[1]) != (self.kernel.dtype, layer.in_channels):
            return forward(x)
        # The layout depends on both, and converting from another is slower than from the plain kernel.
        occasion = x.shape, torch.get_num_threads()
        if occasion not in self.packed:
            self.packed = {occasion: torch.ops.mkldnn._reorder_convolution_weight(self.kernel, *self.geometry, x.shape)}
        return torch.ops.mkldnn._convolution_pointwise(x, self.packed[occasion], bias, *self.geometry, "none", [], "")
