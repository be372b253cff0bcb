import math
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from acclimate.engine.state import State
from acclimate.methods import Card, Learner, register
from acclimate.methods.options import CIFAR_OPTIMISER, IMAGENET_OPTIMISER, LearningOptions, Positive
from acclimate.parts.defaults import by_class_count
from acclimate.parts.losses import ENTROPIES, EntropyName
from acclimate.parts.weighting import reliability

CITATION = "Niu et al., Efficient Test-Time Model Adaptation without Forgetting, ICML 2022"


@dataclass(frozen=True)
class ReliabilityOptions(LearningOptions):
    margin: Positive = 0.4
    """An image is reliable if its entropy is below `margin` · ln(classes)."""
    entropy: EntropyName = "shannon"


@dataclass(frozen=True)
class EtaOptions(ReliabilityOptions):
    similarity: Positive | None = None
    """A prediction is redundant if its cosine with the recent mean is this or more."""


@register
class Eta(Learner):
    name = "eta"
    card = Card(
        title="Entropy of reliable, non-redundant images",
        citation=CITATION,
        trains="norm affine",
        passes="1 forward, at most 1 backward",
        differences="Both thresholds follow the class count. A reset also clears the moving average.",
    )
    Options = EtaOptions
    presets = {
        "cifar10-c": CIFAR_OPTIMISER | {"similarity": 0.4},
        "cifar100-c": CIFAR_OPTIMISER | {"similarity": 0.1},
        "imagenet-c": IMAGENET_OPTIMISER | {"similarity": 0.05},
    }

    tendency: State[Tensor | None] = None
    """The moving average of the probabilities that were learnt from."""

    def start(self) -> None:
        classes = self.network.classes
        self.margin = self.options.margin * math.log(classes)
        # It must stay above 1/√classes, the cosine between a confident prediction and a uniform mean.
        similarity = by_class_count(classes, 0.4, 0.1, 0.05) * max(1, math.sqrt(10 / classes))
        self.similarity = self.options.similarity or similarity

    def step(self, images: Tensor) -> Tensor:
        logits = self.forward_and_learn(images, self._losses, self.penalty())
        if (chosen := self._chosen(logits)).any():
            mean = logits[chosen].softmax(1).mean(0)
            self.tendency = mean if self.tendency is None else self.tendency.lerp(mean, 0.1)
        return logits

    def _losses(self, logits: Tensor) -> Tensor:
        entropies = ENTROPIES[self.options.entropy](logits)
        return (reliability(entropies, self.margin) * entropies)[self._chosen(logits.detach())]

    def _chosen(self, logits: Tensor) -> Tensor:
        reliable = ENTROPIES[self.options.entropy](logits) < self.margin
        if self.tendency is None:
            return reliable
        return reliable & (F.cosine_similarity(self.tendency[None], logits.softmax(1)) < self.similarity)

    def penalty(self) -> Tensor | float:
        return 0.0
