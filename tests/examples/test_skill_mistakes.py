"""A join that would give a wrong model is refused, and its numbers say what they are."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from test_content import change_weights
from test_skills import SKILL, folder, requests_of  # noqa: F401

import moe_sft
import moe_skills


@pytest.fixture
def here(folder):  # noqa: F811
    """The skills `first` and `second` and their data, in the current folder."""
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    for name in ("first", "second"):
        requests_of(folder, name, Path(f"{name}.txt"))


def join(skills, *flags):
    short = "--data other.jsonl --steps 2 --max_new_tokens 4 --device cpu --out all"
    return tiny.main("moe_skills", short, f"--experts_from {skills}", *flags)


def train(name, base, *flags):
    tiny.main("moe_skills", SKILL, f"--steps 2 --data second.jsonl --out {name} --model", base, *flags)


def export(name, as_released=False):
    tiny.main("moe_skills", f"--out {name} --export {name}-export")
    file = Path(f"{name}-export/run.json")
    if as_released:  # it had no fingerprint of its base
        file.write_text(json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "trained_on"}))


REQUESTS = "--requests first.txt second.txt"


def test_a_skill_with_another_chat_template_is_refused(here, lab):
    base = Path(shutil.copytree(lab.model("llama"), "base"))
    (base / "chat_template.jinja").write_text(tiny.CHAT.replace("\n", ": "))
    train("third", base)
    export("third")
    for third in ("third", "third/export", "third-export"):
        with pytest.raises(SystemExit, match="another chat template"):
            join(f"first {third}", REQUESTS)
    join("first second --model base")  # the skills' template counts, and not this copy's
    assert moe_skills.load("all")[1].chat_template == tiny.CHAT


@pytest.mark.parametrize("matrix, as_released", [("q_proj", False), ("k_proj", True), ("up_proj", True)])
def test_an_export_of_another_base_is_refused(matrix, as_released, here, lab):
    change_weights(Path(shutil.copytree(lab.model("llama"), "base")), f"1.self_attn.{matrix}", f"1.mlp.{matrix}")
    train("third", "base")
    export("third", as_released)
    with pytest.raises(SystemExit, match="third-export was trained on another base"):
        join("first third-export", REQUESTS)


@pytest.mark.parametrize("as_released", [False, True])
def test_an_export_in_4_bits_joins_in_bf16(as_released, here, lab):
    train("third", lab.model("llama"), "--bits 4")
    export("third", as_released)
    assert join("third-export --requests second.txt --dtype bf16 --model", lab.model("llama"))


def test_a_retrained_skill_needs_a_new_join(here, lab):
    with tiny.stopping_at(1):
        join("first second --restart")
    before = tiny.checkpoint("all")["model"]["lm.experts.0.up"]
    train("second", lab.model("llama"), "--restart")
    with pytest.raises(SystemExit, match="--experts_from has other weights .* --restart"):
        join("first second")
    join("first second --restart")
    after = tiny.checkpoint("all")["model"]["lm.experts.0.up"]
    assert torch.equal(before[0], after[0]) and not torch.equal(before[1], after[1])


@pytest.mark.parametrize(
    "words, message",
    [
        ("first second --requests first.txt first.txt", "requests for .*second are also those of .*first"),
        ("first second --requests other.jsonl second.txt", "are also those of --data"),
        (f"first first/export {REQUESTS}", "are the same skill"),
        ("first second --requests second.jsonl first.jsonl", "give --requests in the order of --experts_from"),
        ("first second --requests second.jsonl first.txt", "give --requests in the order of --experts_from"),
    ],
)
def test_requests_that_belong_elsewhere_are_refused(words, message, here):
    with pytest.raises(SystemExit, match=message):
        join(words)


def test_a_specialist_that_says_nothing_is_refused(here, monkeypatch):
    monkeypatch.setattr(moe_sft, "generate", lambda model, template, prompts, **_: [""] * len(prompts))
    with pytest.raises(SystemExit, match="first answers its requests with nothing"):
        join("first second", REQUESTS)
    assert join("first second --requests first.jsonl second.jsonl")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_an_export_that_lacks_a_file_is_refused(name, here):
    export("second")
    Path("second-export", name).unlink()
    with pytest.raises(SystemExit, match=f"damaged export .*{name} is missing"):
        join("first second-export", REQUESTS)


def test_answers_that_the_specialist_wrote_give_an_agreement(here, capsys):
    results = join("first second --requests first.txt second.jsonl --max_new_tokens 2")  # which cuts them
    assert "skill first: '" in capsys.readouterr().err
    assert results["val_first_agreement_alone"] == results["val_first_accuracy_alone"] == 100
    assert results["val_first_rows"] == 3 and "val_second_agreement" not in results
    exact, agreement = Path("all/export/README.md").read_text().split("Agreement with the specialist")
    assert "first" not in exact and "| `second` |" in exact and "| `first` |" in agreement and "| 3 |" in agreement
    assert str(Path.cwd()) not in Path("all/export/run.json").read_text()


def test_the_routers_first_fit_holds_a_bounded_sample(here, monkeypatch):
    sizes, fit = [], moe_skills.logistic_regression
    monkeypatch.setattr(moe_skills, "FIT_SIZE", 32 * 500)
    monkeypatch.setattr(moe_skills, "logistic_regression", lambda x, *more: sizes.append(len(x)) or fit(x, *more))
    results = join("first second")
    assert 400 < max(sizes) <= 500 and results["val_first_loss"] < results["val_loss_untrained"]
