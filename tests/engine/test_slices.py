"""Large batches passed in slices, and single images passed through packed kernels."""

import pytest
import tiny
import torch
from torch import nn

import acclimate
from acclimate.engine.kernels import choice, packing


@pytest.fixture(autouse=True)
def small_slices_in_float32(monkeypatch):
    monkeypatch.setattr(choice, "SLICE_PER_THREAD", 1)
    monkeypatch.setattr("acclimate.engine.network.choose_dtype", lambda *_: torch.float32)


def run(model, method, precision, **options):
    """The logits of a short stream, and the batch sizes that the model saw in the last call."""
    sizes = []
    hook = model.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    adapter = acclimate.adapt(model, method, source=tiny.source(), precision=precision, guard=False, **options)
    hook.remove()
    logits = []
    for batch in tiny.stream(3, count=7):
        sizes.clear()
        logits.append(adapter(batch))
    return torch.cat(logits), sizes


@pytest.mark.parametrize("kind", ["gn", "ln"])
@pytest.mark.parametrize(
    ("method", "options"), [("tent", {}), ("come", {}), ("pl", {"threshold": 0.9}), ("eta", {}), ("eata", {})]
)
def test_learning_in_slices_takes_the_same_steps(kind, method, options):
    options = {"optimiser": "sgd", "lr": 1e-3, **options}
    sliced, sizes = run(tiny.model(kind), method, "auto", **options)
    whole, _ = run(tiny.model(kind), method, "float32", **options)
    assert sizes == [3, 2, 2]
    learnt = whole - run(tiny.model(kind), "source", "float32")[0]
    assert (sliced - whole).norm() < 0.05 * learnt.norm()


@pytest.mark.parametrize(("method", "sizes"), [("source", [3, 2, 2]), ("neo", [3, 2, 2]), ("bn", [7]), ("tent", [7])])
def test_only_passes_without_batch_statistics_are_sliced(method, sizes):
    logits, seen = run(tiny.model("bn"), method, "auto")
    assert seen == sizes
    torch.testing.assert_close(logits, run(tiny.model("bn"), method, "float32")[0], atol=5e-3, rtol=0)


class Centring(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize("mixer", [Centring(), nn.BatchNorm2d(3, track_running_stats=False)])
@pytest.mark.parametrize("method", ["source", "tent"])
def test_a_model_that_mixes_its_images_gets_the_whole_batch(mixer, method):
    assert run(nn.Sequential(mixer, tiny.model("gn")), method, "auto")[1] == [7]


def wide_model():
    layers = nn.Conv2d(3, 256, 1), nn.BatchNorm2d(256), nn.Conv2d(256, 128, 3, stride=2, padding=1), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, tiny.CLASSES)).eval()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_packed_kernels_give_the_models_own_logits_at_any_size(monkeypatch, dtype, tolerance):
    model = tiny.seeded(wide_model)
    if not packing.suits(nn.Conv2d(256, 128, 3, dtype=dtype)):
        pytest.skip(f"oneDNN has no {dtype} here")
    monkeypatch.setattr("acclimate.engine.network.choose_dtype", lambda *_: dtype)
    adapter = acclimate.adapt(model, "source")
    for side in 16, 9, 16:
        image = tiny.images(1, side=side)
        torch.testing.assert_close(adapter(image), model(image), atol=tolerance, rtol=0)
        assert len(adapter._network._choice.taps(image)["2"].packed) == 1


def test_an_image_too_small_for_a_packed_kernel_is_refused_by_name():
    model = tiny.seeded(wide_model)
    model[2].padding = (0, 0)
    adapter = acclimate.adapt(model, "source")
    adapter(tiny.images(1))
    with pytest.raises(acclimate.InputError, match=r"shape \(3, 2, 2\)"):
        adapter(tiny.images(1, side=2))


@pytest.mark.parametrize("trains", ["affine", "all"])
def test_packed_kernels_are_passed_over_when_learning(trains):
    options = {"trains": trains, "statistics": "stored", "optimiser": "sgd", "lr": 0.1, "guard": False}
    ours, reference = (
        acclimate.adapt(tiny.seeded(wide_model), "pl", precision=precision, **options)
        for precision in ("auto", "float32")
    )
    for image in tiny.images(3).split(1):
        torch.testing.assert_close(ours(image), reference(image), atol=1e-4, rtol=0)
        torch.testing.assert_close(ours.predict(image), reference.predict(image), atol=1e-4, rtol=0)
