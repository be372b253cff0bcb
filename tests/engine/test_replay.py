"""What surrounds a CUDA graph, with a stand-in for the graph: it sees only the tensors that it was recorded on."""

import pytest
import tiny
import torch

import acclimate
from acclimate.engine import replay


@pytest.fixture
def replayed(monkeypatch):
    """Counts the replays."""
    calls = []

    def record(run, device):
        def again():
            calls.append(1)
            torch._foreach_copy_(outputs, list(run()))

        outputs = [output.clone() for output in run()]
        return again, outputs

    monkeypatch.setattr(replay, "record", record)
    return calls


def doubled(images, *scales):
    return [2 * images * (scales[0]["by"] if scales else 1)]


@pytest.mark.parametrize("method", ["auto", "neo", "bn", "roid"])
def test_a_replayed_stream_is_the_same_stream(monkeypatch, replayed, method):
    def logits(wanted):
        monkeypatch.setattr(replay, "wanted", lambda *_: wanted)
        adapter = acclimate.adapt(tiny.model("bn"), method)
        return [(adapter.predict(batch), adapter(batch)) for batch in tiny.stream(40, count=4)]

    assert tiny.same(logits(True), logits(False))
    assert len(replayed) > 30


def test_a_replay_follows_its_inputs_and_leaves_earlier_results_alone(replayed):
    replays, images, scale = replay.Replays(), tiny.images(2), torch.zeros(())
    results = [replays("kind", doubled, images, {"by": scale.add_(1)})[0] for _ in range(12)]
    assert tiny.same(results, [2 * images * count for count in range(1, 13)])
    assert len(replayed) == 1 + 12 - (replay.REPEATS - 1)  # One checks the recording.


def test_a_rare_batch_size_is_not_recorded_and_a_new_image_size_starts_afresh(replayed):
    replays = replay.Replays()
    for _ in range(replay.REPEATS):
        replays("kind", doubled, tiny.images(2))
    replayed.clear()
    for images in tiny.images(1), tiny.images(2, side=8), tiny.images(2):
        assert torch.equal(replays("kind", doubled, images)[0], 2 * images)
    assert not replayed


def refusing(run, device):
    raise RuntimeError("called a synchronizing CUDA operation")


def constant(run, device):
    return lambda: None, run()


@pytest.mark.parametrize("record", [refusing, constant])
def test_a_pass_that_cannot_be_recorded_is_tried_once_and_then_run_as_usual(monkeypatch, record):
    replays, attempts = replay.Replays(), []
    monkeypatch.setattr(replay, "record", lambda *call: attempts.append(1) or record(*call))
    for images in tiny.stream(12, count=2):
        assert torch.equal(replays("kind", doubled, images)[0], 2 * images)
    assert len(attempts) == 1


def test_graphs_must_be_asked_for_and_never_skip_a_hook(monkeypatch):
    model, cuda = tiny.model("bn"), torch.device("cuda")
    monkeypatch.delenv("ACCLIMATE_CUDA_GRAPHS", raising=False)
    assert not replay.wanted(model, cuda)
    monkeypatch.setenv("ACCLIMATE_CUDA_GRAPHS", "1")
    assert replay.wanted(model, cuda) and not replay.wanted(model, torch.device("cpu"))
    model[0].register_forward_hook(print)
    assert not replay.wanted(model, cuda)
