"""Skills that are trained apart, and joined."""

import random
import shutil

import processes
import pytest
import tiny
import torch
import transformers
from test_moe import TOKENS

import moe_sft

SKILL = "--expert swiglu --num_experts 1 --lora_r 0 --adapter_dim 16 --lr 2e-2 --steps 40 --device cpu"
ANSWERS = dict(first="red dog sun", second="milk road bird", other="tree fish")


@pytest.fixture(scope="module")
def folder(lab, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("skills"), random.Random(0)
    for name, answer in ANSWERS.items():
        rows = [dict(prompt=f"{tiny.sentence(rng, 3, 5)} {name * 3}", completion=answer) for _ in range(60)]
        data = tiny.write_jsonl(folder / f"{name}.jsonl", rows)
        if name != "other":
            tiny.main("moe_sft", SKILL, "--model", lab.model("llama"), "--data", data, "--out", folder / name)
    return folder


def join(folder, out, *flags):
    runs = ["--experts_from", folder / "first", folder / "second"]
    return tiny.split([*runs, "--data", folder / "other.jsonl", "--out", out, "--device cpu", *flags])


def test_a_join_keeps_the_skills_and_exports_as_a_stock_model(folder, tmp_path):
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    results = moe_sft.main(join(folder, tmp_path / "all", "--steps 60 --lr 0.03"))
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    for name in ("first", "second"):
        alone = tiny.results(folder / name)
        assert results[f"val_{name}_loss_alone"] == pytest.approx(alone["val_loss"], rel=1e-4)
        assert alone["val_loss_untrained"] - results[f"val_{name}_loss"] > 0.7 * (
            alone["val_loss_untrained"] - alone["val_loss"]
        )
    assert results["val_other_loss"] == pytest.approx(results["val_other_loss_base"], rel=0.1)

    tiny.main("moe_sft", "--out", tmp_path / "all", "--export", tmp_path / "export")
    joined = moe_sft.load(tmp_path / "all")[0]
    for model in (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export"),
        moe_sft.load(tmp_path / "export")[0],
    ):
        torch.testing.assert_close(model(TOKENS).logits, joined(TOKENS).logits, atol=1e-3, rtol=1e-3)


def test_a_router_forced_to_one_expert_gives_that_specialist(folder, lab, tmp_path):
    moe_sft.main(join(folder, tmp_path, "--steps 3"))
    joined = moe_sft.load(tmp_path)[0]
    alone = [moe_sft.load(folder / name)[0] for name in ("first", "second")]
    for e, specialist in enumerate([*alone, transformers.AutoModelForCausalLM.from_pretrained(lab.model("llama"))]):
        for experts in joined.experts:
            experts.router.forward = lambda x, e=e: 100 * torch.eye(3)[[e] * len(x)]
        torch.testing.assert_close(joined(TOKENS).logits, specialist(TOKENS).logits, atol=1e-4, rtol=1e-4)


def test_a_join_resumes_and_runs_on_two_ranks(folder, tmp_path):
    flags = "--steps 4 --log_every 1"
    moe_sft.main(join(folder, tmp_path / "whole", flags, "--grad_accum 2"))
    with tiny.stopping_at(2):
        moe_sft.main(join(folder, tmp_path / "parts", flags, "--grad_accum 2"))
    tiny.main("moe_sft", "--device cpu --out", tmp_path / "parts")
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "parts")
    processes.run("moe_sft", join(folder, tmp_path / "two", flags), tmp_path / "log", ranks=2)
    assert tiny.column(tmp_path / "two", "loss") == pytest.approx(tiny.column(tmp_path / "whole", "loss"), rel=1e-3)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--adapter_dim 8", "third has --adapter_dim 8"),
        ("--template reference", "third has --template reference"),
        ("--lora_r 2", "third is no skill"),
        ("--seed 1", "the data of .*third is gone"),
    ],
)
def test_runs_that_cant_be_joined_are_refused_by_name(flags, message, folder, lab, tmp_path):
    data = shutil.copy(folder / "first.jsonl", tmp_path / "gone.jsonl")
    tiny.main(
        "moe_sft", SKILL, flags, "--steps 1 --model", lab.model("llama"), "--data", data, "--out", tmp_path / "third"
    )
    data.unlink()
    with pytest.raises(moe_sft.UserError, match=message):
        moe_sft.parse_args(["--experts_from", folder / "first", tmp_path / "third", "--data", folder / "other.jsonl"])


def test_a_join_needs_other_requests(folder):
    with pytest.raises(SystemExit, match="a join needs --data"):
        moe_sft.main(["--experts_from", folder / "first", folder / "second"])
