"""Times a script's real training loop beside its paper's recipe (the reference) and what people use today (the peer).

    python tests/bench.py rmt --data wikitext-2 --json rmt.json
    python tests/bench.py moe --size gpu          # generated data and a random model: nothing is downloaded

Each side runs in a process of its own, and they take turns, one update each. It runs on CUDA when there is one.
"""

import argparse
import ctypes
import json
import math
import multiprocessing
import os
import platform
import re
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # Trainer takes all
sys.path.insert(0, str(Path(__file__).parent.parent))

import baselines
import torch
from scipy import stats
from tqdm import tqdm

CUDA = torch.cuda.is_available()


class Turn:
    """A side's end of the line. It reports its loss on the probe, then each update, and waits to be called again."""

    def __init__(self, pipe, weigh):
        self.pipe, self.weigh = pipe, weigh

    def memory(self):
        """Bytes in use, and their peak since the last call."""
        if CUDA:
            now, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            return now, peak
        libc = ctypes.CDLL(None)
        libc.mallopt(-3, 2**16)  # M_MMAP_THRESHOLD and M_MMAP_MAX: freed tensors leave the resident set at once
        libc.mallopt(-4, 2**16)
        libc.malloc_trim(0)
        status = Path("/proc/self/status").read_text()
        Path("/proc/self/clear_refs").write_text("5")
        return [1024 * int(re.search(rf"{name}:\s*(\d+)", status)[1]) for name in ("VmRSS", "VmHWM")]

    def ready(self, loss):
        self.pipe.send(float(loss))
        if not self.pipe.recv():
            os._exit(0)
        self.before, self.start = self.memory()[0] if self.weigh else 0, time.perf_counter()

    def updated(self, work):
        if CUDA:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self.start
        self.ready(self.memory()[1] - self.before if self.weigh else work / seconds)


def run_side(options, name, pipe, weigh):
    sys.stdout = sys.stderr = open(Path(options.folder, "log.txt"), "a", buffering=1)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed side would leave behind
    if CUDA:  # what the scripts choose for themselves, the baselines get too
        torch.backends.cuda.enable_cudnn_sdp(False)
        torch.set_float32_matmul_precision("high")
    case = baselines.CASES[options.method](options, name, weigh)
    case.sides[name](Turn(pipe, weigh))


def take_turns(options, names, rounds, weigh=False):
    """Each side's figure in each round: its rate, or with `weigh` the memory of its step."""
    context, pipes, jobs, losses = multiprocessing.get_context("spawn" if CUDA else "forkserver"), {}, [], {}
    context.set_forkserver_preload(["peft"])
    try:
        for name in names:
            pipes[name], theirs = context.Pipe()
            jobs.append(context.Process(target=run_side, args=(options, name, theirs, weigh)))
            jobs[-1].start()
            theirs.close()
            losses[name] = pipes[name].recv()
        if max(losses.values()) > min(losses.values()) * (1.02 if CUDA else 1.0002):
            sys.exit(f"the sides don't compute the same loss: {losses}")
        figures = {name: [] for name in [*names, "matmul"]}
        for _ in range(rounds + 1):
            for name, pipe in pipes.items():
                pipe.send(True)
                figures[name].append(pipe.recv())
            figures["matmul"].append(matmul_flops())  # in every round, since a shared machine's speed drifts
        return losses["ours"], {name: values[1:] for name, values in figures.items()}  # the first round warms up
    except EOFError:
        sys.exit(f"{name} failed:\n" + Path(options.folder, "log.txt").read_text()[-3000:])
    finally:
        for job in jobs:
            job.kill()


def matmul_flops():
    size, rates = 8192 if CUDA else 2048, []
    x, product = torch.randn(2, size, size, device=baselines.DEVICE, dtype=baselines.DTYPE)
    for _ in range(3):
        start = time.perf_counter()
        torch.mm(x, x, out=product)[0, 0].item()
        rates.append(2 * size**3 / (time.perf_counter() - start))
    return statistics.median(rates)


def paired_ratio(ours, theirs):
    """The geometric mean of the rounds' ratios, and its 95% interval. Pairing cancels the machine's drift."""
    logs = [math.log(a / b) for a, b in zip(ours, theirs, strict=True)]
    mean = statistics.mean(logs)
    margin = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs) if len(logs) > 1 else math.inf
    return math.exp(mean), math.exp(mean - margin), math.exp(mean + margin)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("method", choices=baselines.CASES)
    parser.add_argument("--data", help="as the script takes it; left out, generated text")
    parser.add_argument("--size", choices=["cpu", "gpu", "tiny"], default="cpu", help="only cpu uses pretrained models")
    parser.add_argument("--bits", type=int, choices=[4, 0], default=4, help="of moe's base, on every side")
    parser.add_argument("--rounds", type=int, default=8, help="timed updates of each side")
    parser.add_argument("--only", help="a pattern for the names of the sides to time beside ours")
    parser.add_argument("--no_memory", action="store_true", help="skip the comparison of memory")
    parser.add_argument("--json", help="write the figures here too")
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as options.folder:
        case = baselines.CASES[options.method](options, "setup", False)
        others = [name for name in case.sides if name != "ours" and re.search(options.only or "", name)]
        rates, ratios, peaks = {}, {}, []
        for start in range(0, len(others), case.at_once):  # in heats, if all sides together would fill the memory
            loss, heat = take_turns(options, ["ours", *others[start : start + case.at_once]], options.rounds)
            peaks += heat.pop("matmul")
            ratios |= {name: paired_ratio(heat["ours"], values) for name, values in heat.items()}
            rates |= heat | dict(ours=rates.get("ours", []) + heat["ours"])
        peak, flops = statistics.median(peaks), case.flops_per_unit()
        medians = {name: statistics.median(values) for name, values in rates.items()}
        hardware = torch.cuda.get_device_name() if CUDA else f"{torch.get_num_threads()} {platform.machine()} threads"
        print(f"{options.method} on {hardware}, where a large product does {peak / 1e9:,.0f} GFLOP/s")
        print(f"every side's loss on the probe is {loss:.4f}")
        print(f"{'':<22}{case.unit + '/s':>18}{'useful FLOP/s':>15}  ours / it, and its 95% interval")
        for name, median in medians.items():
            ratio, low, high = ratios[name]
            verdict = f"{ratio:.2f}x, {low:.2f} to {high:.2f}" + ", a tie" * (low <= 1 <= high)
            print(f"{name:<22}{median:>18.2f}{median * flops / peak:>15.0%}  {verdict if name != 'ours' else ''}")

        def against(kind):
            return min((ratios[name][0] for name in ratios if name.startswith(kind)), default=None)

        result = dict(speedup_vs_reference=against("reference"), speedup_vs_best_peer=against("peer"))
        result |= dict(speedup_vs_peer=ratios.get("peer", [None])[0], ratios=ratios)
        result |= dict(flop_share=medians["ours"] * flops / peak, rates=rates, unit=case.unit)
        result |= dict(loss=loss, hardware=hardware)
        if not options.no_memory:
            (ours,), (theirs,), _ = take_turns(options, ["ours", "reference"], 1, weigh=True)[1].values()
            result |= dict(memory_vs_reference=ours / max(theirs, 1), step_bytes=dict(ours=ours, reference=theirs))
            print(f"memory of a step{case.weighed}: ours {ours / 2**20:,.0f} MiB, reference {theirs / 2**20:,.0f} MiB")
    if options.json:
        Path(options.json).write_text(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
