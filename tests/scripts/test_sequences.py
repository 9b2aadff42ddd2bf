"""Commands in any order, stopped anywhere, lose nothing. SEQUENCES=125 makes a long run of 500."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import common
import readers

USERS_FILES = """run/notes.txt run/config.json run/common.py run/export/README.md run/export/mine.gguf run/cache/mine
    run/earlier/1/mine shared/README.md shared/mine other/best.pt other/results.json other/export/mine""".split()
# A stop is SIGTERM after so many updates, or a kill at the so-manyth time that data is read or a file gets its name.
STOPS = st.one_of(
    st.none(), st.tuples(st.just("term"), st.integers(1, 3)), st.tuples(st.just("kill"), st.integers(1, 24))
)


class Killed(BaseException):
    pass


@contextlib.contextmanager
def stopping(kind, count):
    def counted(function):
        def call(*args, **kwargs):
            if next(countdown, 0) == 0:
                raise Killed
            return function(*args, **kwargs)

        return call

    countdown = iter(range(count - 1, 0, -1))
    with contextlib.ExitStack() as patches:
        if kind == "term":
            patches.enter_context(mock.patch.object(common, "interrupted", lambda: next(countdown, 0) == 0))
        else:
            for module, name in [(os, "replace"), (os, "rename"), (readers, "cached")]:
                patches.enter_context(mock.patch.object(module, name, counted(getattr(module, name))))
        yield


def weights_of(path):
    with contextlib.suppress(Exception):
        tensors = torch.load(path, weights_only=True)["model"]
        return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors.values())).hexdigest()


class Commands(RuleBasedStateMachine):
    def __init__(self, script, lab):
        super().__init__()
        self.script, self.lab = script, lab
        self.home = Path(tempfile.mkdtemp(dir=".")).resolve()
        self.data = tiny.write_data(self.home / "data", script)
        self.steps = 3
        self.last = None  # the last command that trained
        self.unbroken = None  # its --out and the weights that it must end at, while it stands stopped
        self.users = {}  # the content of each file of the user's
        self.exports = {}  # the files that each --export wrote
        self.bests = set()  # of finished runs

    def teardown(self):
        shutil.rmtree(self.home)

    def call(self, words):
        """The results. A refusal gives None, and any other exception fails the test."""
        try:
            return tiny.main(self.script, *words)
        except SystemExit as refusal:
            assert str(refusal).startswith("error: ")

    def whole(self, out, *flags):
        often = f"--steps {self.steps} --save_every 1 --keep 2 --eval_every 2 --log_every 0"
        if self.script == "prompt_t5_ddp":
            often += " --max_target_length 4"
        return self.lab.command(self.script, self.home / out, often, "--data", self.data, *flags)

    def train(self, out, words, stop):
        out = self.home / out
        self.last, self.unbroken = (out, words), None
        if stop:
            with tempfile.TemporaryDirectory(dir=".") as spare:
                before = shutil.copytree(self.home, Path(spare, "home"))
                wanted = self.call(words) and weights_of(out / "last.pt")
                shutil.rmtree(self.home)
                before.rename(self.home)
        try:
            with stopping(*stop) if stop else contextlib.nullcontext():
                results = self.call(words)
        except Killed:
            results = {}
        if results:
            self.bests.add(weights_of(out / "best.pt") or weights_of(out / "last.pt"))
        elif stop and wanted:
            self.unbroken = wanted

    @initialize(stop=STOPS, begins=st.sampled_from([True, True, True, False]))
    def begin(self, stop, begins):
        if begins:
            self.train("run", self.whole("run"), stop)

    @rule(stop=STOPS, out=st.sampled_from(["run", "other"]))
    def train_with_all_flags(self, stop, out):
        self.train(out, self.whole(out), stop)

    @precondition(lambda self: (self.home / "run/last.pt").exists())  # or it might be the demo
    @rule(stop=STOPS)
    def train_further(self, stop):
        self.steps += 2
        self.train("run", ["--out", self.home / "run", f"--steps {self.steps} --device cpu"], stop)

    @rule(stop=STOPS, seed=st.integers(0, 1))
    def restart(self, stop, seed):
        self.train("run", self.whole("run", f"--restart --seed {seed}"), stop)

    @rule(stop=STOPS, pick=st.integers(0, 5))
    def resume(self, stop, pick):
        if found := [*sorted(self.home.glob("run/step_*.pt")), *sorted(self.home.glob("run/earlier/*/last.pt"))]:
            self.train("run", self.whole("run", "--resume", found[pick % len(found)]), stop)

    @rule(stop=STOPS, source=st.sampled_from(["run", "shared"]), out=st.sampled_from(["run", "other"]))
    def init_from(self, stop, source, out):
        self.train(out, self.whole(out, "--restart --init_from", self.home / source), stop)

    @precondition(lambda self: self.last)
    @rule()
    def repeat(self):
        (out, words), wanted = self.last, self.unbroken
        self.train(out, words, None)
        assert not wanted or weights_of(out / "last.pt") == wanted

    @rule(out=st.sampled_from(["run", "shared", "other", "run/export"]), names_data=st.booleans())
    def score(self, out, names_data):
        data = ["--val_data", next(self.data.glob("valid.*"))] if names_data else []
        if out == "other":  # where there may be no run
            self.call(self.whole(out, "--eval_only"))
        else:
            self.call(["--eval_only --device cpu --out", self.home / out, *data])

    @rule(out=st.sampled_from(["run", "shared"]))
    def generate(self, out):
        (self.home / "in.txt").write_text("red dog\n")
        short = [] if self.script == "prompt_t5_ddp" else ["--max_new_tokens 2"]
        self.call(["--device cpu --out", self.home / out, "--generate", self.home / "in.txt", *short])

    @rule(name=st.sampled_from(["shared", "shared", "second"]))
    def export(self, name):
        if self.call(["--out", self.home / "run", "--export", self.home / name]) is not None:
            self.exports.setdefault(self.home / name, tiny.contents(self.home / name))

    @rule(seed=st.integers(0, 1))
    def edit_the_data(self, seed):
        tiny.write_data(self.data, self.script, seed=seed)
        self.unbroken = None

    @rule(name=st.sampled_from(USERS_FILES))
    def put_a_file(self, name):
        path = self.home / name
        is_rolling = (
            path.exists() or (path.parent / "metrics.jsonl").exists() or (path.parent / "evaluations.jsonl").exists()
        )
        if path.name in ("best.pt", "results.json") and (is_rolling or (path.parent / "run_state.json").exists()):
            return  # in a folder of ours those names are ours
        path.parent.mkdir(parents=True, exist_ok=True)
        self.users[path] = f"mine, {len(self.users)} {name}".encode()
        path.write_bytes(self.users[path])
        if path.parent in self.exports:
            self.exports[path.parent][path.name] = self.users[path]
        if self.last and not (self.last[0] / "last.pt").exists():
            self.unbroken = None  # the command may now be refused

    @invariant()
    def nothing_is_lost(self):
        for path, content in self.users.items():
            assert content in [found.read_bytes() for found in self.home.rglob(path.name) if found.is_file()], path
        for folder, files in self.exports.items():
            assert tiny.contents(folder) == files
        assert self.bests <= {weights_of(path) for path in self.home.rglob("*.pt")}


@pytest.mark.parametrize("script", tiny.SCRIPTS)
def test_any_sequence_of_commands(script, lab):
    count = int(os.environ.get("SEQUENCES", 4))
    limits = dict(max_examples=count, stateful_step_count=6, deadline=None, suppress_health_check=list(HealthCheck))
    run_state_machine_as_test(
        lambda: Commands(script, lab), settings=settings(derandomize=True, database=None, **limits)
    )
