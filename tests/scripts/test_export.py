"""--export: a folder that works on another machine."""

import importlib
import json
import re
import shutil
from pathlib import Path

import filelock
import pytest
import safetensors.torch
import tiny
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

each_script = pytest.mark.parametrize("script", tiny.SCRIPTS)
FLAGS = dict(rmt_lm="--use_lora --use_adapter --adapter_bottleneck_dim 4", moe_sft="--bits 4")


@each_script
def test_an_export_outlives_its_run_its_data_and_its_base(script, lab, tmp_path, capsys, monkeypatch):
    home, prompts = tmp_path / "home", tmp_path / "prompts.txt"
    base = shutil.copytree(lab.command(script, "unused")[1], home / "base")
    data = tiny.write_data(home / "data", script)
    out = lab.run(script, home / "run", FLAGS.get(script, "--seed 0"), "--model", base, "--data", data)
    trained = tiny.results(out)
    prompts.write_text("red dog\n")
    tiny.main(script, "--device cpu --out", out, "--generate", prompts)
    generated = capsys.readouterr().out

    shutil.rmtree(data)
    for _ in range(2):  # the same weights again change nothing
        tiny.main(script, "--device cpu --out", out, "--export", home / "export")
    export = shutil.move(home / "export", tmp_path / "elsewhere")
    shutil.rmtree(home)
    for file in export.iterdir():
        assert str(tmp_path).encode() not in file.read_bytes(), file
        assert file.stat().st_mode & 0o044 == export.stat().st_mode & 0o044
    readme = (export / "README.md").read_text()
    assert f"| `val_loss` | {trained['val_loss']:.4g} |" in readme and "Base model: `base`" in readme

    t5 = dict(model=lab.model("t5")) if script == "prompt_t5_ddp" else {}
    assert not importlib.import_module(script).load(export, **t5)[0].training
    flags = ["--device cpu --out", export, *(["--model", t5["model"]] if t5 else [])]
    tiny.main(script, *flags, "--generate", prompts)
    assert capsys.readouterr().out == generated
    with pytest.raises(SystemExit, match="name the data to evaluate"):
        tiny.main(script, *flags, "--eval_only")
    before = tiny.contents(export)
    scored = tiny.main(script, *flags, "--eval_only --data", lab.data(script))
    assert scored["val_loss"] == pytest.approx(trained["val_loss"], rel=1e-4)
    assert tiny.contents(export) == before
    assert b"max_new_tokens" not in before.get("generation_config.json", b"")

    monkeypatch.chdir(export)
    exec(re.search(r"```python\n(.*)```", readme, re.S)[1].replace("'base'", repr(t5.get("model"))), {})
    assert capsys.readouterr().out.endswith("\n")


def test_an_export_needs_a_run_and_replaces_nothing_else(lab, tmp_path, script="seq2seq_pretrain"):
    with pytest.raises(SystemExit, match="no checkpoint in"):
        lab.run(script, tmp_path / "run", "--export", tmp_path / "export")
    out = lab.run(script, tmp_path / "run", "--steps 1")
    mine = tiny.write_jsonl(tmp_path / "export" / "config.json", [1])
    with pytest.raises(SystemExit, match="would replace .*config.json"):
        tiny.main(script, "--out", out, "--export", mine.parent)
    assert mine.read_text() == "1\n"
    tiny.main(script, "--out", out, "--export", tmp_path / "taken")
    with pytest.raises(SystemExit, match="an export is written once"):
        tiny.main(script, "--out", lab.run(script, tmp_path / "other", "--steps 1"), "--export", tmp_path / "taken")
    with filelock.FileLock(tmp_path / ".busy.lock"), pytest.raises(SystemExit, match="another command is exporting"):
        tiny.main(script, "--out", out, "--export", tmp_path / "busy")
    (out / "export/mine.gguf").touch()
    assert list(lab.run(script, out, "--steps 2").glob("earlier/*/export/mine.gguf"))


def test_a_card_is_true_and_its_text_stays_text(lab, tmp_path):
    data = tiny.write_data(tmp_path / "a`[link](x)", "seq2seq_pretrain")
    out = lab.run("seq2seq_pretrain", tmp_path / "run", "--steps 1 --data", data, "--source_prefix", "```")
    card = ModelCard.load(out / "export/README.md")
    assert (card.data.base_model, card.data.pipeline_tag) == (None, None)
    assert card.text.count("```") == 2 and r"`a\x60[link](x)`" in card.text


def test_rmts_backbone_loads_as_a_stock_model_with_lora_merged(lab, tmp_path):
    out = lab.run("rmt_lm", tmp_path / "run", "--use_lora")
    tiny.main("rmt_lm", "--out", out, "--export", tmp_path / "export")
    stock, report = AutoModelForCausalLM.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(report.values())
    tokens, trained = torch.arange(9)[None], importlib.import_module("rmt_lm").load(out)[0]
    torch.testing.assert_close(stock(tokens).logits, trained.lm(tokens).logits, atol=1e-4, rtol=1e-4)


def test_a_text_that_looks_like_a_path_stays_text(lab, tmp_path, prefix="./fr "):
    seq2seq = importlib.import_module("seq2seq_pretrain")
    command = lab.command("seq2seq_pretrain", tmp_path / "run", "--steps 1")
    seq2seq.main([*command, "--source_prefix", prefix])
    with pytest.raises(SystemExit, match="--source_prefix"):
        seq2seq.main([*command, "--source_prefix", "/de "])
    seq2seq.main([*command, "--export", str(tmp_path / "export")])
    assert seq2seq.parse_args(["--out", str(tmp_path / "export"), "--eval_only"]).source_prefix == prefix


def test_a_change_to_the_prompts_encoding_reaches_the_adapter(lab, tmp_path):
    doubled = ("self.embed(input_ids, self.encoder_prompt())", "self.embed(input_ids, 2 * self.encoder_prompt())")
    hacked = tiny.hack("prompt_t5_ddp", tmp_path, doubled)
    hacked.main(lab.command("prompt_t5_ddp", tmp_path / "run"))
    exported = load_file(tmp_path / "run/export/adapter_model.safetensors")["prompt_embeddings"]
    torch.testing.assert_close(exported, 2 * hacked.load(tmp_path / "run")[0].encoder_prompt())


@pytest.mark.parametrize(
    "change, cause",
    [
        (("top.softmax(-1)  #", "top.sigmoid() / math.sqrt(self.k)  #"), "'math' is not defined"),
        (("self.scale = args.moe_scaling", "self.scale = 1 + args.lr"), "no attribute 'lr'"),
    ],
)
def test_changed_experts_that_an_export_cant_run_are_refused(change, cause, lab, tmp_path):
    hacked = tiny.hack("moe_sft", tmp_path, change)
    command = lab.command("moe_sft", tmp_path / "run", "--steps 1")
    hacked.main(command)
    with pytest.raises(SystemExit, match=f"doesn't open as its model card says.*{cause}"):
        hacked.main([*command, "--export", str(tmp_path / "export")])
    assert not (tmp_path / "export").exists()


def test_an_export_is_written_once(lab, tmp_path, script="seq2seq_pretrain"):
    out, export = lab.run(script, tmp_path / "run", "--steps 2"), tmp_path / "export"
    tiny.main(script, "--out", out, "--export", export)
    (export / "README.md").write_text("my own card")
    before = tiny.contents(export)
    tiny.main(script, "--out", out, "--export", export)
    inside = ["--export", export / "again"], ["--eval_only --cache_dir", export / "tokens"]
    for flags in (["--dtype bf16 --export", export], *inside):
        with pytest.raises(SystemExit, match="an export"):
            tiny.main(script, "--out", out, *flags)
    with pytest.raises(SystemExit, match="is an export"):
        lab.run(script, export / "run")
    lab.run(script, out, "--steps 4")
    with pytest.raises(SystemExit, match="name a new folder") as refusal:
        tiny.main(script, "--out", out, "--export", export)
    tiny.main(script, "--out", out, "--export", str(refusal.value).split()[-1])
    assert tiny.contents(export) == before and (tmp_path / "export-2/run.json").exists()


def test_an_edited_card_in_the_runs_own_export_is_set_aside(lab, tmp_path, script="prompt_t5_ddp"):
    out = lab.run(script, lab.run(script, tmp_path, "--steps 1"), "--steps 2")
    assert not (out / "earlier").exists()
    (out / "export/README.md").write_text("my own card")
    assert (lab.run(script, out, "--steps 3") / "earlier/1/export/README.md").read_text() == "my own card"


SCALED = "hidden.flatten(0, 1).index_select(0, batch.scored)  #"
UNEXPORTED = dict(
    rmt_lm=(
        "--seed 0",
        (
            "    run.restore(model, tokenizer)\n",
            "    run.restore(model, tokenizer)\n    model.embed = lambda t: 3 * RMT.embed(model, t)\n",
        ),
    ),
    seq2seq_pretrain=(
        "--seed 0",
        (
            "        self.headroom = headroom\n",
            "        self.headroom = headroom\n        self.more = nn.Linear(32, 32)\n",
        ),
        (SCALED, f"self.more({SCALED[:-3]})  #"),
    ),
    moe_sft=("--expert swiglu", ("F.silu(gate) * value", "F.silu(gate) * (1 + value)")),
    prompt_t5_ddp=(
        "--seed 0",
        ("return run_decoder(self, x, encoded, tree)", "return 2 * run_decoder(self, x, encoded, tree)"),
    ),
)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@each_script
def test_a_change_that_doesnt_reach_the_export_is_refused(script, dtype, lab, tmp_path):
    flags, *changes = UNEXPORTED[script]
    hacked = tiny.hack(script, tmp_path, *changes)
    hacked.main(lab.command(script, tmp_path / "run", flags, f"--skip_export {script != 'moe_sft'}"))
    with pytest.raises(SystemExit, match="doesn't give the run's outputs"):
        hacked.main(["--out", tmp_path / "run", "--export", tmp_path / "export", "--dtype", dtype])
    assert not list(tmp_path.glob("*export*/*"))
    assert (tmp_path / "run/export").exists() == (script == "moe_sft")  # which opens with the changed script


def test_a_card_has_only_scores_that_its_code_gave(lab, tmp_path, script="rmt_lm"):
    out = lab.run(script, tmp_path / "run")
    edited = tiny.hack(script, tmp_path, ("torch.tanh(relative)", "torch.tanh(2 * relative)"))
    edited.main(["--out", out, "--resume", out / "best.pt", "--export", tmp_path / "unscored"])
    assert "were not evaluated" in (tmp_path / "unscored/README.md").read_text()
    loss = edited.main(["--out", out, "--eval_only"])["val_loss"]
    edited.main(["--out", out, "--resume", out / "best.pt", "--export", tmp_path / "scored"])
    assert f"`val_loss` | {loss:.4g}" in (tmp_path / "scored/README.md").read_text()


def test_a_failed_check_of_the_runs_own_export_is_an_error_and_loses_nothing(lab, tmp_path, script="prompt_t5_ddp"):
    out = lab.run(script, tmp_path / "run", "--steps 2")
    good = tiny.contents(out / "export")
    hacked = tiny.hack(script, tmp_path, *UNEXPORTED[script][1:])
    with pytest.raises(SystemExit, match="doesn't give the run's outputs") as refusal:
        hacked.main(lab.command(script, out, "--resume", out / "last.pt"))
    assert [tiny.contents(folder) for folder in out.glob("earlier/*/export")] == [good]
    assert tiny.checkpoint(out)["step"] == 6 and not (out / "export").exists()
    assert hacked.main(str(refusal.value).split("`")[-2].split()) == tiny.results(out)


@pytest.mark.parametrize("script", ["moe_sft", "prompt_t5_ddp"])
def test_in_half_precision_a_slightly_wrong_export_fails_its_check(script, lab, monkeypatch):
    save = safetensors.torch.save_file

    def noisy(tensors, *args):
        save({name: tensor + 0.2 * tensor.std() * torch.randn_like(tensor) for name, tensor in tensors.items()}, *args)

    lab.run(script, "right", "--dtype bf16")
    monkeypatch.setattr(safetensors.torch, "save_file", noisy)
    with pytest.raises(SystemExit, match="doesn't give the run's outputs"):
        lab.run(script, "wrong", "--dtype bf16")


@pytest.mark.parametrize("script", ["seq2seq_pretrain", "moe_sft", "prompt_t5_ddp"])
def test_a_runs_own_export_names_no_path_of_the_data(script, lab, tmp_path):
    data = tiny.write_data(tmp_path / "secret/data", script)
    out = lab.run(script, tmp_path / "run", "--steps 1 --data", data, "--val_data", data / "valid.jsonl")
    assert not [name for name, content in tiny.contents(out / "export").items() if b"secret" in content]


def test_a_files_name_stays_text_on_the_card(lab):
    for split in ("train", "valid"):
        for name in ("a", "b`|\n# Heading"):
            rows = [dict(input=f"{split} {name} {i}.", question="red?", target="sun") for i in range(3)]
            tiny.write_jsonl(Path("task", split, f"{name}.jsonl"), rows)
    lab.run("rmt_qa", "run", "--steps 1 --data task")
    tiny.main("rmt_qa", "--out run --export export")
    card = Path("export/README.md").read_text()
    assert "\n# Heading" not in card and r"| `val_b\x60\x7c\n# Heading_accuracy` |" in card


def test_the_current_directory_is_not_replaced(lab, tmp_path):
    out = lab.run("rmt_lm", tmp_path / "run", "--steps 1")
    with pytest.raises(SystemExit, match="the current directory: name a new folder"):
        tiny.main("rmt_lm", "--out", out, "--export .")


@pytest.mark.parametrize(
    "script, name, flags",
    [("rmt_lm", "rmt-gate", ""), ("moe_sft", "my_moe", ""), ("prompt_t5_ddp", "mine", "--dec_prompt_tokens 1")],
)
def test_a_renamed_copys_card_runs(script, name, flags, lab, tmp_path, monkeypatch):
    hacked = tiny.hack(script, tmp_path, name=name)
    hacked.main(lab.command(script, tmp_path / "run", f"--steps 1 {flags}"))
    folder = tmp_path / "run/export"
    if script != "moe_sft":
        folder = tmp_path / "export"
        hacked.main(["--out", tmp_path / "run", "--export", folder])
    card = (folder / "README.md").read_text()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(folder)
    exec(re.search(r"```python\n(.*)```", card, re.S)[1].replace("'t5'", repr(lab.model("t5"))), {})
    assert f"{script}." not in card.replace(f"data-{script}", "")


@pytest.mark.parametrize("script", ["seq2seq_pretrain", "moe_sft"])
def test_a_card_and_its_tokenizer_ask_for_what_transformers_4_doesnt_give_by_default(script, lab):
    lab.run(script, "run", "--steps 1")
    tiny.main(script, "--out run --export export")
    assert "token_type_ids" not in json.loads(Path("export/tokenizer_config.json").read_text())["model_input_names"]
    assert script != "moe_sft" or "return_dict=True" in Path("export/README.md").read_text()
