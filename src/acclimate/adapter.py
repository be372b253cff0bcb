"""The public wrapper: `adapt` and the `Adapter` that it returns."""

import dataclasses
import itertools
import json
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from acclimate import __version__
from acclimate.engine import storage
from acclimate.engine.guard import Guard
from acclimate.engine.inputs import Channels, Normalisation, SourceBatch, checked_images, source_batches
from acclimate.engine.network import Network
from acclimate.engine.precision import isolated
from acclimate.engine.state import Snapshot, State, Stateful
from acclimate.errors import AcclimateError, InputError, OptionError, StateError, unknown_name
from acclimate.export import Frozen
from acclimate.methods import Method, method_class
from acclimate.methods.options import parse_options

Path = str | os.PathLike[str]


def adapt(
    model: nn.Module,
    method: str = "auto",
    *,
    source: Iterable[Any] | Path | None = None,
    preset: str | None = None,
    mean: Channels | None = None,
    std: Channels | None = None,
    guard: bool = True,
    precision: str = "auto",
    device: str | torch.device | None = None,
    seed: int = 0,
    **method_options: Any,
) -> "Adapter":
    """Wrap a classifier so that it adapts to the images that it sees. `model` itself is never changed.

    Args:
        model: Any module from a batch of images to logits, or to an object with `.logits`.
        method: A name from `list_methods()`.
        source: Clean batches, as `images` or `(images, labels)`, or the path of a calibration file. Read once.
        preset: A published setting of the method, such as "cifar10-c". `method_options` override it.
        mean: With `std`, how the images were normalised. Absent, they are pixels in [0, 1].
        std: See `mean`.
        guard: Check the method against the frozen model, and roll back a collapse.
        precision: "auto" for the fastest on this hardware, "float32", "bfloat16" or "float16".
        device: Where to compute; by default, where the model is.
        seed: Fixes every random draw. The global generator is not used.
    """
    kind = method_class(method)
    if preset is not None and preset not in kind.presets:
        raise unknown_name(f"{method} preset", preset, kind.presets)
    options: Any = parse_options(method, kind.Options, {**kind.presets.get(preset or "", {}), **method_options})
    if not isinstance(seed, int) or seed < 0:
        raise OptionError(f"`seed` must be a non-negative integer, not {seed!r}.")
    if source is None and kind.card.source in ("images", "labelled"):
        batches = "(images, labels)" if kind.card.source == "labelled" else "images"
        raise OptionError(
            f"{method} needs source data: pass `source` (--source), as clean batches of {batches} "
            "or a file written by `acclimate calibrate`."
        )
    with isolated(torch.device("cpu"), gradients=False):
        network = Network(model, precision, device)
        chosen = kind(network, options, Normalisation(mean, std, network.module))
    return Adapter(chosen, source if kind.card.source != "none" else None, preset=preset, guard=guard, seed=seed)


class Progress(Stateful):
    """Everything about a stream that changes: what is saved, and what a failed call puts back."""

    seed: State[int]
    images: State[int] = 0
    batches: State[int] = 0

    def __init__(self, method: Method, seed: int) -> None:
        self.method = method
        self.guard = Guard()
        self.seed = seed


class Adapter:
    """A classifier that learns from the batches that it is called on. Calls from several threads take turns."""

    def __init__(
        self, method: Method, source: Iterable[Any] | Path | None, *, preset: str | None, guard: bool, seed: int
    ) -> None:
        self.method = method
        self._network = method.network
        self._preset, self._guarded = preset, guard
        self._progress = Progress(method, seed)
        self._started = False
        self._lock = threading.RLock()
        if source is None:
            return
        with isolated(self._network.device, gradients=True):
            if isinstance(source, str | os.PathLike):
                record = self._read(source, compared_options=method.calibration_options)
                if not record["calibration"]:
                    raise StateError(f"{source} holds no calibration: it was saved by an adapter with no `source`.")
                method.calibration, image_shape = record["calibration"], record["image_shape"]
            else:
                method.calibration, image_shape = self._calibrate(source), self._network.image_shape
        self._start(image_shape)

    def __call__(self, images: Tensor) -> Tensor:
        """Predict, and learn from the batch. If this raises, the state is as it was."""
        with self._call(images, learning=True) as batch:
            progress = self._progress
            logits = progress.guard.step(self.method, batch) if self._guarded else self.method.step(batch)
            progress.images, progress.batches = progress.images + len(batch), progress.batches + 1
            return self._checked(logits).to(images.device)

    def predict(self, images: Tensor) -> Tensor:
        """Predict only. No state changes."""
        with self._call(images, learning=False) as batch:
            guard = self._progress.guard
            logits = guard.predict(self.method, batch) if self._guarded else self.method.predict(batch)
            return self._checked(logits).to(images.device)

    def status(self) -> dict[str, Any]:
        """Images and batches seen, updates, what the guard did, drift from the source, and the method's own figures."""
        with self._lock:
            progress = self._progress
            return {
                "method": self.method.name,
                "images": progress.images,
                "batches": progress.batches,
                "updates": self.method.updates,
                **progress.guard.status(),
                **(self.method.status() if self._started else {}),
            }

    @property
    def settings(self) -> dict[str, Any]:
        """What a result from this adapter depends on, as plain values."""
        options = {field.name: getattr(self.method.options, field.name) for field in self._option_fields}
        return {
            "method": self.method.name,
            "preset": self._preset,
            "options": json.loads(json.dumps(options, default=_describe)),
            "precision": str(self._network.dtype).removeprefix("torch."),
            "guard": self._guarded,
            "device": str(self._network.device),
            "seed": self._progress.seed,
            "fingerprint": self._network.fingerprint,
            "approximation": self.method.card.approximation,
        }

    @property
    def device(self) -> torch.device:
        return self._network.device

    @property
    def nbytes(self) -> int:
        """The memory held by the state, the calibration and what `reset` returns to. The model is not counted."""
        with self._lock:
            tensors: dict[str, Tensor] = {}
            states = (self._progress.snapshot(), self._fresh) if self._started else ()
            storage.split_tensors((self.method.calibration, *states), tensors)
            blocks = [tensor.untyped_storage() for tensor in tensors.values()]
            return sum({block.data_ptr(): block.nbytes() for block in blocks}.values())

    def sibling(self) -> "Adapter":
        """An adapter for another stream, with a fresh state of its own.

        It shares this one's weights, options and calibration. Calls to the two from several threads take turns.
        """
        with self._lock:
            other = self._unstarted(self.method.calibration, self._progress.seed)
            if self._started:
                other._start(self._network.image_shape)
            return other

    def reset(self) -> None:
        """Forget the stream. The calibration stays."""
        with self._lock:
            if self._started:
                self._progress.restore(self._fresh)

    def save(self, path: Path, notes: Snapshot | None = None) -> None:
        """Write the whole state, with the calibration. `load` then resumes exactly.

        `notes` are the caller's own plain values and tensors, such as its place in a stream. They go in the same file,
        so a crash cannot part them from the state.
        """
        with self._lock:
            self._write(path, self._progress.snapshot() if self._started else None, notes)

    def save_calibration(self, path: Path) -> None:
        """Write the summary of `source`, to be passed as `source` where the data is not at hand."""
        if not self.method.calibration:
            reason = "uses no source data" if self.method.card.source == "none" else "was given no `source`"
            raise OptionError(f"There is no calibration to save: {self.method.name} {reason}.")
        self._write(path, None)

    def load(self, path: Path) -> Snapshot:
        """Resume from a saved state of the same model, method and options. Returns the `notes` saved with it."""
        with self._lock, isolated(self._network.device, gradients=False):
            record = self._read(path, compared_options=self.method.option_names())
            # Built aside, so that a failure leaves this adapter as it was.
            loaded = self._unstarted(record["calibration"], record["settings"]["seed"])
            if record["image_shape"] is not None:
                loaded._start(record["image_shape"])
            if record["state"] is not None:
                loaded._progress.restore(record["state"])
            vars(self).update(vars(loaded))
            return record["notes"]

    def export(self) -> Frozen:
        """A module that computes what `predict` does now, in float32, and shares nothing with this adapter."""
        with self._lock, isolated(self._network.device, gradients=False):
            self._seed(self._progress.batches + 2)
            return Frozen(self.method, self._progress.guard if self._guarded else None, started=self._started)

    def train(self, mode: bool = True) -> Self:
        """Does nothing: calling the adapter always learns, and `predict` never does."""
        return self

    def eval(self) -> Self:
        """Does nothing: see `train`."""
        return self

    @property
    def _option_fields(self) -> tuple[dataclasses.Field, ...]:
        return dataclasses.fields(self.method.options)

    @contextmanager
    def _call(self, images: Tensor, *, learning: bool) -> Iterator[Tensor]:
        with self._lock, isolated(self._network.device, gradients=learning):
            self._network.check_weights()
            batch = checked_images(images, self._network.device)
            if not self._started:
                self._start(tuple(batch.shape[1:]))
            before = self._progress.snapshot()
            self._seed(self._progress.batches + 2)
            completed = False
            try:
                self.method.normalisation.observe(batch)
                yield batch
                completed = True
            except (RuntimeError, ValueError, AssertionError) as error:
                if isinstance(error, AcclimateError) or batch.shape[1:] == self._network.image_shape:
                    raise
                raise InputError(
                    f"The model fails on images of shape {tuple(batch.shape[1:])}, after taking "
                    f"{self._network.image_shape}: {error}"
                ) from error
            finally:
                if not (completed and learning):
                    self._progress.restore(before)

    def _checked(self, logits: Tensor) -> Tensor:
        if not logits.isfinite().all():
            raise AcclimateError(
                f"{self.method.name} gave logits that are not finite, so the batch was not learnt from. "
                "Check the scale of the input, lower the learning rate, or use precision='float32'."
            )
        return logits.detach().clone()

    def _seed(self, occasion: int) -> None:
        # Seeding from a counter leaves no generator state to save, and gives the same draws after a resume.
        mixed = np.random.SeedSequence([self._progress.seed, occasion]).generate_state(1)
        self.method.random.manual_seed(int(mixed[0]))

    def _unstarted(self, calibration: Snapshot, seed: int) -> "Adapter":
        with isolated(self._network.device, gradients=False):
            method = self.method.sibling(self._network, calibration)
        other = Adapter(method, None, preset=self._preset, guard=self._guarded, seed=seed)
        other._lock = self._lock  # The network is patched during each pass, so all who share it take turns.
        return other

    def _probe(self, image_shape: Any) -> None:
        if self._network.image_shape is None:
            self._network.probe(tuple(image_shape))

    def _start(self, image_shape: Any) -> None:
        with isolated(self._network.device, gradients=False):
            self._probe(image_shape)
            self._seed(1)
            self.method.begin()
        self._fresh = self._progress.snapshot()
        self._started = True

    def _calibrate(self, source: Iterable[Any]) -> Snapshot:
        batches = source_batches(source, self._network.device, labelled=self.method.card.source == "labelled")
        first = next(batches, None)
        if first is None:
            raise InputError("`source` holds no images. If it is a generator, it may have been used up already.")
        self._probe(first.images.shape[1:])
        self._seed(0)
        untouched = self.method.normalisation.snapshot()
        calibration = self.method.calibrate(map(self._observed, itertools.chain([first], batches)))
        # An adapter made from the calibration file starts in the same state as this one.
        self.method.normalisation.restore(untouched)
        return calibration

    def _observed(self, batch: SourceBatch) -> SourceBatch:
        classes = self._network.classes
        if (
            batch.labels is not None
            and (outside := batch.labels[(batch.labels < 0) | (batch.labels >= classes)]).numel()
        ):
            raise InputError(f"In `source`: the label {outside[0].item()} is outside the model's {classes} classes.")
        self.method.normalisation.observe(batch.images)
        return batch

    def _write(self, path: Path, state: Snapshot | None, notes: Snapshot | None = None) -> None:
        storage.write(
            path,
            {
                "version": __version__,
                "settings": self.settings,
                "image_shape": self._network.image_shape if self._started else None,
                "calibration": self.method.calibration,
                "state": state,
                "notes": notes or {},
            },
        )

    def _read(self, path: Path, compared_options: Iterable[str]) -> dict[str, Any]:
        record = storage.read_state(path, self._network.device)
        saved, own = record["settings"], storage.join_tensors(self.settings, {})
        if saved["method"] != own["method"]:
            raise StateError(f"{path} was written for the method {saved['method']!r}, not {own['method']!r}.")
        if saved["fingerprint"] != own["fingerprint"]:
            raise StateError(
                f"{path} was written for another model: its weights' fingerprint is {saved['fingerprint'][:12]}, "
                f"and this model's is {own['fingerprint'][:12]}."
            )
        _refuse_other_options(path, saved["options"], own["options"], compared_options)
        return record


def _refuse_other_options(path: Path, saved: Mapping[str, Any], own: Mapping[str, Any], names: Iterable[str]) -> None:
    differences = [
        f"{name}={saved[name]!r}, not {own[name]!r}" for name in names if saved.get(name, own[name]) != own[name]
    ]
    if differences:
        raise StateError(f"{path} was written with other options: {'; '.join(differences)}.")


def _describe(option: Any) -> str:
    return os.fspath(option) if isinstance(option, os.PathLike) else f"<{type(option).__name__}>"
