"""`auto` on real images and trained models: it helps under a shift, and does no harm without one."""

import functools

import pytest
import tiny
import torch

import acclimate
from acclimate.data.batches import batched, pictures
from acclimate.data.readers import open_images
from acclimate.demo import WEIGHTS
from acclimate.demo.digits import HELD_OUT, Digits
from acclimate.methods.auto import _unsure


def read(images, model, count):
    batch = next(batched(pictures(images.samples(images.rows()[:count]), model.prepare, print), count))
    return batch.pixels, torch.tensor(images.labels[:count])


@functools.cache
def digits():
    model = acclimate.load_model(WEIGHTS)
    return model, *read(Digits(HELD_OUT), model, 320)


def adapt(model, method="auto", **options):
    return acclimate.adapt(model.module, method, mean=model.mean, std=model.std, **options)


def error(adapter, model, pixels, labels, batch_size=64):
    logits = torch.cat([adapter(model.normalise(batch)) for batch in pixels.split(batch_size)])
    return 100 * (logits.argmax(1) != labels).float().mean().item()


@pytest.mark.parametrize("order", ["shuffled", "sorted", "one class"])
def test_clean_images_get_the_frozen_models_accuracy(order):
    model, pixels, labels = digits()
    rows = {"shuffled": slice(None), "sorted": labels.argsort(), "one class": (labels == 3).nonzero()[:, 0].repeat(4)}
    stream = model, pixels[rows[order]], labels[rows[order]]
    assert error(adapt(model), *stream) <= error(adapt(model, "source"), *stream) + 0.5


def test_it_mends_a_shift_never_mirrors_digits_and_then_returns_to_the_frozen_model():
    model, pixels, labels = digits()
    adapter, frozen, shifted = adapt(model), adapt(model, "source"), acclimate.corrupt(pixels, "contrast", 5)
    assert error(adapter, model, shifted, labels) < error(frozen, model, shifted, labels) / 4
    assert (adapter.status()["frozen"], adapter.status()["mirror"]) == (False, False)
    error(adapter, model, pixels, labels)
    clean = model.normalise(pixels[:8])
    assert torch.equal(adapter.predict(clean), frozen.predict(clean))
    assert (adapter.status()["domains"], adapter.status()["frozen"]) == (2, True)


def test_single_images_are_learnt_from_with_a_bounded_number_of_passes():
    model, pixels, labels = digits()
    adapter, shifted, passes = adapt(model), acclimate.corrupt(pixels, "contrast", 5), []
    in_batches = error(adapt(model), model, shifted, labels)
    error(adapter, model, shifted.repeat(2, 1, 1, 1), labels.repeat(2), batch_size=32)
    adapter.method.network.module.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0])))
    assert error(adapter, model, shifted[:256], labels[:256], batch_size=1) <= in_batches + 3
    assert sum(passes) <= 1.25 * 256


def test_a_plan_that_will_last_is_made_from_the_new_domains_images_alone(monkeypatch):
    model, pixels, labels = digits()
    adapter, samples = adapt(model), []
    plan = adapter.method._plan
    monkeypatch.setattr(adapter.method, "_plan", lambda images: samples.append(images) or plan(images))
    stream = torch.cat([pixels[:100], acclimate.corrupt(pixels[100:260], "contrast", 5)])
    error(adapter, model, stream, labels[:260], batch_size=4)
    assert (adapter.status()["domains"], len(samples[-1])) == (2, 96)
    assert samples[-1].std((2, 3)).max() < model.normalise(pixels).std((2, 3)).min() / 2


def test_many_classes_get_a_second_view_only_on_a_close_call():
    logits = torch.zeros(3, 1000)
    logits[:, 0], logits[:, 1] = 3, torch.tensor([0.0, 1.9, 2.1])
    assert _unsure(logits).tolist() == [False, False, True]
    assert _unsure(logits[:, :3]).tolist() == [False, True, True]  # Top probabilities of 0.91, 0.72 and 0.69.


def test_input_of_unknown_normalisation_is_aligned_but_never_restored():
    adapter = acclimate.adapt(tiny.model("bn"))
    with pytest.warns(UserWarning, match="`mean` and `std`"):
        adapter(tiny.images(96) * 8 - 4)
    assert adapter.status()["restoration"] == []


def test_a_missing_or_foreign_prior_is_named():
    for path, cause in ("absent.safetensors", "does not exist"), (WEIGHTS, "not a prior"):
        with pytest.raises(acclimate.OptionError, match=cause):
            acclimate.adapt(tiny.model("bn"), prior=path)


@pytest.mark.parametrize(("name", "by_class"), [("cifar10-wrn16-2", True), ("cifar10-resnet26-gn", False)])
def test_noisy_photographs_lose_half_their_error(real_data, name, by_class):
    model = acclimate.load_model(real_data / "models" / f"{name}.safetensors")
    pixels, labels = read(open_images(real_data / "data" / "cifar10-test.parquet"), model, 256)
    rows = labels.argsort() if by_class else slice(None)
    stream = model, acclimate.corrupt(pixels, "gaussian_noise", 5)[rows], labels[rows]
    adapter = adapt(model)
    assert error(adapter, *stream) < error(adapt(model, "source"), *stream) / 2
    assert "denoise" in adapter.status()["restoration"]


def test_mixed_domains_are_restored_image_by_image(real_data):
    model = acclimate.load_model(real_data / "models" / "cifar10-wrn16-2.safetensors")
    pixels, labels = read(open_images(real_data / "data" / "cifar10-test.parquet"), model, 256)
    for start, name in enumerate(["speckle_noise", "gaussian_blur", "contrast"]):
        pixels[start::4] = acclimate.corrupt(pixels[start::4], name, 5)
    adapter, stream = adapt(model), (model, pixels, labels, 128)
    assert error(adapter, *stream) < error(adapt(model, "bn"), *stream) / 2
    assert adapter.status()["restoration"] == ["each"]


class ManyClasses(torch.nn.Module):
    """Passes an image's first 1,000 values on as logits, so that a test can write them."""

    def forward(self, images):
        return 20 * images.flatten(1)[:, :1000]


@pytest.mark.parametrize(("fault", "frozen"), [(0.0, True), (0.3, False)])
def test_many_logits_are_recentred_only_if_that_spreads_a_pile(fault, frozen):
    random = torch.Generator().manual_seed(0)
    labels = torch.randint(1000, (192,), generator=random)
    values = 0.2 + 0.03 * torch.randn(192, 1200, generator=random) + 0.006 * torch.randn(1200, generator=random)
    values[range(192), labels] += 0.3
    values[:, :100] += fault
    adapter = acclimate.adapt(ManyClasses(), restore=False, mirror=False, precision="float32")
    logits = torch.cat([adapter(batch) for batch in values.view(-1, 3, 20, 20).split(64)])
    assert adapter.status()["frozen"] == frozen
    assert (logits.argmax(1) == labels).float().mean() > 0.95
