"""The tuned path against PyTorch's own functions and against the float32 reference."""

import copy

import pytest
import timm
import tiny
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import acclimate
from acclimate.engine import kernels
from acclimate.engine.kernels import allocation, choice, convolution, winograd
from acclimate.engine.network import Network
from acclimate.engine.norms import BATCH, moments


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(choice, "SMALLEST_PASS", 1)
    monkeypatch.setattr(choice, "LARGE_PASS", 1)
    monkeypatch.setattr(kernels, "SMALLEST_TENSOR", 1)
    monkeypatch.setattr(convolution, "SMALLEST_INPUT", 1)
    monkeypatch.setattr(allocation, "SMALLEST_BYTES", 1)


def noise(*shape, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))
    return values.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else values


def gap(ours, reference):
    return ((ours.double() - reference.double()).norm() / reference.double().norm()).item()


def derivatives(function, operands, *, tuned, lean=False, order=1):
    """The output and its gradients by every operand; at order 2, the gradients of the gradients' squared norm."""
    operands = [operand.detach().requires_grad_() for operand in operands]
    if tuned:
        with kernels.TunedKernels(lean=lean):
            output = function(*operands)
    else:
        output = function(*(operand.double() for operand in operands))
    loss = (output.float().square() * noise(*output.shape, seed=7)).sum()
    if order == 2:
        loss = sum(part.square().sum() for part in torch.autograd.grad(loss, operands, create_graph=True))
    return output, *torch.autograd.grad(loss, operands)


def assert_matches(function, operands, tolerance, **options):
    ours = derivatives(function, operands, tuned=True, **options)
    reference = derivatives(function, operands, tuned=False, **options)
    assert max(map(gap, ours, reference)) < tolerance


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 5), st.integers(1, 17), st.integers(1, 17))
def test_winograd_is_a_convolution_at_any_size(count, before, after, height, width):
    x, kernel, bias = noise(count, before, height, width), noise(after, before, 3, 3, seed=1), noise(after)
    torch.testing.assert_close(
        winograd.convolve(x, kernel, bias), F.conv2d(x, kernel, bias, padding=1), atol=3e-4, rtol=0
    )


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ((6, 4, 3, 3), {"padding": 1}),
        ((6, 4, 1, 5), {"padding": (0, 2)}),
        ((6, 4, 3, 3), {}),
        ((6, 4, 3, 3), {"padding": [1], "stride": 2}),
        ((6, 4, 3, 3), {"padding": 1, "dilation": 2}),
        ((6, 2, 3, 3), {"padding": 1, "groups": 2}),
        ((6, 4, 1, 1), {}),
        ((6, 4, 3, 3), {"padding": "same"}),
    ],
)
def test_convolution_has_the_right_derivatives(at_any_size, kernel, options, order):
    operands = noise(3, 4, 9, 8), noise(*kernel), noise(6)
    assert_matches(lambda *tensors: F.conv2d(*tensors, **options), operands, 1e-5, order=order, lean=True)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("side", [1, 3])
def test_a_wide_convolution_may_be_changed_in_place(at_any_size, side, order):
    operands = noise(8, 128, 15, 16), noise(136, 128, side, side) / 32
    assert_matches(lambda x, w: F.conv2d(x, w, padding=side // 2).mul_(2), operands, 1e-4, order=order, lean=True)


def test_a_wide_convolution_keeps_the_layout_of_its_input(at_any_size):
    with kernels.TunedKernels(lean=True):
        output = F.conv2d(noise(8, 128, 16, 16).contiguous(), noise(128, 128, 3, 3).contiguous(), padding=1)
    assert output.is_contiguous()


@pytest.mark.parametrize(
    ("dtype", "order", "tolerance"), [(torch.float32, 1, 1e-5), (torch.float32, 2, 1e-4), (torch.bfloat16, 1, 0.02)]
)
@pytest.mark.parametrize("side", [5, 32])
def test_group_norm_has_the_right_derivatives(at_any_size, side, dtype, order, tolerance):
    operands = (2 * noise(3, 12, side, side + 1) + 1).to(dtype), noise(12), noise(12, seed=1)
    assert_matches(lambda x, *affine: F.group_norm(x, 4, *affine), operands, tolerance, order=order)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    "pool",
    [
        lambda x: x.mean((2, 3), keepdim=True),
        lambda x: torch.mean(x, dim=[-1, -2]).mul_(2),
        lambda x: x.mean((2, 3), True),
        lambda x: x.mean((1, 2)),
        lambda x: x.mean(axis=(2, 3), dtype=x.dtype),
        lambda x: x.mean().view(1),
        lambda x: F.adaptive_avg_pool2d(x, 1),
        lambda x: F.adaptive_avg_pool2d(x, (None, 1)),
    ],
)
def test_pooling_has_the_right_derivatives(at_any_size, pool, order):
    x = noise(3, 4, 5, 6)
    assert derivatives(pool, [x], tuned=True)[0].shape == pool(x).shape
    assert_matches(pool, [x], 1e-5, order=order)


@pytest.mark.parametrize("pool", [lambda x: x.mean((2, 3), keepdim=True), nn.AdaptiveAvgPool2d(1)])
def test_squeeze_and_excitation_keeps_its_gradient_in_channels_last(at_any_size, pool):
    def excited(x):
        return x * pool(x).sigmoid()

    gradient = derivatives(excited, [noise(3, 4, 5, 6)], tuned=True)[1]
    assert gradient.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("options", [{}, {"scale": 0.2, "attn_mask": None, "dropout_p": 0.0}, {"is_causal": True}])
def test_bfloat16_attention_has_the_right_gradients(at_any_size, options):
    operands = [noise(3, 2, 10, 8, seed=seed).bfloat16().contiguous() for seed in range(3)]
    assert_matches(lambda *tensors: F.scaled_dot_product_attention(*tensors, **options), operands, 0.02)


@pytest.mark.parametrize(
    ("function", "tolerance"),
    [
        (F.relu, 1e-6),
        (lambda x: (2 * x).relu_(), 1e-6),
        (lambda x: F.max_pool2d(x, 3, 2, 1), 1e-6),
        (F.gelu, 0.01),
        (lambda x: F.silu(2 * x, inplace=True), 0.01),
        (lambda x: F.layer_norm(x, (8,)), 0.01),
        (lambda x: F.batch_norm(x, None, None, training=True), 0.01),
        (lambda x: F.scaled_dot_product_attention(*[x.contiguous()] * 3), 0.02),
    ],
)
def test_keeping_less_changes_no_output_and_hardly_any_gradient(function, tolerance):
    x = noise(4, 6, 8, 8)
    assert torch.equal(derivatives(function, [x], tuned=True, lean=True)[0], function(x))
    assert_matches(function, [x], tolerance, lean=True)


def test_feature_maps_are_not_kept_for_the_backward_pass(at_any_size):
    def surviving_feature_maps(precision):
        network, storages = Network(tiny.model("bn"), precision), []
        network.probe((3, 16, 16))

        def note(forward, x):
            output = forward(x)
            storages.append(torch.multiprocessing.reductions.StorageWeakRef(output.untyped_storage()))
            return output

        weights = {name: network.parameters[name].clone().requires_grad_() for name in network.affine_names()}
        logits = network(tiny.images(), weights, BATCH, {"2": note, "5": note}).logits
        assert logits.requires_grad
        return sum(not storage.expired() for storage in storages)

    assert (surviving_feature_maps("float32"), surviving_feature_maps("auto")) == (2, 0)


def first_gradient(model, method, precision, side=16):
    adapter = acclimate.adapt(model, method, precision=precision, guard=False, optimiser="sgd")
    logits = adapter(tiny.images(32, side=side))
    return logits, adapter.method.optimiser.average  # After one step of SGD, the momentum is the gradient.


@pytest.mark.parametrize("precision", ["auto", "bfloat16"])
@pytest.mark.parametrize("kind", ["bn", "gn", "ln"])
def test_a_step_follows_the_reference(at_any_size, kind, precision):
    ours, reference = (first_gradient(tiny.model(kind), "tent", chosen) for chosen in (precision, "float32"))
    assert gap(ours[0], reference[0]) < 0.1
    assert F.cosine_similarity(ours[1], reference[1], dim=0) > 0.9


@pytest.mark.parametrize("method", ["cotta", "sar", "tea"])
def test_resume_is_exact(at_any_size, method, tmp_path):
    options = {"cotta": {"views": 2}, "tea": {"sampler_steps": 1, "buffer_images": 24}}.get(method, {})
    first, second = (acclimate.adapt(tiny.model("bn"), method, guard=False, **options) for _ in range(2))
    batches = tiny.stream(3)
    first(batches[0])
    first.save(tmp_path / "state")
    second.load(tmp_path / "state")
    assert all(torch.equal(first(batch), second(batch)) for batch in batches[1:])


def test_gradient_checkpointing_changes_nothing():
    model = tiny.seeded(lambda: timm.create_model("test_resnet", num_classes=5, zero_init_last=False))
    checkpointed = copy.deepcopy(model)
    checkpointed.set_grad_checkpointing()
    assert tiny.same(first_gradient(checkpointed, "tent", "float32"), first_gradient(model, "tent", "float32"))


def test_a_parametrised_norm_keeps_its_parametrisation():
    model = tiny.model("bn")
    nn.utils.parametrize.register_parametrization(model[1], "weight", nn.Tanh())
    model[8].p = 0
    logits = acclimate.adapt(model, "bn", precision="float32", guard=False)(tiny.images())
    torch.testing.assert_close(logits, model(tiny.images()), atol=1e-4, rtol=0)


def test_channels_last_moments_and_their_gradients():
    x = (noise(6, 5, 4, 4) + 3).requires_grad_()
    ours, reference = moments(x, unbiased=True), torch.var_mean(x, (0, 2, 3))[::-1]
    torch.testing.assert_close(ours, reference)
    torch.testing.assert_close(*(torch.autograd.grad((m * v).sum(), x)[0] for m, v in (ours, reference)))


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit"])
def test_a_large_pass_follows_the_reference_on_other_architectures(at_any_size, monkeypatch, name):
    monkeypatch.setattr("acclimate.engine.network.choose_dtype", lambda *_: torch.float32)
    options = {"test_resnet": {"zero_init_last": False}, "test_vit": {"img_size": 32}}.get(name, {})
    model = tiny.seeded(lambda: timm.create_model(name, num_classes=5, **options))
    ours, reference = (first_gradient(model, "tent", chosen, side=32) for chosen in ("auto", "float32"))
    assert gap(ours[0], reference[0]) < 1e-4
    assert gap(ours[1], reference[1]) < 0.02


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
def test_batch_norm_written_into_our_memory_has_the_right_gradients(at_any_size, dtype, tolerance):
    def norm(x, *affine):
        return F.batch_norm(x, None, None, *affine, training=True)

    operands = (2 * noise(4, 6, 5, 5) + 1).to(dtype), noise(6), noise(6, seed=1)
    with allocation.LargeAllocations():
        ours = derivatives(norm, operands, tuned=True)
    assert max(map(gap, ours, derivatives(norm, operands, tuned=False))) < tolerance


class ViewAsRows(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1).view_as(x)


def test_a_model_that_cannot_run_in_channels_last_is_found_out_before_its_first_large_batch(monkeypatch):
    model = tiny.model("gn").insert(3, ViewAsRows())
    adapter = acclimate.adapt(model, "source")
    small = adapter(tiny.images())
    monkeypatch.setattr(choice, "SMALLEST_PASS", 1)
    assert gap(adapter(tiny.images()), small) < 0.05
