from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from acclimate.engine.norms import BATCH, STORED
from acclimate.engine.optimiser import OptimiserName
from acclimate.methods import Card, Learner, register
from acclimate.methods.options import STANDARD_PRESETS, Fraction, LearningOptions
from acclimate.parts.losses import pseudo_label_loss


@dataclass(frozen=True)
class PseudoLabelOptions(LearningOptions):
    threshold: Fraction = 0
    """Only images whose top probability is above this are learnt from."""
    trains: Literal["affine", "all"] = "affine"
    statistics: Literal["batch", "stored"] = "batch"


@register
class PseudoLabel(Learner):
    name = "pl"
    card = Card(
        title="Hard pseudo-labels",
        citation="Lee, Pseudo-Label, ICML workshop 2013",
        trains="norm affine, or everything",
        passes="1 forward, 1 backward",
        differences="There is no official test-time form. The default is that of the continual tables; the preset "
        "`tea` is that of TEA's code, but skips a batch with no confident image.",
    )
    Options = PseudoLabelOptions
    presets = STANDARD_PRESETS | {
        "tea": {"optimiser": "adam", "lr": 1e-5, "threshold": 0.9, "trains": "all", "statistics": "stored"}
    }

    def trained_names(self) -> list[str]:
        return list(self.network.parameters) if self.options.trains == "all" else super().trained_names()

    def default_optimiser(self) -> tuple[OptimiserName, float]:
        return ("adam", 1e-5) if self.options.trains == "all" else super().default_optimiser()

    def start(self) -> None:
        self.norm = BATCH if self.options.statistics == "batch" else STORED

    def step(self, images: Tensor) -> Tensor:
        return self.forward_and_learn(images, self._losses)

    def _losses(self, logits: Tensor) -> Tensor:
        return pseudo_label_loss(logits)[logits.softmax(1).amax(1) > self.options.threshold]
