"""A changed copy of a script never goes wrong in silence."""

import re

import pytest
import tiny
import torch

SCRIPT = "prompt_t5_ddp"
NEW_FLAG = '    flag("--bottle_neck"', '    flag("--width", type=int, default=3, help="new")\n    flag("--bottle_neck"'
BUILT = "    run.restore(model, tokenizer)\n"


def test_after_an_edit_the_same_command_is_refused_and_restart_trains_anew(lab, tmp_path):
    out, stock = lab.run(SCRIPT, tmp_path / "run"), (tiny.ROOT / f"{SCRIPT}.py").read_text()
    results = tiny.results(out)
    edited = tiny.hack(SCRIPT, tmp_path, ("return A @ B", "return 2 * A @ B"))
    for flags in ([], ["--steps 9"], ["--export", tmp_path / "export"]):
        with pytest.raises(SystemExit, match="the source was edited"):
            edited.main(lab.command(SCRIPT, out, *flags))
    assert tiny.results(out) == results
    assert edited.main(lab.command(SCRIPT, out, "--restart")) == edited.main(lab.command(SCRIPT, tmp_path / "fresh"))
    assert (out / "earlier/1" / f"{SCRIPT}.py").read_text() == stock and tiny.results(out / "earlier/1") == results
    assert tiny.checkpoint(out / "earlier/1")["step"] == 6 and (out / "earlier/1/export").is_dir()


def test_a_requeued_restart_goes_on(lab, tmp_path):
    out = lab.run(SCRIPT, tmp_path / "run")
    with tiny.stopping_at(3):
        lab.run(SCRIPT, out, "--restart")
    lab.run(SCRIPT, out, "--restart")
    tiny.assert_same_weights(out, out / "earlier/1")
    assert not (out / "earlier/2").exists()
    assert (lab.run(SCRIPT, out, "--restart") / "earlier/2").exists()  # it had ended


def test_naming_the_checkpoint_goes_on_with_edited_code(lab, tmp_path):
    out, edited = lab.run(SCRIPT, tmp_path / "run", "--steps 2"), tiny.hack(SCRIPT, tmp_path, NEW_FLAG)
    edited.main(lab.command(SCRIPT, out, "--steps 3 --resume", out / "last.pt"))
    edited.main(lab.command(SCRIPT, out))
    assert tiny.checkpoint(out)["step"] == 6 and "--width" not in (out / f"earlier/1/{SCRIPT}.py").read_text()


def test_a_new_flag(lab, tmp_path, capsys):
    earlier, hacked = lab.run(SCRIPT, tmp_path / "earlier", "--steps 1"), tiny.hack(SCRIPT, tmp_path, NEW_FLAG)
    assert hacked.load(earlier)[0].args.width == 3
    with pytest.raises(SystemExit, match=re.escape("--width 3 (now 4)")):
        hacked.main(lab.command(SCRIPT, earlier, "--eval_only --width 4"))
    hacked.main(lab.command(SCRIPT, tmp_path / "wide", "--steps 1 --width 4"))
    hacked.main(lab.command(SCRIPT, tmp_path / "next", "--steps 1 --init_from", tmp_path / "wide"))
    assert tiny.checkpoint(tmp_path / "next")["args"]["width"] == 4
    lab.run(SCRIPT, tmp_path / "wide", "--eval_only")
    assert "--width 4, which this script doesn't have" in capsys.readouterr().err


def test_a_renamed_copy_starts_from_the_originals_run(lab, tmp_path):
    first, renamed = lab.run(SCRIPT, tmp_path / "first"), tiny.hack(SCRIPT, tmp_path, name="mine")
    with pytest.raises(SystemExit, match="--init_from"):
        renamed.main(lab.command(SCRIPT, first))
    renamed.main(lab.command(SCRIPT, tmp_path / "second", "--steps 1 --lr 0 --init_from", first))
    tiny.assert_same_weights(first, tmp_path / "second")


def test_a_buffer_and_a_frozen_parameter_of_ones_own_are_saved(lab, tmp_path):
    add = '    model.register_buffer("seen", torch.zeros(()))\n    model.factors[1].requires_grad_(False)\n'
    count = "        ddp.train()\n", "        ddp.train()\n        model.seen += 1\n"
    hacked = tiny.hack(SCRIPT, tmp_path, (BUILT, add + BUILT), count)
    for steps in (2, 5):
        hacked.main(lab.command(SCRIPT, tmp_path / "run", f"--steps {steps}"))
    saved = tiny.checkpoint(tmp_path / "run")["model"]
    assert torch.equal(saved["seen"], torch.tensor(5.0)) and "factors.1" in saved


def test_another_optimizer_is_refused(lab, tmp_path):
    out = lab.run(SCRIPT, tmp_path / "run", "--steps 1")
    hacked = tiny.hack(SCRIPT, tmp_path, ("(0.9, args.adam_beta2)", "(0.5, args.adam_beta2)"))
    with pytest.raises(SystemExit, match="the optimizer is not the one"):
        hacked.main(lab.command(SCRIPT, out, "--resume", out / "last.pt"))


def test_a_nan_term_without_a_gradient_is_named(lab, tmp_path, capsys):
    hacked = tiny.hack(SCRIPT, tmp_path, ("ddp(batch) / scored", "ddp(batch) / scored + math.nan"))
    hacked.main(lab.command(SCRIPT, tmp_path / "run", "--steps 2"))
    assert "is non-finite though its gradient is finite" in capsys.readouterr().err
