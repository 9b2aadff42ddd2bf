"""The loop's promises on several ranks and under signals, by real processes."""

import concurrent.futures
import os
import random
import shutil
import signal
import sys
import textwrap
import threading
import time
from pathlib import Path

import processes
import pytest
import tiny
import torch

import common
import options

each_script = pytest.mark.parametrize("script", tiny.SCRIPTS)
HARD = dict(  # each leaves some weight without a gradient on some rank
    rmt_lm="--k2 1",
    seq2seq_pretrain="--seed 0",
    moe_sft="--bits 4 --optim paged_adamw_32bit --num_experts 64 --topk 1 --recompute",
    prompt_t5_ddp="--dec_prompt_tokens 1",
)


@each_script
def test_two_ranks_equal_one_and_resume_on_either(script, lab, tmp_path):
    """Five validation examples don't divide by two. Dropout is on."""
    one = lab.run(script, tmp_path / "one", HARD[script], "--grad_accum 4")
    for name, steps in [("two", 6), ("parts", 3), ("parts", 6), ("mixed", 3)]:
        argv = lab.command(script, tmp_path / name, HARD[script], f"--grad_accum 2 --steps {steps}")
        processes.run(script, argv, tmp_path / "log", ranks=2)
    mixed = lab.run(script, tmp_path / "mixed", HARD[script], "--grad_accum 4")
    tiny.assert_same_weights(tmp_path / "two", tmp_path / "parts")
    for out in (tmp_path / "two", mixed):
        for key in ("loss", "lr", "grad_norm"):
            assert tiny.column(out, key) == pytest.approx(tiny.column(one, key), rel=1e-3)
        assert tiny.column(out, "val_loss")[-1] == pytest.approx(tiny.column(one, "val_loss")[-1], rel=1e-3)
    assert tiny.results(tmp_path / "two") == pytest.approx(tiny.results(one), rel=1e-3)


@each_script
def test_fewer_examples_than_ranks(script, lab, tmp_path):
    data = tiny.write_data(tmp_path / "data", script, train=4 if script == "rmt_lm" else 1, val=1)
    argv = lab.command(script, tmp_path / "run", "--steps 2 --data", data)
    processes.run(script, argv, tmp_path / "log", ranks=2)
    on_two = tiny.results(tmp_path / "run")
    tiny.main(script, *argv, "--eval_only")
    assert tiny.results(tmp_path / "run") == pytest.approx(on_two)


@pytest.mark.parametrize("script", tiny.SCRIPTS if "KILLS" in os.environ else ["seq2seq_pretrain"])
def test_kill_9_at_random_moments(script, lab, tmp_path):
    """Every update is saved, so most kills fall in a save. Set KILLS=20 for a longer trial."""
    kills, out, rng = int(os.environ.get("KILLS", 3)), tmp_path / "killed", random.Random(0)
    flags = f"--steps {6 * kills + 20} --save_every 1 --eval_every 5 --schedule linear"
    for _ in range(kills):
        target = processes.logged(out) + 2
        (job,) = processes.start(script, lab.command(script, out, flags), tmp_path / "log")
        processes.wait_for(lambda: processes.logged(out) >= target or not job.is_alive())  # noqa: B023
        time.sleep(rng.random() * 0.04)
        job.kill()
        assert processes.finish([job]) == [-signal.SIGKILL]
    lab.run(script, out, flags)
    whole = lab.run(script, tmp_path / "whole", flags)
    tiny.assert_same_weights(out, whole)
    assert [row["step"] for row in tiny.metrics(out, "step")] == [row["step"] for row in tiny.metrics(whole, "step")]
    assert tiny.results(out) == pytest.approx(tiny.results(whole))


@pytest.mark.parametrize("script, code", list(zip(tiny.SCRIPTS, [signal.SIGTERM, signal.SIGINT] * 2, strict=True)))
def test_a_signal_to_one_rank_saves_and_stops_all(script, code, lab, tmp_path):
    out = tmp_path / "run"
    jobs = processes.start(script, lab.command(script, out, "--steps 100000 --save_every 0"), tmp_path / "log", ranks=2)
    try:
        processes.wait_for(lambda: processes.logged(out) >= 2 or not jobs[0].is_alive())
        with pytest.raises(SystemExit, match="another run is using"):
            lab.run(script, out)
        os.kill(jobs[1].pid, code)
    finally:
        codes = processes.finish(jobs, 30)
    assert codes == [0, 128 + code]
    assert tiny.checkpoint(out)["step"] == tiny.metrics(out)[-1]["step"]


FAIL_ONCE = """
    if step == 8 and not Path(f"failed {common.rank()}").exists():
        Path(f"failed {common.rank()}").touch()
        __import__("time").sleep(1 if common.rank() else 600)  # rank 0 is stuck, as it would be under NCCL
        __import__("os").kill(__import__("os").getpid(), 9)
"""


def test_two_launchers_of_a_copied_script_restart_together(lab, tmp_path):
    for name in options.SHARED_FILES:
        shutil.copy(tiny.ROOT / name, tmp_path)
    loop = "    for step in run.steps():\n"
    tiny.hack("rmt_lm", tmp_path, (loop, loop + textwrap.indent(FAIL_ONCE, "    ")))
    flags, port = "--steps 12 --save_every 5", processes.free_port()
    launch = f"--nnodes=2 --max-restarts=1 --shutdown-timeout=1 --rdzv_backend=c10d --rdzv_endpoint=127.0.0.1:{port}"
    launch += " --rdzv_conf=last_call_timeout=1,keep_alive_interval=1"
    words = [*launch.split(), "--local_addr=127.0.0.1", "rmt_lm.py", *lab.command("rmt_lm", tmp_path / "two", flags)]
    jobs = [processes.torchrun(*words, ranks=1, cwd=tmp_path) for _ in range(2)]
    try:
        log = "\n".join(job.communicate(timeout=200)[1] for job in jobs)
    finally:
        for job in jobs:
            job.terminate()
    assert [job.returncode for job in jobs] == [0, 0] and log.count("resuming after step 5") == 1, log
    processes.run("rmt_lm", lab.command("rmt_lm", tmp_path / "whole", flags), tmp_path / "log", ranks=2)
    tiny.assert_same_weights(tmp_path / "two", tmp_path / "whole")


def see_new_files_late():
    """As on NFS: rank 1 doesn't see a file of the run during the second after it first looks for it."""
    first_looks, read = {}, Path.read_bytes

    def late(path):
        is_hidden = os.environ["RANK"] == "1" and "run" in path.parts
        if is_hidden and time.monotonic() < first_looks.setdefault(path, time.monotonic()) + 1:
            raise FileNotFoundError(path)
        return read(path)

    Path.read_bytes = late


def test_a_node_waits_for_rank_0s_new_files(lab, tmp_path):
    processes.run("rmt_lm", lab.command("rmt_lm", tmp_path / "run"), tmp_path / "log", 2, see_new_files_late)
    assert tiny.checkpoint(tmp_path / "run")["step"] == 6


THREADS_AT_EXIT = """
import atexit, os, runpy, subprocess, sys, time

def working():
    return "pt_gloo" in subprocess.getoutput(f"cat /proc/{os.getpid()}/task/*/comm")

@atexit.register  # first, so it runs last
def report():
    deadline = time.monotonic() + 10  # a thread that has ended stays listed for a moment
    while working() and time.monotonic() < deadline:
        time.sleep(0.1)
    sys.stderr.write(f"gloo's workers at exit: {working()}\\n")

runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
sys.stderr.write(f"gloo's workers after main: {working()}\\n")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_gloos_workers_end_before_python_does(lab, tmp_path, script="moe_sft"):
    """One that frees a tensor during Python's shutdown aborts a finished run. Forked ranks skip that shutdown."""
    python = ["--no-python", sys.executable, "-c", THREADS_AT_EXIT]
    job = processes.torchrun(*python, script, *lab.command(script, tmp_path / "run"), cwd=tiny.ROOT)
    log = job.communicate(timeout=200)[1]
    assert job.returncode == 0, log
    assert log.count("gloo's workers after main: True") == 2, log
    assert log.count("gloo's workers at exit: False") == 2, log


def test_a_vision_tower_doesnt_stop_ddp(lab, tmp_path):
    tiny.multimodal(tmp_path / "base", "gemma3")
    flags = ["--steps 3 --dropout 0 --model", tmp_path / "base"]
    processes.run("rmt_lm", lab.command("rmt_lm", tmp_path / "two", *flags), tmp_path / "log", ranks=2)
    one = lab.run("rmt_lm", tmp_path / "one", *flags, "--grad_accum 2")
    assert tiny.column(tmp_path / "two", "loss") == pytest.approx(tiny.column(one, "loss"), rel=1e-3)


def test_a_mistake_on_two_ranks_is_one_message(lab, tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text('{"text": "red dog"}\n{"txt": "sun"}\n')  # only rank 0 reads it
    jobs = processes.start("rmt_lm", lab.command("rmt_lm", tmp_path / "run", "--data", data), tmp_path / "log", ranks=2)
    jobs[0].join(60)
    jobs[1].terminate()  # as torchrun does
    assert processes.finish(jobs)[0] == 1
    log = (tmp_path / "log").read_text()
    assert log.count("data.jsonl:2") == 1 and "Traceback" not in log


def test_ranks_meet_again_after_one_has_died_before_it_joined(monkeypatch):
    store, local = torch.distributed.HashStore(), threading.local()
    monkeypatch.setattr(common, "rank", lambda: local.rank)
    monkeypatch.setattr(common, "world", lambda: 3)

    def join(rank):
        local.rank = rank
        time.sleep(0.1 * rank)
        return common.name_of_attempt(store)

    store.set("process of rank 1", "dead")  # of an attempt that rank 2 never reached
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        first, second = (set(pool.map(join, range(3))) for _ in range(2))
    assert len(first) == len(second) == 1 and first != second
