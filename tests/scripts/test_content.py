"""An input is known by its content, and never by its path or its name."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import common

SCRIPT = "rmt_lm"


def change_weights(base, *names):
    tensors = load_file(base / "model.safetensors")
    changed = {name: 1.05 * tensor for name, tensor in tensors.items() if any(part in name for part in names)}
    save_file(tensors | changed, base / "model.safetensors", dict(format="pt"))


@pytest.fixture
def base(lab):
    return Path(shutil.copytree(lab.model("llama"), "base")).resolve()


def test_only_the_weights_that_transformers_loads_count(base, lab):
    out = lab.run(SCRIPT, "run", "--use_lora --steps 1 --model", base)
    saved = tiny.checkpoint(out, "best.pt")
    saved["notes"]["base"] = common.sampled([base / "model.safetensors"])  # as 0.4.0 wrote it
    torch.save(saved, "earlier.pt")
    save_file(dict(other=torch.ones(3)), base / "consolidated.safetensors")
    expected = tiny.results(out)
    assert tiny.main(SCRIPT, "--eval_only --out run --resume earlier.pt") == expected

    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    (base / "model.safetensors").unlink()
    model.save_pretrained(base, max_shard_size="20KB")
    assert tiny.main(SCRIPT, "--eval_only --out run") == expected


def test_every_tensor_of_a_large_file_counts(tmp_path):
    tensors = dict(a=torch.zeros(2**20), b=torch.zeros(4), c=torch.zeros(2**21 + 2**13))
    found = set()
    for b in (0.0, 1.0):
        save_file(tensors | dict(b=torch.full((4,), b)), tmp_path / "model.safetensors")
        found.add(common.describe_weight_files(tmp_path))
    assert len(found) == 2


def test_a_base_with_another_setting_is_another_base(base, lab):
    lab.run(SCRIPT, "run", "--steps 1 --model", base)
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | dict(transformers_version="9", use_cache=False)))
    assert tiny.main(SCRIPT, "--eval_only --out run") == tiny.results("run")
    (base / "config.json").write_text(json.dumps(config | dict(hidden_act="relu")))
    with pytest.raises(SystemExit, match="the setting hidden_act in config.json of .* changed"):
        tiny.main(SCRIPT, "--eval_only --out run")


@pytest.mark.parametrize("flag", ["data", "model", "init_from"])
def test_a_stopped_run_whose_input_has_changed_is_refused_or_restarts(flag, base, lab):
    data = tiny.write_data(Path("data"), SCRIPT)
    start = ["--init_from", lab.run(SCRIPT, "start", "--steps 1 --model", base)] * (flag == "init_from")
    flags = ["--steps 3 --data", data, "--model", base, *start]
    with tiny.stopping_at(2):
        lab.run(SCRIPT, "run", *flags, "--restart")
    if flag == "data":
        tiny.write_data(data, SCRIPT, seed=1)
    elif flag == "model":
        change_weights(base, "q_proj")
    else:
        lab.run(SCRIPT, "start", "--steps 2 --model", base)

    with pytest.raises(SystemExit, match=f"--{flag} .*--restart"):
        lab.run(SCRIPT, "run", *flags)
    if flag != "data":  # the other way out
        assert tiny.main(SCRIPT, "--device cpu --out", shutil.copytree("run", "continued"))
    tiny.assert_same_weights(lab.run(SCRIPT, "run", *flags, "--restart"), lab.run(SCRIPT, "fresh", *flags))
    assert tiny.checkpoint("run/earlier/1")["step"] == 2


def test_a_built_in_name_is_never_a_path(lab):
    import rmt_qa

    for name in ("tiny", "None"):
        shutil.copytree(lab.model("llama"), name)
    args = rmt_qa.parse_args("--data x --model_cfg tiny --model None".split())
    assert (args.model_cfg, args.model, args.optimizer) == ("tiny", None, "muon")
    assert rmt_qa.parse_args("--data x --model_cfg ./tiny --tokenizer x".split()).model_cfg == str(
        Path("tiny").resolve()
    )


@pytest.mark.parametrize("damage", ["cut", "missing", "changed"])
def test_a_damaged_export_is_named_as_that(damage, lab):
    lab.run(SCRIPT, "run", "--steps 1 --model", lab.model("llama"))
    tiny.main(SCRIPT, "--out run --export export")
    weights = Path("export/model.safetensors")
    if damage == "cut":
        weights.write_bytes(weights.read_bytes()[:-100])
    elif damage == "missing":
        weights.unlink()
    else:
        change_weights(weights.parent, "q_proj")
    for flags in ("--out run --export export", "--out export --eval_only"):
        with pytest.raises(SystemExit, match="export is a damaged export .*model.safetensors"):
            tiny.main(SCRIPT, flags)
    tiny.main(SCRIPT, "--out run --export again")


@pytest.mark.parametrize(
    "flags", ["--tokenizer run/export", "--config run/export/config.json", "--data run/val_predictions.txt"]
)
def test_a_run_cant_read_what_it_would_replace(flags, lab, script="seq2seq_pretrain"):
    lab.run(script, "run", "--steps 1")
    with pytest.raises(SystemExit, match="which it starts from: choose another --out"):
        lab.run(script, "run", "--restart", flags)
    assert not Path("run/earlier").exists()
