"""Faster or leaner stand-ins for PyTorch's functions on a CPU, swapped in while the model's own code runs.

Each is chosen by shape, dtype and instruction set, never by timing, so a run repeats exactly.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from acclimate.engine.kernels import pooling
from acclimate.engine.kernels.attention import attention
from acclimate.engine.kernels.convolution import conv2d
from acclimate.engine.kernels.group_norm import group_norm
from acclimate.engine.kernels.saving import keeping_less

SMALLEST_TENSOR = 2**17


class TunedKernels(TorchFunctionMode):
    def __init__(self, *, lean: bool) -> None:
        super().__init__()
        self.lean = lean
        self._stand_ins: dict[Any, Callable[..., Any]] = {
            F.conv2d: functools.partial(conv2d, lean=lean),
            F.group_norm: group_norm,
            F.scaled_dot_product_attention: attention,
            F.adaptive_avg_pool2d: pooling.adaptive_avg_pool2d,
            torch.mean: pooling.mean,
            torch.Tensor.mean: pooling.mean,
        }

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        ours = func in self._stand_ins and args and args[0].numel() >= SMALLEST_TENSOR
        chosen = self._stand_ins[func] if ours else func
        if not (self.lean and args and torch.is_grad_enabled()):
            return chosen(*args, **(kwargs or {}))
        with keeping_less(func, args[0]):
            return chosen(*args, **(kwargs or {}))
