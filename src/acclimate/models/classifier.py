"""A model together with everything needed to feed it as its publisher does."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import v2

from acclimate.errors import OptionError

Prepare = Callable[[Image.Image], Tensor]


@dataclass(frozen=True)
class Classifier:
    """`module` takes `normalise(pixels)`; `prepare` resizes and crops an RGB image to uint8 pixels, 3 x H x W."""

    module: nn.Module
    mean: tuple[float, ...]
    std: tuple[float, ...]
    prepare: Prepare
    class_names: tuple[str, ...] | None = None
    architecture: str | None = None
    """The name that builds the same network afresh, if there is one."""

    def __post_init__(self) -> None:
        if len(self.mean) != 3 or len(self.std) != 3 or not all(deviation > 0 for deviation in self.std):
            raise OptionError(
                f"mean and std need one value for each of red, green and blue, and std must be positive; "
                f"got mean={self.mean}, std={self.std}."
            )
        self.module.eval()

    def normalise(self, pixels: Tensor, device: torch.device | None = None) -> Tensor:
        """The model's input for a batch of uint8 or [0, 1] pixels. A CUDA `device` does the work, and keeps it."""
        if device is not None and device.type == "cuda" and pixels.is_cpu:
            pixels = pixels.pin_memory().to(device, non_blocking=True)
        scaled = pixels / 255 if pixels.dtype == torch.uint8 else pixels.float()
        return v2.functional.normalize(scaled, list(self.mean), list(self.std))


def resize_and_crop(size: int | None) -> Prepare:
    """Scale the short side to `size` and cut out the central square. With no size, images stay as they are."""
    if size is None:
        return v2.PILToTensor()
    return v2.Compose([v2.Resize(size), v2.CenterCrop(size), v2.PILToTensor()])
