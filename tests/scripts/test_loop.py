"""The promises of the training loop, which are the same for all four scripts."""

import importlib
import json
import shutil

import pytest
import tiny
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import common

each_script = pytest.mark.parametrize("script", tiny.SCRIPTS)
one_script = pytest.mark.parametrize("script", ["rmt_lm"])  # where the work is not the script's
VARIANTS = dict(
    rmt_lm="--curriculum 3 --vary_n_segments --k2 2 --memory_noise 0 --use_lora --use_adapter --recompute",
    seq2seq_pretrain="--grad_accum 2 --schedule inverse_sqrt",
    moe_sft="--bits 4 --optim paged_adamw_8bit --adapter_dim 32 --recompute",
    prompt_t5_ddp="--dec_prompt_tokens 2 --grad_accum 2 --prompt_init text",
)


def poisoned(script, folder, steps):
    """A copy of the script whose gradient is NaN at these steps."""
    backward = "                scaler.scale(part"
    return tiny.hack(
        script, folder, (backward, f"                part *= math.nan if step in {steps} else 1\n{backward}")
    )


def after_each_update(function):
    return register_optimizer_step_post_hook(lambda *_: function())


@one_script
def test_run_folder(script, lab, tmp_path):
    out = lab.run(script, tmp_path, "--eval_every 2 --save_every 2 --keep 2 --tensorboard")
    assert [row["step"] for row in tiny.metrics(out)] == [1, 2, 3, 4, 5, 6]
    assert {"loss", "lr", "grad_norm", "tokens_per_s"} <= tiny.metrics(out)[0].keys()
    assert tiny.column(out, "lr")[:3] == [0.005, 0.01, 0.01]
    assert sorted(path.name for path in out.glob("step_*")) == ["step_00000004.pt", "step_00000006.pt"]
    for file in tiny.ROOT.glob("*.py"):
        if file.stem == script or file.stem not in tiny.SCRIPTS:
            assert (out / file.name).read_text() == file.read_text()
    assert json.loads((out / "config.json").read_text())["versions"]["torch"].startswith(
        torch.__version__.split("+")[0]
    )
    best, last = tiny.checkpoint(out, "best.pt"), tiny.checkpoint(out)
    assert (last["format"], last["step"], last["args"]["lr"]) == (1, 6, 0.01) and "optimizer" not in best
    at_best = next(row for row in tiny.metrics(out, "val_loss") if row["step"] == best["step"])
    assert tiny.results(out)["val_loss"] == pytest.approx(at_best["val_loss"])
    assert all(isinstance(value, int | float) for value in tiny.results(out).values())

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(out / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(tiny.column(out, "loss"))


@pytest.mark.parametrize("variant", ["fp16", "variant"])
@each_script
def test_stop_and_resume_equals_unbroken(script, variant, lab, tmp_path):
    """Dropout is on, and the stop falls inside the second epoch of the scripts that have few examples."""
    flags = dict(fp16="--dtype fp16", variant=VARIANTS[script])[variant]
    whole = lab.run(script, tmp_path / "whole", flags, "--steps 12")
    lab.run(script, tmp_path / "parts", flags, "--steps 7")
    parts = lab.run(script, tmp_path / "parts", flags, "--steps 12")
    tiny.assert_same_weights(whole, parts)
    assert tiny.column(whole, "loss") == tiny.column(parts, "loss")
    assert tiny.checkpoint(whole)["scaler"] == tiny.checkpoint(parts)["scaler"]
    assert bool(tiny.checkpoint(whole)["scaler"]) == (variant == "fp16")
    assert tiny.column(whole, "grad_norm")[-1] > 0


@one_script
def test_resume_from_a_snapshot_logs_no_step_twice(script, lab, tmp_path):
    out = lab.run(script, tmp_path / "run", "--save_every 2 --keep 3")
    shutil.copytree(out, tmp_path / "whole")
    lab.run(script, out, "--save_every 2 --keep 3 --resume", out / "step_00000002.pt")
    assert [row["step"] for row in tiny.metrics(out)] == [1, 2, 3, 4, 5, 6]
    tiny.assert_same_weights(out, tmp_path / "whole")


@each_script
def test_gradient_does_not_depend_on_micro_batches(script, lab, tmp_path):
    if script == "seq2seq_pretrain":  # its micro-batches are sized in tokens: all ten pairs as one, or as several
        module = importlib.import_module(script)
        args = module.parse_args(lab.command(script, tmp_path / "count"))
        count = len(module.load_data(args, module.build_tokenizer(args, {}))[0]["train"].batches)
        one, many = "--max_tokens 1000", f"--grad_accum {count}"
    else:
        one, many = "--batch_size 4", "--batch_size 1 --grad_accum 4"
    a, b = (
        lab.run(script, tmp_path / name, "--dropout 0 --steps 3", flags) for name, flags in dict(a=one, b=many).items()
    )
    for key in ("loss", "grad_norm"):
        assert tiny.column(a, key) == pytest.approx(tiny.column(b, key), rel=2e-3)


@each_script
def test_a_non_finite_update_is_skipped(script, lab, tmp_path):
    before = lab.run(script, tmp_path / "before", "--steps 2")
    after = tmp_path / "after"
    poisoned(script, tmp_path, [3]).main(lab.command(script, after, "--steps 3"))
    tiny.assert_same_weights(before, after)
    assert tiny.column(after, "grad_norm")[2] is None  # strict JSON


@each_script
def test_lasting_overflow_fails_and_keeps_the_last_good_checkpoint(script, lab, tmp_path):
    with pytest.raises(SystemExit, match="non-finite.*--lr"):
        poisoned(script, tmp_path, range(3, 100)).main(
            lab.command(script, tmp_path / "run", "--steps 50 --save_every 1")
        )
    assert tiny.checkpoint(tmp_path / "run")["step"] == 2


@each_script
def test_patience(script, lab, tmp_path):
    for _ in range(2):  # and a run that has given up stays so
        lab.run(script, tmp_path, "--lr 0 --eval_every 1 --patience 2")
        assert (tiny.checkpoint(tmp_path)["step"], tiny.checkpoint(tmp_path, "best.pt")["step"]) == (3, 1)


@one_script
def test_a_gain_renews_the_patience(script, lab, tmp_path):
    hacked = tiny.hack(
        script, tmp_path, ('run.save_if_best(-metrics["val_loss"])', "run.save_if_best([1, 0, 2, 0, 0, 3][step - 1])")
    )
    hacked.main(lab.command(script, tmp_path / "run", "--eval_every 1 --patience 2"))
    assert [tiny.checkpoint(tmp_path / "run", name)["step"] for name in ("best.pt", "last.pt")] == [3, 5]


@one_script
def test_changes_that_matter_are_refused_by_name(script, lab, tmp_path):
    out = lab.run(script, tmp_path / "run", "--steps 2")
    saved = {path.name: path.read_bytes() for path in out.glob("*.*")}
    other = tiny.write_data(tmp_path / "other", script, seed=1)
    paths = ["--data", other], ["--val_data", other], ["--init_from", out]
    for flags in (["--lr 0.5"], ["--seed 3"], ["--grad_accum 2"], ["--steps 1"], *paths):
        with pytest.raises(SystemExit, match=flags[0].split()[0]):
            lab.run(script, out, *flags)
    assert saved == {path.name: path.read_bytes() for path in out.glob("*.*")}
    moved = shutil.copytree(lab.data(script), tmp_path / "moved")
    assert tiny.checkpoint(lab.run(script, out, "--data", moved, "--log_every 2"))["step"] == 6


@each_script
def test_eval_only_and_generate_need_only_out(script, lab, tmp_path, capsys):
    out = lab.run(script, tmp_path / "run")
    trained, saved = tiny.results(out), [path.read_bytes() for path in sorted(out.glob("*.pt"))]
    (out / "results.json").unlink()
    tiny.main(script, "--eval_only --device cpu --out", out)
    assert tiny.results(out) == pytest.approx(trained)
    assert capsys.readouterr().out == ""
    (tmp_path / "input.txt").write_text("red dog\n")
    tiny.main(script, "--device cpu --out", out, "--generate", tmp_path / "input.txt")
    assert capsys.readouterr().out.endswith("\n")
    assert saved == [path.read_bytes() for path in sorted(out.glob("*.pt"))]
    untrained = lab.run(script, tmp_path / "untrained", "--eval_only")
    assert tiny.results(untrained)["val_loss"] != trained["val_loss"] and not list(untrained.glob("*.pt"))


@each_script
def test_init_from_and_load(script, lab, tmp_path):
    first = lab.run(script, tmp_path / "first")
    second = lab.run(script, tmp_path / "second", "--steps 1 --lr 0 --seed 5 --init_from", first)
    tiny.assert_same_weights(first, second)
    model, tokenizer = importlib.import_module(script).load(second, device="cpu")
    loaded = {name.removeprefix("lm."): weight for name, weight in common.named_weights(model).items()}
    for name, tensor in tiny.checkpoint(first)["model"].items():
        assert torch.equal(loaded[name.removeprefix("lm.")], tensor)
    assert not model.training and tokenizer.decode(tokenizer.encode("red dog"), skip_special_tokens=True) == "red dog"


@each_script
def test_a_single_file_gets_a_hold_out(script, lab, tmp_path):
    train = next(tiny.write_data(tmp_path / "data", script, train=30).glob("train.*"))
    out = lab.run(script, tmp_path / "run", "--steps 1 --data", train)
    held_out = tiny.results(out)["val_loss"]
    tiny.main(script, "--eval_only --device cpu --out", out)
    assert tiny.results(out)["val_loss"] == pytest.approx(held_out)
    moved = shutil.copy(train, tmp_path)
    assert "val_loss" not in tiny.main(script, "--eval_only --out", out, "--data", moved)  # these are trained rows
    tiny.write_data(tmp_path / "data", script, train=30, seed=1)
    with pytest.raises(SystemExit, match="the rows held out for validation may have been trained on"):
        tiny.main(script, "--eval_only --out", out)


@pytest.mark.parametrize("script", ["rmt_lm", "moe_sft"])  # the two whose layers have hooks
def test_compile_gives_the_same_loss_without_recompiling(script, lab, tmp_path, monkeypatch):
    """Tracing is what can fail or repeat, so the slow code generation behind it is left out."""
    from torch._dynamo.testing import CompileCounterWithBackend

    torch._dynamo.reset()
    counter, compile, counts = CompileCounterWithBackend("aot_eager"), torch.compile, []
    plain = lab.run(script, tmp_path / "plain", "--dropout 0 --steps 14")
    monkeypatch.setattr(torch, "compile", lambda model, **options: compile(model, backend=counter, **options))
    with after_each_update(lambda: counts.append(counter.frame_count)):
        compiled = lab.run(script, tmp_path / "compiled", "--dropout 0 --steps 14 --compile")
    assert tiny.column(compiled, "loss") == pytest.approx(tiny.column(plain, "loss"), rel=1e-3)
    assert 0 < counts[6] == counts[12]
