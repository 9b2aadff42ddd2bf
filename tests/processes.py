"""Real processes for tests. They fork from a server that has the libraries imported, so each starts at once."""

import multiprocessing
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import tiny
import torch

# Importing bitsandbytes starts CUDA, which a forked child can't use.
CONTEXT = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
MODELS = [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "t5", "llama", "m2m_100", "lfm2")]
LIBRARIES = ["peft", "bitsandbytes", "transformers.models.auto.tokenization_auto", "torch.distributed.nn"]
LIBRARIES += ["pytest", "sacrebleu", "rouge_score.rouge_scorer"]
CONTEXT.set_forkserver_preload([*LIBRARIES, *MODELS])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def child(script, argv, env, log, prepare):
    os.environ.update(env)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    torch.set_num_threads(1)
    if prepare:
        prepare()
    tiny.main(script, *argv)


def start(script, argv, log, ranks=1, prepare=None):
    """Ranks with the environment that torchrun would give them, on loopback."""
    env = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo")
    envs = [env | dict(RANK=str(rank), LOCAL_RANK=str(rank)) for rank in range(ranks)]
    jobs = [CONTEXT.Process(target=child, args=(script, argv, env, str(log), prepare), daemon=True) for env in envs]
    for job in jobs:
        job.start()
    return jobs


def finish(jobs, timeout=200):
    try:
        for job in jobs:
            job.join(timeout)
        return [job.exitcode for job in jobs]
    finally:
        for job in jobs:
            job.kill()


def run(script, argv, log, ranks=1, prepare=None):
    assert finish(start(script, argv, log, ranks, prepare)) == [0] * ranks, Path(log).read_text()


def wait_for(condition, timeout=200):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def logged(out):
    """How many rows a running job has logged."""
    log = Path(out, "metrics.jsonl")
    return log.read_text().count("\n") if log.exists() else 0


def torchrun(*words, ranks=2, port=None, **options):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", str(ranks)]
    launcher += ["--master_addr", "127.0.0.1", "--master_port", str(port or free_port())]
    env = os.environ | dict(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    return subprocess.Popen([*launcher, *map(str, words)], env=env, stderr=subprocess.PIPE, text=True, **options)
