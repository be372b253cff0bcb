from torch import Tensor

from acclimate.methods import Card, Learner, register
from acclimate.methods.options import STANDARD_PRESETS
from acclimate.parts.losses import opinion_entropy


@register
class Come(Learner):
    name = "come"
    card = Card(
        title="Conservative entropy minimisation",
        citation="Zhang et al., COME: Test-time Adaption by Conservatively Minimizing Entropy, ICLR 2025",
        trains="norm affine",
        passes="1 forward, 1 backward",
        differences="The class count is the model's, not 1,000, and large logits cannot overflow. This is COME on "
        '`tent`; pass `entropy="come"` to `eta`, `eata` or `sar` for the other forms.',
    )
    presets = STANDARD_PRESETS | {"imagenet-c-vit": {"optimiser": "sgd", "lr": 1e-3}}

    def step(self, images: Tensor) -> Tensor:
        return self.forward_and_learn(images, opinion_entropy)
