"""Skills that are trained apart, and joined."""

import itertools
import json
import random
import shutil

import numpy as np
import processes
import pytest
import tiny
import torch
import transformers
from sklearn.linear_model import LogisticRegression
from test_moe import TOKENS

import common
import moe_sft
import moe_skills

SKILL = "--adapter_dim 16 --lr 2e-2 --steps 40 --device cpu"
ANSWERS = dict(first="red dog sun", second="milk road bird", other="tree fish")


@pytest.fixture(scope="module")
def folder(lab, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("skills"), random.Random(0)
    for name, answer in ANSWERS.items():
        rows = [dict(prompt=f"{tiny.sentence(rng, 3, 5)} {name * 3}", completion=answer) for _ in range(60)]
        data = tiny.write_jsonl(folder / f"{name}.jsonl", rows)
        if name != "other":
            tiny.main("moe_skills", SKILL, "--model", lab.model("llama"), "--data", data, "--out", folder / name)
    return folder


def join(folder, out, *flags):
    runs = ["--experts_from", folder / "first", folder / "second"]
    return tiny.split([*runs, "--data", folder / "other.jsonl", "--out", out, "--device cpu", *flags])


def test_a_join_keeps_the_skills_and_exports_as_a_stock_model(folder, tmp_path):
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    results = moe_skills.main(join(folder, tmp_path / "all", "--steps 20"))
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    for name in ("first", "second"):
        alone = tiny.results(folder / name)
        assert results[f"val_{name}_loss_alone"] == pytest.approx(alone["val_loss"], rel=1e-4)
        assert alone["val_loss_untrained"] - results[f"val_{name}_loss"] > 0.7 * (
            alone["val_loss_untrained"] - alone["val_loss"]
        )
        assert results[f"val_{name}_accuracy_alone"] == alone["val_accuracy"]
        assert results[f"val_{name}_loss_later"] < 0.5 * (alone["val_loss_untrained"] + alone["val_loss"])
    assert results["val_other_loss"] == pytest.approx(results["val_other_loss_base"], rel=0.1)
    assert results["val_other_loss_base"] == pytest.approx(results["val_loss_untrained"], rel=1e-4)

    tiny.main("moe_skills", "--out", tmp_path / "all", "--export", tmp_path / "export")
    assert f"| `second` | {results['val_second_loss']:.3g} (" in (tmp_path / "export/README.md").read_text()
    joined = moe_skills.load(tmp_path / "all")[0]
    for model in (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export"),
        moe_skills.load(tmp_path / "export")[0],
    ):
        torch.testing.assert_close(model(TOKENS).logits, joined(TOKENS).logits, atol=1e-3, rtol=1e-3)


def test_a_router_forced_to_one_expert_gives_that_specialist(folder, lab, tmp_path):
    moe_skills.main(join(folder, tmp_path, "--steps 3"))
    joined = moe_skills.load(tmp_path)[0]
    alone = [moe_skills.load(folder / name)[0] for name in ("first", "second")]
    for e, specialist in enumerate([*alone, transformers.AutoModelForCausalLM.from_pretrained(lab.model("llama"))]):
        for experts in joined.experts:
            experts.router.forward = lambda x, e=e: 100 * torch.eye(3)[[e] * len(x)]
        torch.testing.assert_close(joined(TOKENS).logits, specialist(TOKENS).logits, atol=1e-4, rtol=1e-4)


def test_a_join_resumes_and_runs_on_two_ranks(folder, tmp_path):
    flags = "--steps 4 --log_every 1"
    moe_skills.main(join(folder, tmp_path / "whole", flags, "--grad_accum 2"))
    with tiny.stopping_at(2):
        moe_skills.main(join(folder, tmp_path / "parts", flags, "--grad_accum 2"))
    tiny.main("moe_skills", "--device cpu --out", tmp_path / "parts")
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "parts")
    processes.run("moe_skills", join(folder, tmp_path / "two", flags), tmp_path / "log", ranks=2)
    assert tiny.column(tmp_path / "two", "loss") == pytest.approx(tiny.column(tmp_path / "whole", "loss"), rel=1e-3)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--adapter_dim 8", "third has --adapter_dim 8"),
        ("--template reference", "third has --template reference"),
        ("--lora_r 2", "third is no skill"),
    ],
)
def test_runs_that_cant_be_joined_are_refused_by_name(flags, message, folder, lab, tmp_path):
    data = ["--model", lab.model("llama"), "--data", folder / "first.jsonl"]
    tiny.main("moe_skills", SKILL, flags, "--steps 1", *data, "--out", tmp_path / "third")
    with pytest.raises(common.UserError, match=message):
        moe_skills.parse_args(
            ["--experts_from", folder / "first", tmp_path / "third", "--data", folder / "other.jsonl"]
        )


def test_a_join_needs_other_requests(folder):
    with pytest.raises(SystemExit, match="a join needs --data"):
        moe_skills.main(["--experts_from", folder / "first", folder / "second"])


def requests_of(folder, name, target):
    prompts = [json.loads(line)["prompt"] for line in open(folder / f"{name}.jsonl")][:12]
    target.write_text("\n".join(prompts))
    return target


@pytest.mark.parametrize("bits", [0, 4])
def test_exports_join_without_their_data_and_the_join_outlives_them(bits, folder, lab, tmp_path):
    theirs, base = tmp_path / "theirs", shutil.copytree(lab.model("llama"), tmp_path / "theirs/base")
    data = shutil.copy(folder / "first.jsonl", theirs)
    flags = f"--bits {bits} --steps 10 --adapter_dim 12"
    tiny.main("moe_skills", SKILL, flags, "--model", base, "--data", data, "--out", theirs / "run")
    skills = [tmp_path / "a/skill", tmp_path / "b/skill"]
    tiny.main("moe_skills", "--out", theirs / "run", "--export", skills[0])
    tiny.main("moe_skills", SKILL, flags, "--seed 1 --model", base, "--data", data, "--out", theirs / "again")
    tiny.main("moe_skills", "--out", theirs / "again", "--export", skills[1], "--dtype bf16")
    assert "--experts_from THIS_FOLDER" in (skills[0] / "README.md").read_text()
    alone = tiny.main("moe_skills", "--eval_only --out", theirs / "run", "--val_data", folder / "second.jsonl")
    exported = tiny.contents(skills[0]) | tiny.contents(theirs / "run/export")
    shutil.rmtree(theirs)

    requests = [requests_of(folder, name, tmp_path / f"{name}.txt") for name in ("first", "second")]
    words = ["--experts_from", *skills, "--data", folder / "other.jsonl", "--steps 4 --max_new_tokens 4 --device cpu"]
    with pytest.raises(SystemExit, match="say where it is with --model"):
        tiny.main("moe_skills", *words)
    with pytest.raises(SystemExit, match="name a file for each skill with --requests"):
        tiny.main("moe_skills", *words, "--model", lab.model("llama"))
    words += ["--requests", *requests]
    with pytest.raises(SystemExit, match="trained on another base"):
        tiny.main("moe_skills", *words, "--model", lab.model("llama", initializer_range=0.105))
    words += ["--model", lab.model("llama")]
    whole = tiny.main("moe_skills", *words, "--out whole")
    assert {"val_skill_loss", "val_skill_2_loss_later_alone"} <= whole.keys()

    with tiny.stopping_at(2):
        tiny.main("moe_skills", *words, "--out parts")
    for gone in (*skills, *requests):
        shutil.rmtree(gone) if gone.is_dir() else gone.unlink()
    assert tiny.main("moe_skills", *words, "--out parts") == whole
    tiny.main("moe_skills", "--out parts --export all")
    exported |= {
        f"all/{name}": content for name, content in (tiny.contents("all") | tiny.contents("parts/export")).items()
    }
    assert not [name for name, content in exported.items() if b"firstfirstfirst" in content]

    args, saved = moe_skills.build_parser().reopen("parts", None, False)
    model, template = moe_sft.rebuild(args, saved, torch.device("cpu"))
    args.eval_only, args.val_data, args.eval_examples = True, str(folder / "second.jsonl"), None
    with moe_skills.routed(model, 0):
        found = moe_sft.evaluate(model, moe_sft.load_data(args, template, None)[0]["val"], "val")
    assert found["val_loss"] == pytest.approx(alone["val_loss"], rel=1e-4)


def test_a_named_file_is_scored_alone_and_a_test_split_too(folder, tmp_path):
    for split, part in dict(train=slice(40), valid=slice(40, 50), test=slice(50, 60)).items():
        tiny.write_jsonl(
            tmp_path / f"data/{split}.jsonl", [json.loads(line) for line in open(folder / "other.jsonl")][part]
        )
    skills = ["--experts_from", folder / "first", folder / "second", "--steps 1 --topk 1 --device cpu"]
    results = tiny.main("moe_skills", *skills, "--data", tmp_path / "data", "--out all")
    assert {"test_loss", "test_accuracy", "test_accuracy_untrained"} <= results.keys()
    assert tiny.column("all", "grad_norm")[-1] > 0  # --topk 1 trains too
    named = tiny.main("moe_skills", "--eval_only --out all --val_data", tmp_path / "data/test.jsonl")
    assert named["val_loss"] == pytest.approx(results["test_loss"]) != results["val_loss"]


def test_conversations_change_topic_and_hold_no_scored_request(folder, tmp_path):
    scored = [json.loads(line) for line in open(folder / "first.jsonl")][:30]
    flags = [
        "--val_data",
        tiny.write_jsonl(tmp_path / "scored.jsonl", scored),
        "--model",
        tiny.checkpoint(folder / "first")["args"]["model"],
    ]
    args = moe_skills.parse_args(join(folder, tmp_path / "all", *flags, "--max_length 500"))
    template = moe_sft.build_template(args, {})
    rows = moe_skills.gather_requests(args, None)
    data = moe_skills.join_data(template, rows, moe_sft.load_data(args, template, None, moe_skills.tokenise)[1], args)
    changes, asked, after_a_skill = set(), set(), 0
    for example in data["train"]:
        turns = template.tokenizer.decode(example.tokens).split("<|start|>user\n")[1:]
        kinds = [next(e for e, name in enumerate(ANSWERS) if name * 3 in turn) for turn in turns]
        ends = np.flatnonzero(example.scored & (example.tokens == template.end))
        assert example.routes[ends].tolist() == kinds
        after_a_skill += kinds in ([0, 2], [1, 2])
        changes |= {*itertools.pairwise(kinds)}
        asked |= {turn.split("<|end|>")[0] for turn in turns}
    assert changes == {*itertools.product(range(3), repeat=2)}
    assert after_a_skill > 48 * moe_skills.ROUNDS  # both have short answers
    held = {request[0][0][1] for skill in rows["skills"] for request in skill["val"]} | {
        row["prompt"] for row in scored
    }
    assert len(asked) > 90 and not asked & held


def test_the_first_fit_is_scikit_learns_logistic_regression(monkeypatch):
    torch.manual_seed(0)
    classes, weights = torch.randint(3, (600,)), torch.rand(600)
    x = (torch.randn(600, 5) + torch.eye(3, 5)[classes]) * torch.tensor([9.0, 1, 2, 1, 1])
    monkeypatch.setattr(moe_skills, "RIDGE", 0.0)
    ours = (x @ moe_skills.logistic_regression(x, classes, weights, 3).detach().T).softmax(-1)
    theirs = LogisticRegression(C=1e9, fit_intercept=False, max_iter=999).fit(x, classes, weights).predict_proba(x)
    np.testing.assert_allclose(ours, theirs, atol=0.01)
