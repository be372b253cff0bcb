"""The examples in the README and docs/deployment.md run, with small untrained models in place of the downloads."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import timm
from commands import command_line, rows, write_digits  # noqa: F401

PAGE = (Path(__file__).parents[2] / "docs" / "deployment.md").read_text(encoding="utf-8")


def blocks(heading):
    return re.findall(r"```(python|sh)\n(.*?)```", PAGE.partition(f"# {heading}\n")[2].partition("\n##")[0], re.DOTALL)


@pytest.fixture
def follow(acclimate, tmp_path, monkeypatch):
    write_digits(tmp_path / "photos", slice(0, 6))
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])

    def run(heading):
        names = {}
        for language, code in blocks(heading):
            if code.startswith("# mine.py"):
                Path("mine.py").write_text(code)
            elif language == "python":
                exec(code, names)
            else:
                for line in code.splitlines():
                    outcome = acclimate(*shlex.split(line)[1:])
                    assert outcome.status == 0, outcome.err
        return names

    yield run
    sys.modules.pop("mine", None)


def test_timm(follow, monkeypatch):
    small = timm.create_model("test_resnet")
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: small)
    assert follow("timm")["adapter"].status()["images"] == 6


def test_the_readme(monkeypatch):
    small, names = timm.create_model("test_resnet"), {}
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: small)
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], names)
    assert names["logits"].shape == (8, 1000)


def test_transformers(follow):
    from transformers import ConvNextImageProcessor, ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=3)
    for part in (ResNetForImageClassification(config), ConvNextImageProcessor(size={"shortest_edge": 32})):
        part.save_pretrained("microsoft/resnet-50")  # A folder of that name is taken before the hub.
    assert follow("transformers")["logits"].shape == (6, 3)


def test_an_own_model_from_a_program_to_a_job_to_an_export(follow):
    assert [follow("Your own model")["done"] for _ in range(2)] == [0, 4]
    follow("As a batch job")
    assert len(rows(Path("labels.csv").read_text())) == 6
    assert follow("Export")["facts"]["class_names"] == ["good", "scratched", "dented"]
