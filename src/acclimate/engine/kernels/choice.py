"""Which layout, stand-ins, allocator and slices suit a pass over one model on a CPU."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from acclimate.engine.kernels import TunedKernels, packing
from acclimate.engine.kernels.allocation import LargeAllocations
from acclimate.engine.kernels.group_norm import is_narrow
from acclimate.engine.kernels.reserve import Reserve

# All in feature values: the outputs of the convolutions and linear layers in one pass.
SMALLEST_PASS = 2**22
"""Below this, or four times this in float32, the Python around each call costs more than the stand-ins save."""
LARGE_PASS = 2**27
"""About 1 GiB in a plain loop. From here, memory is worth a few percent of the time."""
SLICE_PER_THREAD = 2**25
"""Enough for fast products, and few enough that the allocator reuses each feature map's memory."""
_MOST_BYTES_PER_FEATURE = 24


class KernelChoice:
    def __init__(self, model: nn.Module, dtype: torch.dtype, features_per_value: float, channels_last: bool) -> None:
        """With `features_per_value` of 0, every pass is left to PyTorch."""
        self._dtype, self._features_per_value = dtype, features_per_value
        layers = dict(model.named_modules()) if features_per_value and channels_last else {}
        self._packed = {
            name: packing.PackedConvolution(layer) for name, layer in layers.items() if packing.suits(layer)
        }
        norms = [layer for layer in layers.values() if isinstance(layer, nn.GroupNorm)]
        narrow = sum(is_narrow(norm.num_channels, norm.num_groups, dtype) for norm in norms)
        self._narrow_groups = 2 * narrow > len(norms)
        self._reserve = Reserve()
        self._last_graph_is_large = False

    def slice_count(self, images: Tensor) -> int:
        wanted = math.ceil(self._features(images) / SLICE_PER_THREAD / max(2, torch.get_num_threads()))
        return 1 if wanted < 2 else max(1, min(wanted, len(images) // 2))  # Some models squeeze away a batch of one.

    def shuns_channels_last(self, images: Tensor) -> bool:
        """Narrow groups lose more in that layout than convolutions gain, unless our GroupNorm stands in."""
        return self._narrow_groups and not self._repays_stand_ins(images)

    def taps(self, images: Tensor) -> dict[str, packing.PackedConvolution]:
        return self._packed if self._packed and len(images) == 1 else {}

    @contextmanager
    def forward(self, images: Tensor) -> Iterator[None]:
        self._reserve.grow_to(_MOST_BYTES_PER_FEATURE * self._features(images))
        large = self._features(images) >= LARGE_PASS
        if torch.is_grad_enabled():
            self._last_graph_is_large = large
        with (
            TunedKernels(lean=large) if self._repays_stand_ins(images) else nullcontext(),
            LargeAllocations() if large else nullcontext(),
        ):
            yield

    def backward(self) -> AbstractContextManager:
        """Allocates as the last forward pass with gradients did."""
        return LargeAllocations() if self._last_graph_is_large else nullcontext()

    def _features(self, images: Tensor) -> float:
        # The short cut also keeps an exported graph's batch size free.
        return self._features_per_value and self._features_per_value * images.numel()

    def _repays_stand_ins(self, images: Tensor) -> bool:
        return self._features(images) >= SMALLEST_PASS * (4 if self._dtype == torch.float32 else 1)
