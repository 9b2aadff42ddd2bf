"""Each flag of the papers' own code works, or is refused by name with the reason."""

import importlib

import pytest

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
        ("prompt_t5_ddp", "--prompt_type embed"),
        ("prompt_t5_ddp", "--mode pred"),
        ("prompt_t5_ddp", "-sr 0.5"),
    ],
)
def test_flags_that_are_refused(script, flags):
    with pytest.raises(common.UserError, match=f"{flags.split()[0]} .*is not supported: .+"):
        importlib.import_module(script).parse_args(flags.split())


def test_a_scaled_rate_is_not_scaled_again_on_resuming(lab, tmp_path, monkeypatch):
    out = lab.run("prompt_t5_ddp", tmp_path, "--steps 1 --scale_lr")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert importlib.import_module("prompt_t5_ddp").parse_args(["--out", str(out)]).lr == 0.01
