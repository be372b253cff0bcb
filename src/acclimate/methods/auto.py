"""The default method: restore the input, align the features, and do neither unless the images call for it."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from acclimate.engine.inputs import SourceBatch
from acclimate.engine.state import Snapshot, State
from acclimate.methods import Card, Method, register
from acclimate.parts.alignment import Aligning
from acclimate.parts.backlog import Backlog
from acclimate.parts.change import ChangeDetector
from acclimate.parts.crowding import MANY_CLASSES, narrowness, spreads
from acclimate.parts.domain import DomainStatistics, imbalance, imbalance_of, skew
from acclimate.parts.verdict import Trial, plainly_better
from acclimate.restoration import spectrum
from acclimate.restoration.priors import load_prior
from acclimate.restoration.recipe import SMALLEST_SIDE, Recipe, restore, search

GROUP = 32
"""Smaller batches are answered at once with what is known, and learnt from together once there are this many."""
REST = 3
"""Groups that are only answered, for each that is learnt from, once a domain is well known."""
IMAGES_PER_REST = 64
"""Small batches are passed over again to learn, so they rest a group more for every so many images learnt from."""
FIRST_PAUSE, LONGEST_PAUSE = 2048, 32768
"""Images between plans within one domain. The pause doubles."""
NO_DRIFT = 0.03
SURE = 0.9
"""A prediction this confident needs no second view."""
CLOSE_CALL = 1.0
"""Among many classes few predictions are sure, but a second view seldom overturns a lead of this many logits."""
LARGEST_ODDS = 10
"""How much a run of one class may favour that class."""


@dataclass(frozen=True)
class AutoOptions:
    prior: Any = None
    """The id or folder of a pixel-space diffusion model, or a file from `acclimate train-prior`."""
    restore: bool = True
    mirror: bool = True
    follow_runs: bool = True
    """Favour the recent classes when classes come in runs."""


@register
class Auto(Method):
    name = "auto"
    card = Card(
        title="Restore, then align",
        citation="This project",
        needs="nothing; better with source images",
        passes="1 forward, 1 more for unsure images, and a search at each new domain",
        source="optional",
        published=False,
        predicts_after_update=True,
    )
    Options = AutoOptions
    audited = False  # It trains nothing that could collapse, and each plan is tested against the frozen model.

    until_plan: State[int] = 0
    pause: State[int] = FIRST_PAUSE
    rest: State[int] = 0
    frozen: State[bool] = True
    recipe: State[Recipe] = {}
    mirror: State[bool] = False
    recent_classes: State[Tensor]
    recent_skew: State[float] = 0.0
    domains: State[int] = 0

    def check(self) -> None:
        self.prior = load_prior(self.options.prior, self.network.device, self.network.dtype)

    def calibrate(self, source: Iterator[SourceBatch]) -> Snapshot:
        norms = self.network.norms
        measured = {name: (torch.empty(0), torch.empty(0)) for name in norms if norms[name].kind != "layer"}
        count, summaries, logits = 0, dict[str, Tensor](), torch.zeros(())
        powers: dict[torch.Size, tuple[int, Tensor]] = {}
        for images, _ in source:
            count += len(images)
            share = len(images) / count
            mode = Aligning(measured, summaries, share=share, chance=0, trust=dict.fromkeys(measured, 0))
            logits = logits * (1 - share) + self.network(images, norm=mode).logits.mean(0) * share
            summaries = mode.summaries
            if self.normalisation.known:
                power = spectrum.mean_power(self.normalisation.to_pixels(images)) * len(images)
                seen, total = powers.get(power.shape, (0, torch.zeros(())))
                powers[power.shape] = seen + len(images), total + power
        commonest = max(powers.values(), key=lambda entry: entry[0], default=None)
        return {
            "moments": {name: (summary[0], summary[1]) for name, summary in summaries.items()},
            "logits": logits,
            "power": None if commonest is None else commonest[1] / commonest[0],
        }

    def start(self) -> None:
        network = self.network
        self.pending, self.sample = Backlog(), Backlog()
        self.detector, self.trial = ChangeDetector(), Trial()
        self.domain = DomainStatistics(network, self.calibration.get("moments", {}), self.calibration.get("logits"))
        self.recent_classes = torch.full((network.classes,), 1 / network.classes, device=network.device)

    @torch.no_grad()
    def step(self, images: Tensor) -> Tensor:
        if (group := self.pending.gather(images, GROUP)) is not None:
            assumed = self._follow_domain(group, gathered=len(images) < GROUP)
            answered = len(group) - len(images)
            may_rest = self.domain.count > 0 if answered else self.domain.well_known
            self.rest = max(0, self.rest - 1) if may_rest else 0
            if self.trial.running or not (self.frozen or self.rest):
                return self._learn(group, assumed, answered)
        return self.predict(images, noting=True)

    def predict(self, images: Tensor, *, noting: bool = False) -> Tensor:
        if not self.frozen:
            images = self._restored(images)
        logits = self.network(images).logits if self.frozen else self.domain.logits(images)
        if noting:
            self._note_classes(logits)
        return logits if self.frozen else self._refined(images, logits)

    def status(self) -> dict[str, Any]:
        return {
            "drift": self.domain.drift,
            "frozen": self.frozen,
            "restoration": [] if self.frozen else list(self.recipe),
            "mirror": self.mirror and not self.frozen,
            "follows_runs": self.options.follow_runs and self.recent_skew > 0.25 and not self.frozen,
            "domains": self.domains,
        }

    def _learn(self, group: Tensor, assumed: float, answered: int) -> Tensor:
        restored = self._restored(group)
        logits = self.domain.learn(restored, assumed)
        rest = self.domain.count // IMAGES_PER_REST if answered else REST
        self.rest, self.updates = rest + 1, self.updates + 1
        if self.trial.running:
            frozen = self.network(group).logits
            self.frozen = not self.trial.favours(logits, frozen, provisional=skew(assumed) > 0.25)
            logits = frozen if self.frozen else logits
        logits = logits[answered:]
        self._note_classes(logits)
        return logits if self.frozen else self._refined(restored[answered:], logits)

    def _follow_domain(self, group: Tensor, *, gathered: bool) -> float:
        """Plan afresh at a change of domain, and now and then. Returns the imbalance of classes to assume."""
        pixels = self.normalisation.to_pixels(group) if self.normalisation.known else group / 4
        runs = max(self.recent_skew, skew(self.domain.imbalance) if self.domain.count else 0)
        if changed := self.detector.observe(pixels, runs):
            self.domain.forget()
            self.sample.clear()
            self.until_plan, self.pause, self.domains = 0, FIRST_PAUSE, self.domains + 1
        self.until_plan = self.until_plan - len(group)
        if self.until_plan >= 0:
            return self.domain.imbalance
        wanted = 96 if group[0, 0].numel() <= 96 * 96 else GROUP
        straddles = changed and gathered and self.domains > 1  # Its first images are likely from the last domain.
        if not straddles and (sample := self.sample.gather(group, wanted)) is not None:
            self.until_plan, self.pause = self.pause, min(2 * self.pause, LONGEST_PAUSE)
            return self._plan(sample[-wanted:])
        return self._plan(group) if changed and len(group) < wanted else self.domain.imbalance

    def _plan(self, images: Tensor) -> float:
        # Aligning every layer makes any batch look balanced, so the class mix is judged from the cautious side.
        assumed = self.domain.imbalance if self.domain.count else imbalance_of(self.domain.rehearse(images, 1.0)[0])
        self.domain.caution = 0.0
        plain, drift = self.domain.rehearse(images, assumed)
        recipe, restored, logits = self._search(images, plain, assumed)
        if recipe.keys() != self.recipe.keys() or self.domain.count < len(images):
            self.recipe = recipe
            self.domain.forget()
            assumed = imbalance_of(logits)
        self.domain.drift = drift

        self.frozen = not recipe and drift < NO_DRIFT
        if self.frozen:
            self.trial.begin(running=False)
            return assumed
        cautious = self._set_caution(restored, logits, assumed) if self.network.classes > MANY_CLASSES else None
        # Stored statistics can miss clean images, as augmentation leaves them. Measured ones cannot.
        measured_drift = bool(self.calibration.get("moments")) and drift >= NO_DRIFT
        settled = (measured_drift and assumed == self.domain.caution == 0) or plainly_better(logits, plain)
        self.trial.begin(running=not (settled or self._frozen_model_piles_up(images, logits, cautious)))
        if self.options.mirror and skew(assumed) < 0.5:  # A run of noughts proves nothing.
            self.mirror = self._mirroring_is_safe(restored, logits, assumed)
        return assumed

    def _set_caution(self, images: Tensor, aligned: Tensor, assumed: float) -> Tensor:
        """Allow for a narrow choice among many classes. Returns the logits with only the shallow layers aligned."""
        self.domain.caution = 1.0
        cautious, _ = self.domain.rehearse(images, assumed)
        self.domain.caution = narrowness(aligned) if self.domain.source else float(not spreads(aligned, cautious))
        return cautious

    def _frozen_model_piles_up(self, images: Tensor, adapted: Tensor, cautious: Tensor | None) -> bool:
        """Far from its source a frozen model can be sure and wrong, so that a trial would favour it."""
        if skew(imbalance_of(adapted)) >= 0.5:
            return False
        frozen = self.network(images).logits
        if cautious is not None:
            return spreads(cautious, frozen)
        return imbalance_of(frozen) > 2 * imbalance_of(adapted) + 0.003

    def _search(self, images: Tensor, logits: Tensor, assumed: float) -> tuple[Recipe, Tensor, Tensor]:
        """The best recipe, the images that it gives, and their logits."""
        normalisation = self.normalisation
        if self.options.restore and not normalisation.known:
            warnings.warn("auto cannot restore images that are not in [0, 1]: pass `mean` and `std`.", stacklevel=2)
        if not (self.options.restore and self._can_restore(images)):
            return {}, images, logits

        def classify(pixels: Tensor) -> Tensor:
            return self.domain.rehearse(normalisation.from_pixels(pixels), assumed)[0]

        pixels, power = normalisation.to_pixels(images), self.calibration.get("power")
        recipe, pixels, logits = search(pixels, logits, classify, self.prior, power)
        return recipe, normalisation.from_pixels(pixels), logits

    def _mirroring_is_safe(self, images: Tensor, logits: Tensor, assumed: float) -> bool:
        """Not for digits, letters or arrows: the surest images must keep their class in a mirror."""
        images, logits = images[:64], logits[:64]
        mirrored, _ = self.domain.rehearse(images.flip(-1), assumed)
        surest = logits.softmax(1).amax(1).topk(len(logits) // 3).indices
        return (mirrored[surest].argmax(1) == logits[surest].argmax(1)).float().mean().item() >= 0.85

    def _can_restore(self, images: Tensor) -> bool:
        return self.normalisation.known and min(images.shape[2:]) >= SMALLEST_SIDE

    def _restored(self, images: Tensor) -> Tensor:
        if not (self.recipe and self._can_restore(images)):
            return images
        return self.normalisation.from_pixels(restore(self.normalisation.to_pixels(images), self.recipe, self.prior))

    def _note_classes(self, logits: Tensor) -> None:
        # A moving average at this rate is as noisy as the mean of one group.
        share = min(1.0, 2 * len(logits) / (GROUP + len(logits)))
        self.recent_classes = self.recent_classes.lerp(logits.softmax(1).mean(0), share)
        self.recent_skew = skew(imbalance(self.recent_classes, max(len(logits), GROUP)))

    def _refined(self, images: Tensor, logits: Tensor) -> Tensor:
        unsure = _unsure(logits)
        if self.mirror and torch.compiler.is_exporting():  # A graph cannot pass over the sure images.
            logits = torch.where(unsure[:, None], (logits + self.domain.logits(images.flip(-1))) / 2, logits)
        elif self.mirror and unsure.any():
            logits = logits.index_put((unsure,), (logits[unsure] + self.domain.logits(images[unsure].flip(-1))) / 2)
        if self.options.follow_runs and self.domain.classes is not None:
            # A class that is always ahead may be the shift's doing, and must not be reinforced.
            lead = (self.recent_classes - self.domain.classes).clamp(min=0)
            logits = logits + ((LARGEST_ODDS - 1) * self.recent_skew * lead).log1p()
        return logits


def _unsure(logits: Tensor) -> Tensor:
    if logits.shape[1] <= MANY_CLASSES:
        return logits.softmax(1).amax(1) < SURE
    first, second = logits.topk(2).values.unbind(1)
    return first - second < CLOSE_CALL
