"""A private, frozen view of the user's model, tuned for the hardware.

The network holds no adaptation state. Each forward pass is told which weights to use, how to normalise and which
modules to intercept, so a student, a teacher and the frozen model are all this one object.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from acclimate.engine import replay
from acclimate.engine.copying import frozen_copy, unwrap
from acclimate.engine.kernels.choice import KernelChoice
from acclimate.engine.norms import BATCH, STORED, NormMode, find_norm_layers
from acclimate.engine.precision import arithmetic, choose_device, choose_dtype
from acclimate.engine.storage import digest
from acclimate.errors import AcclimateError, InputError, UnsupportedModelError

Tap = Callable[..., Any]
"""Called as `tap(forward, *args, **kwargs)` in place of a module's `forward`."""

_MATRIX_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d)


class Output(NamedTuple):
    logits: Tensor
    features: Tensor
    """The input of the classifier head, or the logits where the model has no linear head."""


class Network:
    def __init__(self, model: nn.Module, precision: str = "auto", device: str | torch.device | None = None) -> None:
        model = unwrap(model)
        self.device = choose_device(device, model)
        self.dtype = choose_dtype(precision, self.device)
        self._precision = precision
        self._channels_last = precision != "float32"
        self.module = frozen_copy(model, self.device)
        self.parameters: dict[str, Tensor] = dict(self.module.named_parameters())
        """The source weights in float32. They may share memory with the user's model: never change them."""
        self._weights_version = self._count_changes()
        self.norms = find_norm_layers(self.module)
        self._modules = dict(self.module.named_modules())
        self._slots: dict[str, list[tuple[nn.Module, str]]] = {name: [] for name in self.parameters}
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        for module in self._modules.values():
            for slot, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                self._slots[names[id(parameter)]].append((module, slot))
        # Known after `probe`.
        self.image_shape: tuple[int, ...] | None = None
        self.classes = 0
        self.feature_size = 0
        self.head_name: str | None = None
        self.call_order: list[str] = []
        self._features_per_value = 0.0
        self._choice = KernelChoice(self.module, self.dtype, 0, channels_last=False)
        self._replays: replay.Replays | None = None
        self._watched: tuple[Tensor, list[Tensor]] | None = None

    @functools.cached_property
    def fingerprint(self) -> str:
        """Identifies the source weights, at any precision and on any device."""
        self.check_weights()
        statistics = {name: buffer for name, buffer in self.module.named_buffers() if ".running_" in f".{name}"}
        return digest(self.parameters | statistics)

    @functools.cached_property
    def has_batch_norm(self) -> bool:
        return any(layer.stored is not None for layer in self.norms.values())

    def check_weights(self) -> None:
        """Refuse to go on once the shared weights have been written to, which would mix two models."""
        if self._count_changes() != self._weights_version:
            raise UnsupportedModelError(
                "The model's weights were changed after `adapt`, and the adapter shares them. "
                "Call `adapt` again, or give it `copy.deepcopy(model)`."
            )

    def affine_names(self) -> list[str]:
        """The scale and shift of every norm layer."""
        owners = {layer.module for layer in self.norms.values()}
        return [name for name, slots in self._slots.items() if slots[0][0] in owners]

    def head(self) -> tuple[Tensor, Tensor]:
        """Weight and bias of the linear layer that turns features into logits."""
        if self.head_name is None:
            raise UnsupportedModelError("This method needs a model whose logits come straight from an nn.Linear.")
        layer: Any = self._modules[self.head_name]
        return layer.weight, layer.weight.new_zeros(self.classes) if layer.bias is None else layer.bias

    def __call__(
        self,
        images: Tensor,
        weights: Mapping[str, Tensor] | None = None,
        norm: NormMode = STORED,
        taps: Mapping[str, Tap] | None = None,
    ) -> Output:
        """One forward pass, in float32 out. `weights` replace the source's by name; other names are ignored."""
        weights = weights or {}
        # A graph would keep every slice's feature maps, and a tap may rely on seeing the whole batch.
        graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (images, *weights.values()))
        output = self._pass(images, weights, norm, taps or {}) if graph or taps else self._infer(images, weights, norm)
        if self._watched is not None and images is self._watched[0] and norm is STORED and not (weights or taps):
            self._watched[1].append(output.logits.detach().clone())
        return output

    @contextmanager
    def watching(self, images: Tensor) -> Iterator[list[Tensor]]:
        """Collects the frozen model's logits for this very batch, if anyone asks for them meanwhile."""
        self._watched = images, []
        try:
            yield self._watched[1]
        finally:
            self._watched = None

    def slices(self, images: Tensor, norm: NormMode) -> tuple[Tensor, ...]:
        """The batch in parts that are quicker to pass one by one, and give the same logits. Otherwise, whole."""
        count = self._choice.slice_count(images)
        per_image = norm.per_image or (norm is BATCH and not self.has_batch_norm)
        return images.tensor_split(count) if count > 1 and per_image and self._treats_images_apart else (images,)

    def _infer(self, images: Tensor, weights: Mapping[str, Tensor], norm: NormMode) -> Output:
        def again(images: Tensor, weights: Mapping[str, Tensor], *arguments: Any) -> Output:
            return self._pass(images, weights, type(norm)(*arguments) if arguments else norm, {})

        if self._replays and len(images) <= replay.MOST_IMAGES and (arguments := norm.arguments()) is not None:
            return Output(*self._replays(type(norm), again, images, dict(weights), *arguments))
        outputs = [self._pass(part, weights, norm, {}) for part in self.slices(images, norm)]
        return outputs[0] if len(outputs) == 1 else Output(*map(torch.cat, zip(*outputs, strict=True)))

    def _pass(self, images: Tensor, weights: Mapping[str, Tensor], norm: NormMode, taps: Mapping[str, Tap]) -> Output:
        features: list[Tensor] = []
        all_taps: list[tuple[str, Tap]] = list(self._choice.taps(images).items())
        if norm is not STORED:
            all_taps += [(name, functools.partial(norm.run, layer)) for name, layer in self.norms.items()]
        if self.head_name is not None:
            all_taps.append((self.head_name, functools.partial(self._float32_head, features)))
        all_taps += taps.items()
        layout = torch.channels_last if self._channels_last else torch.contiguous_format
        if self.image_shape is not None and self._choice.shuns_channels_last(images):  # The probe must try it.
            kernels = {name: weight for name, weight in self.parameters.items() if weight.ndim == 4}
            layout, weights = torch.contiguous_format, {**kernels, **weights}
        with self._replaced(weights, all_taps), arithmetic(self.device, self.dtype), self._choice.forward(images):
            # A copy, since some models normalise their input in place.
            logits = _logits(self.module(images.clone(memory_format=layout)), images.shape[0])
        return Output(logits.float(), features[-1] if features else logits.float())

    def gradient(self, loss: Tensor, by: Tensor) -> Tensor:
        with self._choice.backward():
            return torch.autograd.grad(loss, by)[0]

    def probe(self, image_shape: tuple[int, ...]) -> None:
        """Learn the class count and the head from one float32 pass, then take the fastest path that the model runs."""
        blank = self._trial_images(image_shape)
        wanted_dtype, wanted_layout, self._features_per_value = self.dtype, self._channels_last, 0.0
        self._tune(torch.float32, channels_last=False)
        try:
            self._discover(blank)
        finally:
            self.dtype, self._channels_last = wanted_dtype, wanted_layout
        dtypes = [wanted_dtype, torch.float32] if self._precision == "auto" else [wanted_dtype]
        for dtype, channels_last in dict.fromkeys((d, c) for d in dtypes for c in (wanted_layout, False)):
            self._tune(dtype, channels_last)
            try:
                with torch.no_grad():
                    if dtype != torch.float32 or channels_last:
                        self(blank)
            except (RuntimeError, TypeError) as error:  # Such as `.view` on a channels-last feature map.
                failure = error
            else:
                self.image_shape = image_shape
                if self._precision != "float32" and replay.wanted(self.module, self.device):
                    self._replays = replay.Replays()
                return
        raise UnsupportedModelError(f"The model does not run in {self._precision}: {failure}") from failure

    def float32_copy(self) -> "Network":
        """The same model on the reference path, with its own copy of the weights."""
        self.check_weights()
        with self._replaced(self.parameters, []):
            return Network(copy.deepcopy(self.module), "float32")

    def _trial_images(self, image_shape: tuple[int, ...]) -> Tensor:
        return torch.rand(2, *image_shape, generator=torch.Generator().manual_seed(0)).to(self.device)

    def _count_changes(self) -> int:
        return sum(weight._version for weight in self.parameters.values())

    def _discover(self, images: Tensor) -> None:
        calls: list[tuple[str, Any]] = []
        feature_sizes: list[int] = []

        def record(name: str, forward: Tap, *args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            if isinstance(self._modules[name], _MATRIX_LAYERS) and isinstance(output, Tensor):
                feature_sizes.append(output.numel())
            is_row_per_image = isinstance(output, Tensor) and output.ndim == 2
            calls.append((name, output.clone() if is_row_per_image else None))
            return output

        self.head_name = None
        try:
            with torch.no_grad():
                logits = self(images, taps={name: functools.partial(record, name) for name in self._modules}).logits
        except AcclimateError:
            raise
        except (RuntimeError, ValueError, TypeError, AssertionError, IndexError) as error:
            raise InputError(f"The model fails on images of shape {tuple(images.shape[1:])}: {error}") from error
        self.classes = self.feature_size = logits.shape[1]
        self._features_per_value = sum(feature_sizes) / images.numel()
        self.call_order = list(dict.fromkeys(name for name, _ in calls))
        for name, output in calls:
            layer = self._modules[name]
            if isinstance(layer, nn.Linear) and output is not None and torch.equal(output, logits):
                self.head_name, self.feature_size = name, layer.in_features

    def _tune(self, dtype: torch.dtype, channels_last: bool) -> None:
        """Cast and lay out the frozen matrices once, not on every pass."""
        self.dtype, self._channels_last = dtype, channels_last
        head = None if self.head_name is None else self._modules[self.head_name]
        for name, slots in self._slots.items():
            for module, slot in slots:
                tensor = self.parameters[name]
                if type(module) in _MATRIX_LAYERS and module is not head:
                    is_kernel = channels_last and tensor.ndim == 4 and tensor.shape[2:] != (1, 1)
                    tensor = tensor.to(dtype, memory_format=torch.channels_last if is_kernel else torch.preserve_format)
                module._parameters[slot] = tensor  # type: ignore[assignment]
        tuned = self._precision != "float32" and self.device.type == "cpu"
        self._choice = KernelChoice(self.module, dtype, self._features_per_value if tuned else 0, channels_last)

    @functools.cached_property
    def _treats_images_apart(self) -> bool:
        """Whether an image's logits are the same in any company. A model may do as it likes with its batch."""
        assert self.image_shape is not None
        first, second = self._trial_images(self.image_shape)
        with torch.no_grad():
            return torch.equal(*(self(torch.stack([first, other])).logits[0] for other in (second, 3 * second - 2)))

    def _float32_head(self, features: list[Tensor], forward: Tap, x: Tensor) -> Tensor:
        # Logits in bfloat16 have three digits, which ties classes and blurs confidences. The head is cheap.
        features.append(x.float())
        with arithmetic(self.device, torch.float32):
            return forward(features[-1])

    @contextmanager
    def _replaced(self, weights: Mapping[str, Tensor], taps: list[tuple[str, Tap]]) -> Iterator[None]:
        undo: list[tuple[dict[str, Any], str, Any]] = []

        def put(table: dict[str, Any], key: str, value: Any) -> None:
            undo.append((table, key, table.get(key)))
            table[key] = value

        try:
            for name, tensor in weights.items():
                for module, slot in self._slots.get(name, ()):
                    put(module._parameters, slot, tensor)
            for name, tap in taps:
                module = self._modules[name]
                put(vars(module), "forward", functools.partial(tap, module.forward))
            yield
        finally:
            for table, key, previous in reversed(undo):
                if previous is None:
                    table.pop(key, None)
                else:
                    table[key] = previous


def _logits(output: Any, count: int) -> Tensor:
    logits = getattr(output, "logits", output)
    if isinstance(logits, Tensor) and logits.shape[2:] == (1, 1):
        logits = logits.flatten(1)
    if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[0] != count or logits.shape[1] < 2:
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise UnsupportedModelError(
            f"The model must return one row of two or more class logits per image, shape ({count}, classes), "
            f"or an object with such `.logits`. It returned {found}."
        )
    return logits
