"""--paper is the authors' recipe, and each flag of their code works, or is refused with the reason."""

import importlib

import pytest
import tiny

import common

RMT_UNREAD = """--input_prefix a --segment_ordering regular --memory_forward_func f --memory_layers all
    --share_memory_layers --reconstruction_loss_coef 0 --retain_graph --use_truncated_backward --scale_parameter
    --relative_step --warmup_init --working_dir ."""


@pytest.mark.parametrize(
    "script, flags, expected",
    [
        ("rmt_lm", "--sliding_window --k2 4", dict(num_mem_tokens=0)),
        ("rmt_lm", RMT_UNREAD, dict(k2=-1)),
        ("seq2seq_pretrain", "--length-ratio inf", dict(length_ratio=None)),
        ("moe_sft", "--warmup_ratio 0.2 --save_total_limit 3 --fp16 True", dict(warmup=0.2, keep=3, dtype="fp16")),
        ("moe_sft", "--resume_from_checkpoint True", dict(resume=None)),
        ("moe_sft", "--lr_scheduler_type cosine_with_restarts", dict(schedule="cosine_with_restarts")),
        ("prompt_t5_ddp", "--mode train -pt param -c True -p 1 -gp 0 1 -sl 9", dict(eval_only=False, size_limit=9)),
        ("prompt_t5_ddp", "--mode eval --model t5-base", dict(eval_only=True)),
    ],
)
def test_flags_that_work(script, flags, expected, tmp_path):
    args = importlib.import_module(script).parse_args([*flags.split(), "--out", str(tmp_path)])
    assert {name: vars(args)[name] for name in expected} == expected


@pytest.mark.parametrize(
    "script, flags",
    [
        ("rmt_lm", "--working_dir elsewhere"),
        ("prompt_t5_ddp", "--mode pred"),
        ("prompt_t5_ddp", "-sr 0.5"),
    ],
)
def test_flags_that_are_refused(script, flags):
    with pytest.raises(common.UserError, match="is not supported: .+"):
        importlib.import_module(script).parse_args(flags.split())


def test_a_scaled_rate_is_not_scaled_again_on_resuming(lab, tmp_path, monkeypatch):
    out = lab.run("prompt_t5_ddp", tmp_path, "--steps 1 --scale_lr")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert importlib.import_module("prompt_t5_ddp").parse_args(["--out", str(out)]).lr == 0.01


RMT = "--task_name DATA --model_path OUT --from_pretrained MODEL --model_type decoder --batch_size 2 --iters 10000"
RMT += " --k1 -1 --optimizer AdamW --weight_decay 0.001 --lr 1e-04 --lr_scheduler linear --num_warmup_steps 1000"
RMT_MEMORY = f"{RMT} --input_seq_len 248 --input_size 128 --num_mem_tokens 2 --max_n_segments 2 --k2 4 --use_lora"
RMT_MEMORY += " --freeze_model_weights --clip_grad_value 5"
SEQ2SEQ = "-cn MODEL -d DATA -s source target --save-dir OUT --max-tokens 4096 --iter-per-update 2 -lr 7e-4"
SEQ2SEQ += " --num-warmup-steps 4000 --num-training-steps 100000 --fp32"
MOE = "--model_name_or_path MODEL --data_path DATA --output_dir OUT --bf16 True --model_max_length 512"
MOE += " --num_train_epochs 1 --per_device_train_batch_size 1 --gradient_accumulation_steps 16 --save_strategy steps"
MOE += " --learning_rate 2e-4 --adam_beta2 0.999 --max_grad_norm 0.3 --weight_decay 0.0 --warmup_steps 200 --tf32 True"
DPT = "--datasets=rte --model_name MODEL --enc_prompt_tokens 100 -ts 16 -e 100 --bottle_neck 10 -lp DATA --out OUT"
DPT_SETS = dict(prompt_init="uniform", classes="written", targets="digits", wording="plain", dropout=0.1, lr=0.3)


@pytest.mark.parametrize(
    "script, line, expected",
    [
        ("rmt_lm", f"{RMT} --input_seq_len 256 --input_size 256", dict(num_mem_tokens=0, max_n_segments=1, seed=42)),
        ("rmt_lm", RMT_MEMORY, dict(memory="paper", memory_lr_scale=1, max_n_segments=2, max_grad_norm=0)),
        ("seq2seq_pretrain", SEQ2SEQ, dict(label_smoothing=0, optim="adam", average=0, adam_beta2=0.999)),
        ("moe_sft", MOE, dict(template="reference", dropout=0.1, balance_coef=0, recompute=True, lr=2e-4)),
        ("prompt_t5_ddp", DPT, DPT_SETS),
    ],
)
def test_the_authors_line(script, line, expected, lab, tmp_path, capsys):
    data = tiny.write_data(tmp_path / "data", script, train=60)
    if script == "prompt_t5_ddp":
        rows = [dict(premise=word, hypothesis="red", label=i % 2) for i, word in enumerate(tiny.WORDS)]
        data = tiny.write_jsonl(tmp_path / "rte.jsonl", rows)
    places = dict(MODEL=lab.command(script, "unused")[1], DATA=str(data), OUT=str(tmp_path / "run"))
    argv, module = [places.get(word, word) for word in line.split()], importlib.import_module(script)

    ours = vars(module.parse_args(argv))
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "--paper" in line]
    differing = [name for name, value in expected.items() if ours[name] != value]
    assert differing and all(f"--{name} " in warning for name in differing)

    module.main([*argv, "--paper", "--steps", "2", "--device", "cpu"])
    assert "--paper" not in capsys.readouterr().err
    remembered = vars(module.parse_args(["--out", places["OUT"]]))
    assert remembered["paper"] and {name: remembered[name] for name in expected} == expected


def test_paper_beats_a_preset_and_gives_way_to_what_is_typed(tmp_path):
    def parsed(script, flags):
        return importlib.import_module(script).parse_args(["--paper", "--data", ".", "--out", str(tmp_path), *flags])

    assert parsed("seq2seq_pretrain", []).optim == "adam" and parsed("moe_sft", []).max_length == 2048
    assert parsed("rmt_lm", ["--curriculum", "2", "5"]).max_n_segments == 5
    assert parsed("prompt_t5_ddp", ["-el", "7"]).enc_prompt_tokens == 7
