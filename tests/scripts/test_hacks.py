"""A changed copy of a script never goes wrong in silence."""

import re

import pytest
import tiny
import torch

pytestmark = pytest.mark.parametrize("script", tiny.SCRIPTS)
NEW_FLAG = ("    # fmt: on\n", '    flag("--width", type=int, default=3, help="new")\n    # fmt: on\n')
BUILT = "    run.restore(model)\n"


def test_an_edited_script_says_so_and_every_source_that_trained_is_kept(script, lab, tmp_path, capsys):
    out = lab.run(script, tmp_path / "run", "--steps 2")
    stock = (out / f"{script}.py").read_text()
    edited = tiny.hack(script, tmp_path, NEW_FLAG)
    edited.main(lab.command(script, out, "--steps 2"))
    log = capsys.readouterr().err
    assert f"{script}.py changed" in log and "nothing is trained" in log
    assert (out / f"{script}.py").read_text() == stock
    edited.main(lab.command(script, out, "--steps 3"))
    assert (out / "earlier/1" / f"{script}.py").read_text() == stock
    assert "--width" in (out / f"{script}.py").read_text()


def test_a_new_flag(script, lab, tmp_path, capsys):
    earlier, hacked = lab.run(script, tmp_path / "earlier", "--steps 1"), tiny.hack(script, tmp_path, NEW_FLAG)
    assert hacked.build_parser().reopen(tiny.checkpoint(earlier), earlier, None).width == 3
    assert hacked.load(earlier)
    for command in ("--steps 2", "--eval_only"):
        with pytest.raises(SystemExit, match=re.escape("--width 3 (now 4)")):
            hacked.main(lab.command(script, earlier, command, "--width 4"))

    hacked.main(lab.command(script, tmp_path / "wide", "--steps 1 --width 4"))
    hacked.main(lab.command(script, tmp_path / "next", "--steps 1 --init_from", tmp_path / "wide"))
    assert tiny.checkpoint(tmp_path / "next")["args"]["width"] == 4

    capsys.readouterr()
    lab.run(script, tmp_path / "wide", "--eval_only")
    assert "--width 4, which this script doesn't have" in capsys.readouterr().err


def test_a_renamed_copy_starts_from_the_originals_run(script, lab, tmp_path):
    first, renamed = lab.run(script, tmp_path / "first"), tiny.hack(script, tmp_path, name="mine")
    with pytest.raises(SystemExit, match="--init_from"):
        renamed.main(lab.command(script, first))
    renamed.main(lab.command(script, tmp_path / "second", "--steps 1 --lr 0 --init_from", first))
    tiny.assert_same_weights(first, tmp_path / "second")


def test_a_buffer_is_saved_and_restored(script, lab, tmp_path):
    add = BUILT, '    model.register_buffer("seen", torch.zeros(()))\n' + BUILT
    count = "        ddp.train()\n", "        ddp.train()\n        model.seen += 1\n"
    hacked = tiny.hack(script, tmp_path, add, count)
    for steps in (2, 5):
        hacked.main(lab.command(script, tmp_path / "run", f"--steps {steps}"))
    assert torch.equal(tiny.checkpoint(tmp_path / "run")["model"]["seen"], torch.tensor(5.0))


@pytest.mark.parametrize("optimizer", ["SGD(weights, 0.1)", "AdamW(weights, 0.1, betas=(0.5, 0.5), fused=True)"])
def test_another_optimizer_is_refused(script, optimizer, lab, tmp_path):
    out = lab.run(script, tmp_path / "run", "--steps 1")
    change = "    run.start(", f"    optimizer = torch.optim.{optimizer}\n    run.start("
    with pytest.raises(SystemExit, match="the optimizer is not the one"):
        tiny.hack(script, tmp_path, change).main(lab.command(script, out))


def test_a_nan_term_without_a_gradient_is_named(script, lab, tmp_path, capsys):
    backward = "                scaler.scale(part"
    hacked = tiny.hack(script, tmp_path, (backward, "                part = part + math.nan\n" + backward))
    hacked.main(lab.command(script, tmp_path / "run", "--steps 2"))
    assert "is non-finite though the gradient is finite" in capsys.readouterr().err
