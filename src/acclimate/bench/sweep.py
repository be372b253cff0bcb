"""A sweep: methods, seeds and orders on one model and one set. Everything is checked when it is made."""

import hashlib
import json
import platform
import traceback
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import acclimate
from acclimate.adapter import Adapter
from acclimate.bench.feed import Feed, Supply
from acclimate.bench.orders import CONCENTRATION
from acclimate.bench.protocols import Segment, plan_orders, plan_segments, protocol_named
from acclimate.bench.records import Record, short_hash
from acclimate.bench.scoring import Advance, clean_error, score
from acclimate.bench.setup import MethodPlan, Source, count_classes, default_batch_size, frozen_logits
from acclimate.data.batches import first_image
from acclimate.data.corruptions import corrupt
from acclimate.data.imageset import ImageSet
from acclimate.data.labels import model_labels
from acclimate.data.pixel_cache import PixelCache
from acclimate.data.sets.arrays import ArrayImages
from acclimate.data.sets.domains import CLEAN, Domains
from acclimate.downloads import cache_folder
from acclimate.errors import InputError, OptionError
from acclimate.methods import method_class
from acclimate.models import Classifier
from acclimate.plots import wave_curves

MAX_RUNS = 10_000


class Run(NamedTuple):
    plan: MethodPlan
    seed: int
    order: int


@dataclass
class Sweep:
    """`limit` is images per domain. By default the data is shuffled only if it is stored class by class."""

    classifier: Classifier
    model_name: str
    data: Domains
    plans: Sequence[MethodPlan]
    protocol: str = "continual"
    domains: Sequence[str] = ("test",)
    severities: Sequence[int] | None = None
    seeds: Sequence[int] = (0,)
    limit: int | None = None
    batch_size: int | None = None
    passes: int = 1
    shuffle: bool | None = None
    concentration: float | None = None
    source: Source | None = None
    forgetting: bool = False
    cache: Path = field(default_factory=lambda: cache_folder() / "pixels")

    def __post_init__(self) -> None:
        self._rules = protocol_named(self.protocol)
        self.segments = plan_segments(self.protocol, self.domains, self.severities, self.data.standard)
        self._orders = plan_orders(self.protocol, self.segments)
        self._check_settings()
        self._supplies: dict[ImageSet, Supply] = {}
        self._frozen_errors: dict[tuple[int, str], float] = {}
        # Every file is opened before any is read through, so that a missing one is reported at once.
        needed = [*self.segments, *([Segment(CLEAN, 0)] if self.forgetting else [])]
        sets = [self.data.images(segment.domain, segment.severity) for segment in needed]
        self._first_set = sets[0]
        self._classes = count_classes(self.classifier, self._first_set)
        self._check_methods()
        digests = {self._supply(segment).digest for segment in needed}
        if self.source and self.source.digest in digests:
            raise InputError("The source images are the test images. A method must not see those, or their labels.")
        for domain in filter(self.data.generates, {segment.domain for segment in self.segments}):
            corrupt(self._first_pixels[None], domain, 1)  # Meets a missing overlay.
        self._feed = Feed(
            self._supply,
            self.classifier.prepare,
            self.limit,
            self._rules.batch_size or self.batch_size or default_batch_size(self.classifier, self._first_set),
            any(images.is_grouped_by_class() for images in set(sets)) if self.shuffle is None else self.shuffle,
            0,
            PixelCache(self.cache),
            self._rules.images,
            self.concentration or CONCENTRATION if self._rules.images == "dirichlet" else None,
        )

    def _check_settings(self) -> None:
        if not self.seeds or min(self.seeds) < 0:
            raise OptionError("Give at least one seed, and none below 0.")
        if self._rules.batch_size and self.batch_size not in (None, self._rules.batch_size):
            raise OptionError(f"The {self.protocol} protocol has batches of {self._rules.batch_size}.")
        if self.concentration and self._rules.images != "dirichlet":
            raise OptionError(f"A concentration is for the dirichlet protocol, not for {self.protocol}.")
        if (runs := len(self.plans) * len(self.seeds) * len(self._orders)) > MAX_RUNS:
            raise OptionError(f"That makes {runs:,} runs, and a sweep takes at most {MAX_RUNS:,}.")

    def _check_methods(self) -> None:
        for plan in self.plans:
            plan.check(self.classifier, self.source)

    def _supply(self, segment: Segment) -> Supply:
        images = self.data.images(segment.domain, segment.severity)
        if images not in self._supplies:
            labels = model_labels(images, self.classifier.class_names, self._classes)
            if isinstance(images, ArrayImages) and images.class_names is None:
                _refuse_fewer_classes(images, self._classes)
            self._supplies[images] = Supply(images, labels, images.digest(), generated=False)
        return self._supplies[images]._replace(generated=self.data.generates(segment.domain))

    @property
    def runs(self) -> list[Run]:
        """Methods change fastest, so that a stream is still cached when the next one needs it."""
        orders, seeds = range(len(self._orders)), dict.fromkeys(self.seeds)
        return [Run(plan, seed, order) for seed in seeds for order in orders for plan in self.plans]

    @property
    def images_per_run(self) -> int:
        return sum(map(self._feed.size, self.segments))

    def settings(self, run: Run) -> dict[str, Any]:
        """Everything that can change a run's result. Files count by their contents, not their names."""
        source, feed = self._source_of(run.plan), self._feed
        return {
            **asdict(run.plan),
            "options": json.loads(json.dumps(run.plan.resolved_options(), default=str)),
            "protocol": self.protocol,
            "segments": [[segment.domain, segment.severity] for segment in self._orders[run.order]],
            "seed": run.seed,
            "limit": max(map(feed.size, self.segments)),
            "batch_size": feed.batch_size,
            "passes": self.passes,
            "shuffled": feed.shuffle,
            "concentration": feed.concentration,
            "model": self._model_identity,
            "data": self._data_identity,
            "source": source and [source.digest, source.limit],
            "forgetting": self._supply(Segment(CLEAN, 0)).digest if self.forgetting else None,
            "version": acclimate.__version__,
        }

    def heading(self, run: Run) -> Record:
        """What a record holds whether or not its run finishes."""
        source = self._source_of(run.plan)
        return {
            "model": self.model_name,
            "data": str(self.data.path),
            "source": source and str(source.path),
            "order": run.order if self._rules.ten_orders else None,
            "settings": self.settings(run),
        }

    def execute(self, run: Run, advance: Advance = lambda *_: None) -> Record:
        """The run's record, which names the failure if there was one."""
        try:
            return self.heading(run) | self._measure(run, advance)
        except Exception as error:
            return self.heading(run) | failure(error)

    def _measure(self, run: Run, advance: Advance) -> Record:
        advance(f"{run.plan.method}, preparing", 0)
        plan = replace(run.plan, device=run.plan.device or default_device())
        adapter, feed = plan.build(self.classifier, self.source, run.seed), replace(self._feed, seed=run.seed)
        scores = score(adapter, self.classifier.normalise, feed, self._orders[run.order], self.passes, advance)
        for segment in scores["segments"]:
            segment["data_origin"] = self.data.origin(segment["domain"])
        return {
            "adapter": adapter.settings,
            "machine": _machine(adapter.device),
            "forgetting": self._forgetting(adapter, plan, feed) if self.forgetting else None,
            "wave": wave_curves(adapter) if plan.method == "apt" else None,
            **scores,
        }

    def _forgetting(self, adapter: Adapter, plan: MethodPlan, feed: Feed) -> float:
        """How many points worse than the source model the adapter now is on clean images."""
        plain, normalise = replace(feed, image_order="stored", concentration=None), self.classifier.normalise
        if (key := (feed.seed, plan.precision)) not in self._frozen_errors:
            frozen = MethodPlan("source", guard=False, precision=plan.precision, device=plan.device)
            self._frozen_errors[key] = clean_error(frozen.build(self.classifier, None, 0), normalise, plain)
        return clean_error(adapter, normalise, plain) - self._frozen_errors[key]

    def _source_of(self, plan: MethodPlan) -> Source | None:
        return None if method_class(plan.method).card.source == "none" else self.source

    @cached_property
    def _first_pixels(self) -> torch.Tensor:
        return self.classifier.prepare(first_image(self._first_set))

    @cached_property
    def _data_identity(self) -> str:
        supplies = map(self._supply, self.segments)
        return short_hash(
            sorted({(each.digest, hashlib.sha256(each.labels.tobytes()).hexdigest()) for each in supplies})
        )

    @cached_property
    def _model_identity(self) -> dict[str, Any]:
        classifier = self.classifier
        return {
            "weights": MethodPlan("source").build(classifier, None, 0).settings["fingerprint"],
            "mean": classifier.mean,
            "std": classifier.std,
            "input_shape": list(self._first_pixels.shape),
            # The same weights give other results once the code around them has been edited.
            "first_logit": round(frozen_logits(classifier, self._first_set).max().item(), 2),
        }


def default_device() -> str | None:
    return "cuda" if torch.cuda.is_available() else None


def failure(error: BaseException) -> Record:
    message = f"{type(error).__name__}: {' '.join(str(error).split())}"
    return {"failure": {"message": message, "traceback": "".join(traceback.format_exception(error))}}


def _refuse_fewer_classes(images: ArrayImages, classes: int) -> None:
    """Arrays do not state their class count. A fair sample of the model's classes would reach further than this."""
    count = int(images.labels.max()) + 1
    if (count / classes) ** len(images) < 1e-4:
        raise InputError(f"{images.path.parent} has {count} classes, but the model has {classes}.")


def _machine(device: torch.device) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{device.type} {platform.machine()}",
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
    }
