"""CUDA graphs for small passes without gradients, whose time otherwise goes in launching kernels.

A pass is recorded once it has come often enough, and is replayed only if that gave exactly what the model gives.
Recording disturbs other threads' use of CUDA, so it must be asked for.
"""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

MOST_IMAGES = 16
REPEATS = 8
"""Passes of one kind before it is recorded, so that a short last batch never is."""
MOST_RECORDINGS = 8
"""Each holds the memory of its own pass."""

Outputs = Sequence[Tensor]


def wanted(model: nn.Module, device: torch.device) -> bool:
    """A replay runs no Python, so a model with hooks is left alone."""
    hooked = any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    return device.type == "cuda" and os.environ.get("ACCLIMATE_CUDA_GRAPHS") == "1" and not hooked


class Replays:
    def __init__(self) -> None:
        self._image_shape: torch.Size | None = None
        self._counts: Counter[tuple] = Counter()
        self._recordings: dict[tuple, _Recording | None] = {}

    def __call__(self, kind: object, run: Callable[..., Outputs], images: Tensor, *arguments: Any) -> Outputs:
        """`run(images, *arguments)`. Calls of one `kind` must differ only in `images` and in trees of tensors."""
        if images.shape[1:] != self._image_shape:  # A model may replace tensors that it had cached for the last size.
            self._image_shape, self._counts, self._recordings = images.shape[1:], Counter(), {}
        tensors, tree = pytree.tree_flatten((images, *arguments))
        key = kind, tuple(tensor.shape for tensor in tensors), str(tree)
        if key not in self._recordings and len(self._recordings) < MOST_RECORDINGS:
            self._counts[key] += 1
            if self._counts[key] >= REPEATS:
                self._recordings[key] = _checked_recording(lambda own: run(*pytree.tree_unflatten(own, tree)), tensors)
        recording = self._recordings.get(key)
        return run(images, *arguments) if recording is None else recording(tensors)


class _Recording:
    def __init__(self, run: Callable[[list[Tensor]], Outputs], tensors: list[Tensor]) -> None:
        self._inputs = [tensor.detach().clone() for tensor in tensors]
        self._loaded: list[tuple[Tensor | None, int]] = [(None, 0)] * len(tensors)
        self._replay, self._outputs = record(lambda: run(self._inputs), tensors[0].device)

    def __call__(self, tensors: list[Tensor]) -> Outputs:
        stale = [
            index
            for index, (tensor, (loaded, version)) in enumerate(zip(tensors, self._loaded, strict=True))
            if tensor is not loaded or tensor._version != version
        ]
        if stale:
            torch._foreach_copy_([self._inputs[index] for index in stale], [tensors[index] for index in stale])
            self._loaded = [(tensor, tensor._version) for tensor in tensors]
        self._replay()
        return [output.clone() for output in self._outputs]


def _checked_recording(run: Callable[[list[Tensor]], Outputs], tensors: list[Tensor]) -> _Recording | None:
    # Recorded on other images, so that a value which the recording took for a constant shows.
    images, *others = tensors
    try:
        recording = _Recording(run, [images.flip(-1) / 2, *others])
    except RuntimeError:
        return None
    return recording if all(map(torch.equal, recording(tensors), run(tensors))) else None


def record(run: Callable[[], Outputs], device: torch.device) -> tuple[Callable[[], None], Outputs]:
    """A function that repeats `run`, and the tensors in which it leaves the results."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            with _refusing_to_wait():  # A model that waits for the device fails in rehearsal, and not half recorded.
                run()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                outputs = run()
    finally:
        torch.cuda.synchronize(device)
    return graph.replay, outputs


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # PyTorch announces that this may miss some waits.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)
