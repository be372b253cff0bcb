"""`acclimate check`"""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from acclimate.cli import arguments as flags
from acclimate.cli.terminal import Unreadable, progress, results, say
from acclimate.errors import InputError

_ACTIONS = {
    "adapt": "adapt to the shift",
    "despeckle": "replace stuck pixels",
    "level": "raise the contrast",
    "denoise": "remove noise",
    "spectrum": "sharpen or smooth",
    "each": "restore each image by its own fault",
    "mirror": "look at unsure images in a mirror",
    "follow runs": "favour the classes just seen",
}


def check(
    images: Annotated[Path, Argument(metavar="INPUT", help="As for predict. Labels are used if it has them.")],
    model: flags.Model,
    limit: Annotated[int, Option(help="Take at most this many images, evenly spread and in order.", min=64)] = 2000,
    as_json: Annotated[bool, Option("--json", help="Print the findings as JSON.")] = False,
    source: flags.SourcePath = None,
    source_limit: flags.SourceLimit = flags.SOURCE_LIMIT,
    options: flags.Options = None,
    precision: flags.Precision = "auto",
    device: flags.Device = None,
    batch_size: flags.BatchSize = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    image_size: flags.ImageSize = None,
    class_names: flags.ClassNames = None,
) -> None:
    """Find out whether adapting would help on your images."""
    import numpy as np
    import torch

    from acclimate.bench.checkup import FEWEST_IMAGES, Checkup
    from acclimate.bench.setup import Source, count_classes, default_batch_size, plan_methods
    from acclimate.data.batches import batched, pictures
    from acclimate.data.labels import model_labels
    from acclimate.data.readers import open_images

    plans = plan_methods(["source", "auto"], None, flags.method_options(options), True, precision, device)
    unreadable, data = Unreadable(), open_images(images)
    classifier = flags.open_model(model, mean, std, image_size, class_names)
    classes, labels = count_classes(classifier, data), None
    if data.labels is not None:
        try:
            labels = torch.tensor(model_labels(data, classifier.class_names, classes))
        except InputError as error:  # Sub-folders may be days or cameras.
            say(f"Going on without labels. {error}", style="yellow")
    source_data = Source(source, unreadable, source_limit) if source else None
    rows = np.linspace(0, len(data) - 1, min(limit, len(data))).round().astype(int)
    with progress(len(rows)) as advance:
        frozen, auto = (plan.build(classifier, source_data, 0) for plan in plans)
        checkup = Checkup(frozen, auto)
        readable = pictures(data.samples(rows), classifier.prepare, unreadable)
        # Not prefetched, since decoding in the background would be counted in the cost.
        for batch in batched(readable, batch_size or default_batch_size(classifier, data)):
            checkup.add(classifier.normalise(batch.pixels), None if labels is None else labels[batch.rows])
            advance("Checking", len(batch.rows))
    if (seen := auto.status()["images"]) < FEWEST_IMAGES:
        raise InputError(f"check needs at least {FEWEST_IMAGES} readable images, and {images} has {seen}.")
    found = checkup.findings()
    results.print(json.dumps(found, indent=2) if as_json else _described(found), soft_wrap=True)
    unreadable.exit_if_any()


def _described(found: dict[str, Any]) -> str:
    shares = found["actions"]
    actions = [f"{words} ({shares[action]:.0%} of images)" for action, words in _ACTIONS.items() if action in shares]
    lines = {
        "Images": f"{found['images']:,}",
        "Domains": found["domains"],
        "Drift": f"{found['drift']:.2f} source deviations",
        "auto would": "; ".join(actions) or "keep to the frozen model",
        "Answers changed": f"{found['changed']:.1%}",
        "Cost": f"{found['settled_ms']:.1f} ms an image once settled, {found['auto_ms']:.1f} here with its searches, "
        f"and {found['frozen_ms']:.1f} frozen",
    }
    if not found["estimate"]:
        lines["Error"] = f"{found['frozen_error']:.1f}% frozen, {found['auto_error']:.1f}% with auto"
    caveat = " This is an estimate, made without labels." if found["estimate"] else ""
    lines["Recommendation"] = f"{found['recommendation']}: {found['reason']}.{caveat}"
    return "\n".join(f"{name:<16}{text}" for name, text in lines.items())
