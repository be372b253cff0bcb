from torch import Tensor

from acclimate.methods import Card, Learner, register
from acclimate.methods.options import STANDARD_PRESETS
from acclimate.parts.losses import entropy


@register
class Tent(Learner):
    name = "tent"
    card = Card(
        title="Entropy minimisation",
        citation="Wang et al., Tent: Fully Test-Time Adaptation by Entropy Minimization, ICLR 2021",
        trains="norm affine",
        passes="1 forward, 1 backward",
        differences="Also trains GroupNorm, LayerNorm and RMSNorm. Dropout stays off.",
    )
    presets = STANDARD_PRESETS

    def step(self, images: Tensor) -> Tensor:
        return self.forward_and_learn(images, entropy)
