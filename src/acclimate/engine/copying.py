"""A private copy of the user's modules that shares their weights."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from acclimate.errors import UnsupportedModelError


def unwrap(model: nn.Module) -> nn.Module:
    if isinstance(model, torch.jit.ScriptModule) or not isinstance(model, nn.Module):
        raise UnsupportedModelError(f"The model must be an ordinary torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    return unwrap(model.get_submodule("_orig_mod")) if hasattr(model, "_orig_mod") else model


def frozen_copy(model: nn.Module, device: torch.device) -> nn.Module:
    """A copy of the modules in evaluation mode, which shares the weights where they are already usable."""

    def usable(tensor: Tensor, *, private: bool) -> Tensor:
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(device, dtype, copy=private or tensor.is_inference())

    try:
        copies: dict[int, Any] = {id(buffer): usable(buffer, private=True) for buffer in model.buffers()}
        for parameter in model.parameters():
            copies[id(parameter)] = nn.Parameter(usable(parameter, private=False), requires_grad=False)
        frozen = copy.deepcopy(model, copies)
    except (RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedModelError(f"The model cannot be copied: {error}") from error
    frozen.eval()
    for module in frozen.modules():
        # timm would repeat blocks during backward, when the pass's weights and norm mode are no longer in place.
        if vars(module).get("grad_checkpointing"):
            vars(module)["grad_checkpointing"] = False
    return frozen
