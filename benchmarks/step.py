"""The time and memory of one adaptation step, beside a TENT loop in plain PyTorch. The figures of docs/speed.md.

    python benchmarks/step.py [--models tuned|untuned|NAME,...] [--methods all|NAME,...] [--batch-sizes 1,16,200]

Weights and images are random. Every contender takes a step in turn, and each one's median is reported. Plain PyTorch
has a process of its own, where it cannot use the memory that acclimate keeps between passes, unless --same-process.
"""

import argparse
import contextlib
import functools
import multiprocessing
import re
import statistics
import sys
import time
from pathlib import Path

import timm
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import acclimate
from acclimate.engine.precision import choose_dtype
from acclimate.methods import method_class
from acclimate.models.architectures import ARCHITECTURES

# Built-in architectures take 32 px and timm's 224 px. The numbers are the usual batch sizes.
MODEL_SETS = {
    "tuned": {"wrn16-2": 200, "resnet56": 200, "resnet50": 32, "vit_base_patch16_224": 16},
    "untuned": dict.fromkeys(
        ["convnext_tiny", "mobilenetv2_100", "resnext50_32x4d", "rexnet_100", "swin_tiny_patch4_window7_224"], 16
    ),
}
PLAIN, REDUCED, FROZEN = "plain loop", "plain loop, reduced precision", "frozen inference"
NORMS = nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm


def build(name, batch_size, device):
    torch.manual_seed(0)
    model, side = (ARCHITECTURES[name](10), 32) if name in ARCHITECTURES else (timm.create_model(name), 224)
    return model.eval().to(device), torch.rand(batch_size, 3, side, side, device=device)


def plain_loop(model, dtype=torch.float32):
    """TENT as it is usually written; in a reduced `dtype`, under autocast and channels-last. Changes `model`."""
    layout = torch.contiguous_format if dtype == torch.float32 else torch.channels_last
    model.requires_grad_(False).to(memory_format=layout)
    for norm in (module for module in model.modules() if isinstance(module, NORMS)):
        norm.requires_grad_()
        if isinstance(norm, nn.BatchNorm2d):
            norm.running_mean = norm.running_var = None
    optimiser = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], 1e-3)

    def step(images):
        with torch.autocast(images.device.type, dtype, enabled=dtype != torch.float32):
            logits = model(images.contiguous(memory_format=layout)).float()
        (-logits.softmax(1) * logits.log_softmax(1)).sum(1).mean().backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def contender(name, model, images):
    """A function that takes one step on a batch. The plain loops change `model`."""
    if name == FROZEN:
        return torch.inference_mode()(model.forward)
    if name in (PLAIN, REDUCED):
        return plain_loop(model, torch.float32 if name == PLAIN else choose_dtype("auto", images.device))
    source = None
    if method_class(name).card.source in ("images", "labelled"):
        source = [(torch.rand(32, *images.shape[1:]), torch.arange(32) % 10)]
    return acclimate.adapt(model, name, source=source, guard=False)


def timer(step, images, clock):
    def seconds():
        start = clock()
        step(images)
        if images.is_cuda:
            torch.cuda.synchronize(images.device)
        return clock() - start

    return seconds


def median_seconds(timers, rounds):
    """The first round warms up, and is left out."""
    times = {name: [] for name in timers}
    for _ in range(rounds + 1):
        for name, seconds in timers.items():
            time.sleep(0.02)  # The other process's idle threads spin for a moment.
            times[name].append(seconds())
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


@functools.lru_cache(maxsize=3)
def baseline_timer(name, model_name, batch_size, device, clock):
    model, images = build(model_name, batch_size, device)
    return timer(contender(name, model, images), images, clock)


def time_baseline(*arguments):
    return baseline_timer(*arguments)()


def matrix_product_rate(device, clock):
    """Operations a second in a large product, at the precision that "auto" picks."""
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=device, dtype=choose_dtype("auto", device))
    return 2 * side**3 / median_seconds({"product": timer(lambda x: x @ x, matrix, clock)}, 5)["product"]


def tent_operations(name, batch_size):
    model, images = build(name, 2, "meta")
    plain_loop(model)
    with FlopCounterMode(display=False) as counter:
        model(images).sum().backward()
    return counter.get_total_flops() * batch_size / 2


def peak_bytes(name, model_name, batch_size, device):
    """Over two steps, above a process that holds the model and the images. Call it in a fresh process."""
    model, images = build(model_name, batch_size, device)
    if images.is_cuda:
        idle = torch.cuda.memory_allocated(device)
    else:
        Path("/proc/self/clear_refs").write_text("5")  # Restarts the high-water mark.
        idle = resident_high_water()
    step = contender(name, model, images)
    step(images)
    step(images)
    return (torch.cuda.max_memory_allocated(device) if images.is_cuda else resident_high_water()) - idle


def resident_high_water():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def fresh_process():
    return multiprocessing.get_context("spawn").Pool(1, torch.set_num_threads, [torch.get_num_threads()])


def compare(model_name, batch_size, options, clock, rate):
    """Prints a row for each contender, and returns each one's speed as a multiple of the plain loop's."""
    model, images = build(model_name, batch_size, options.device)
    reduced = [REDUCED] if choose_dtype("auto", options.device) != torch.float32 else []
    with contextlib.nullcontext() if options.same_process else fresh_process() as pool:
        call = pool.apply if pool else lambda function, arguments: function(*arguments)
        timers = {
            name: functools.partial(call, time_baseline, (name, model_name, batch_size, options.device, clock))
            for name in (PLAIN, *reduced, FROZEN)
        }
        for name in options.methods:
            try:
                timers[name] = timer(contender(name, model, images), images, clock)
            except acclimate.AcclimateError as error:
                print(f"Left out {name} on {model_name}: {error}", file=sys.stderr)
        seconds = median_seconds(timers, options.rounds)
    operations, peaks = tent_operations(model_name, batch_size), {}
    for name, time_taken in seconds.items():
        share = f"{operations / time_taken / rate:.0%}" if name in (PLAIN, REDUCED, "tent") else ""
        memory = ""
        if options.memory and name != FROZEN:
            with fresh_process() as pool:
                peaks[name] = pool.apply(peak_bytes, (name, model_name, batch_size, options.device))
            memory = f"{peaks[name] / 2**20:,.0f} ({peaks[name] / peaks[PLAIN]:.2f}×)"
        cells = model_name, batch_size, name, f"{1000 * time_taken:,.1f}", f"{seconds[PLAIN] / time_taken:.2f}×"
        print("|", " | ".join(map(str, (*cells, share, memory))), "|", flush=True)
    return {name: seconds[PLAIN] / time_taken for name, time_taken in seconds.items()}


def parse_options():
    def names(text):
        return text.split(",")

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=names, default="tuned,untuned", help="sets, built-in or timm architectures")
    parser.add_argument("--methods", type=names, default="tent", help="names, or all")
    parser.add_argument("--batch-sizes", type=names, help="by default, each model's usual one")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--cpu-time", action="store_true", help="CPU time on one thread, for a busy machine")
    parser.add_argument("--same-process", action="store_true", help="time plain PyTorch beside acclimate")
    parser.add_argument(
        "--memory",
        action=argparse.BooleanOptionalAction,
        default=sys.platform == "linux",
        help="peak memory, in a fresh process for each row; needs Linux or CUDA",
    )
    options = parser.parse_args()
    if options.methods == ["all"]:
        options.methods = acclimate.list_methods()
    return options


def main():
    options = parse_options()
    clock = time.process_time if options.cpu_time else time.perf_counter
    if options.cpu_time:
        torch.set_num_threads(1)
    rate = matrix_product_rate(options.device, clock)
    print(
        f"PyTorch {torch.__version__}, {options.device}, {torch.backends.cpu.get_cpu_capability()}, "
        f"threads: {torch.get_num_threads()}, {'CPU' if options.cpu_time else 'wall-clock'} time. "
        f"A large {choose_dtype('auto', options.device)} product runs at {rate / 1e9:,.0f} GFLOP/s."
    )
    usual = MODEL_SETS["tuned"] | MODEL_SETS["untuned"]
    for group in options.models:
        print("\n| Model | Batch | Step | ms | Speed against the plain loop | Share of that rate | Peak MiB |")
        print("|---|--:|---|--:|--:|--:|--:|")
        rows = [
            compare(name, int(batch_size), options, clock, rate)
            for name in MODEL_SETS.get(group, [group])
            for batch_size in options.batch_sizes or [usual.get(name, 200 if name in ARCHITECTURES else 16)]
        ]
        for method in options.methods:
            if len(speeds := [row[method] for row in rows if method in row]) > 1:
                print(f"\n{method}: geometric mean {statistics.geometric_mean(speeds):.2f}×, least {min(speeds):.2f}×")


if __name__ == "__main__":
    main()
