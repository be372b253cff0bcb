"""Label-free protection around any method: it is audited against the model before adaptation.

Two things go wrong in practice. Self-training *collapses*: predictions move from rare classes to popular ones. Batch
statistics *scatter* a batch that holds few classes, and confidence falls well below the frozen model's.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from acclimate.engine.drift import measure_drift
from acclimate.engine.network import Network
from acclimate.engine.norms import BATCH, NormMode
from acclimate.engine.state import Snapshot, State, Stateful

WINDOW = 256
"""The most audited images that one verdict rests on."""
ENOUGH = 64
"""The fewest audited images that can clear a method."""
LONGEST_PAUSE = 64
"""Unaudited images for each audited one. Pauses grow up to this while audits pass."""
GLANCE = 8
"""Images between looks for early signs."""
DOUBT, COLLAPSE = 1.0, 2.0
"""Standard errors of movement towards popular classes, at which the guard overrules and at which it rolls back."""
SCATTER = 0.1
"""How far batch statistics may lower the mean confidence."""


class Guarded(Protocol):
    network: Network
    norm: NormMode

    @property
    def audited(self) -> bool: ...
    def step(self, images: Tensor) -> Tensor: ...
    def predict(self, images: Tensor) -> Tensor: ...
    def restart(self) -> None: ...
    def snapshot(self) -> Snapshot: ...
    def restore(self, snapshot: Snapshot) -> None: ...


class Guard(Stateful):
    rollbacks: State[int] = 0
    overruled: State[int] = 0
    """Batches answered by the model before adaptation."""
    overruling: State[bool] = False
    """Whether the frozen model is standing in for the method."""
    drift: State[float | None] = None
    """The input's distance from the source at a recent audit, where the model has stored statistics to tell by."""
    pause: State[int] = 0
    """Sets the next wait. It grows with each audit passed or, while overruling, with each one failed."""
    wait: State[int] = 0
    """Images until the next routine audit."""
    evidence: State[Tensor | None] = None
    """For each recently audited image: the method's class, the reference's class, and the confidence lost."""
    recent: State[Tensor | None] = None
    """For each of the latest images: the method's class and confidence."""
    cleared: State[tuple[float, float]] = (1.0, 0.0)
    """The method's concentration and confidence when it last passed."""

    def step(self, method: Guarded, images: Tensor) -> Tensor:
        if self.overruling and self.wait >= len(images):
            self.overruled, self.wait = self.overruled + 1, self.wait - len(images)
            return method.network(images).logits
        before = method.snapshot()
        with method.network.watching(images) as frozen:
            logits = method.step(images).detach()
        if not logits.isfinite().all():
            self._roll_back(method)
            with torch.no_grad():
                return method.network(images).logits
        if not method.audited:
            return logits
        confidence, label = logits.softmax(1).max(1)
        self.recent = _latest(self.recent, torch.stack([label, confidence], 1), max(ENOUGH, len(images)))
        if self.wait > 0 and not (self.overruling or self._looks_worse(len(images))):
            self.wait = self.wait - len(images)
            return logits
        with torch.no_grad():
            return self._audit(method, images, logits, before, frozen[0] if frozen else None)

    def predict(self, method: Guarded, images: Tensor) -> Tensor:
        return method.network(images).logits if self.overruling else method.predict(images)

    def status(self) -> dict[str, Any]:
        return {"rollbacks": self.rollbacks, "overruled": self.overruled, "drift": self.drift}

    def _audit(
        self, method: Guarded, images: Tensor, logits: Tensor, before: Snapshot, frozen: Tensor | None
    ) -> Tensor:
        """`frozen` are the frozen model's logits, where the method has already worked them out."""
        stride = max(1, len(images) // ENOUGH)
        if len(images) >= GLANCE or self.evidence is None or self.overruling:  # Else once for a run of audits.
            self.drift = measure_drift(method.network, images[::stride])
        if method.norm is BATCH and method.network.has_batch_norm:
            reference = method.network(images, norm=BATCH).logits if before["updates"] > 0 else logits
            # Here the frozen model only gives a mean confidence, and a sample shows when that is far from the limit.
            frozen = method.network(images[::stride]).logits
            lost = _confidence_lost(frozen, reference[::stride]).repeat_interleave(stride)[: len(images)]
            if stride > 1 and lost.mean() > SCATTER / 2:
                frozen = method.network(images).logits
                lost = _confidence_lost(frozen, reference)
        else:
            frozen = reference = method.network(images).logits if frozen is None else frozen
            lost = frozen.new_zeros(len(images))
        rows = torch.stack([logits.argmax(1), reference.argmax(1), lost], 1)
        self.evidence = _latest(self.evidence, rows, WINDOW)
        adapted, unadapted = self.evidence[:, :2].long().T
        pull = pull_of_popular_classes(adapted, unadapted)
        scattered = self.evidence[-max(ENOUGH, len(images)) :, 2].mean().item() > SCATTER
        one_class = pull > DOUBT and _share_one_class(adapted, unadapted, logits.shape[1])

        was_overruling, self.overruling = self.overruling, scattered or one_class
        if self.overruling != was_overruling:
            self.pause = self.wait = 0
        if self.overruling:
            # Single images may scatter for ever, so the method is tried ever more seldom, down to once in 64 images.
            self.wait = min(self.pause // 2 * len(images), ENOUGH - len(images))
            self.overruled, self.pause = self.overruled + 1, min(self.pause + 1, 2 * ENOUGH)
            method.restore(before)  # Nothing sound can be learnt from this batch.
            return frozen if len(frozen) == len(images) else method.network(images).logits
        if pull <= DOUBT:
            if len(self.evidence) >= ENOUGH:
                growth = 2 if self.rollbacks else 4  # A method that has collapsed once is watched more closely.
                self.pause = min(growth * (self.pause + 1) - 1, LONGEST_PAUSE)
                self.wait = self.pause * max(ENOUGH, len(images))
                self.evidence, self.cleared = None, self._outlook()
            return logits
        # One audit in six raises a doubt by chance, so a doubt alone only shortens the pauses.
        self.overruled, self.wait, self.pause = self.overruled + 1, 0, self.pause // 2
        if pull > COLLAPSE:
            self._roll_back(method)
        return reference

    def _roll_back(self, method: Guarded) -> None:
        method.restart()
        self.rollbacks, self.evidence, self.wait, self.pause = self.rollbacks + 1, None, 0, 0

    def _outlook(self) -> tuple[float, float]:
        assert self.recent is not None
        return concentration(self.recent[:, 0].long()), self.recent[:, 1].mean().item()

    def _looks_worse(self, new_images: int) -> bool:
        """Signs that cost no forward pass, and bring the next audit forward."""
        if self.wait % GLANCE >= new_images:
            return False
        (concentrated, confidence), (was_concentrated, had_confidence) = self._outlook(), self.cleared
        return concentrated > 1.2 * was_concentrated + 0.005 or confidence < had_confidence - SCATTER


def concentration(labels: Tensor) -> float:
    """The chance that two different images have the same label."""
    counts = labels.bincount()
    return (counts * (counts - 1)).sum().item() / max(len(labels) * (len(labels) - 1), 1)


def pull_of_popular_classes(adapted: Tensor, unadapted: Tensor) -> float:
    """A paired z-score: where two labellings differ, is the adapted class the more popular among the other images?"""
    counts = torch.cat([adapted, unadapted]).bincount()
    gains = (counts[adapted] - counts[unadapted]).float()
    return (gains.sum() / gains.norm().clamp(min=1)).item()


def _confidence_lost(frozen: Tensor, reference: Tensor) -> Tensor:
    return frozen.softmax(1).amax(1) - reference.softmax(1).amax(1)


def _share_one_class(adapted: Tensor, unadapted: Tensor, classes: int) -> bool:
    """Whether the unadapted model, too, gives most images the adapted model's favourite class."""
    return (unadapted == adapted.bincount().argmax()).float().mean().item() > (1 + 1 / classes) / 2


def _latest(rows: Tensor | None, new_rows: Tensor, count: int) -> Tensor:
    return (new_rows if rows is None else torch.cat([rows, new_rows]))[-count:]
