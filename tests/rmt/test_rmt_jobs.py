"""Start tokens, data that is tokenised already, and generation from files."""

import pytest
import tiny

import rmt_lm

BOS, EOS = 2, 1


def loaded(lab, tmp_path, data, *flags):
    args = rmt_lm.parse_args(lab.command("rmt_lm", tmp_path / "run", "--eval_only --data", data, *flags))
    args.val_data = args.data
    return rmt_lm.load_data(args, rmt_lm.build_tokenizer(args), 8)[0]["val"], args


def test_each_document_starts_with_the_models_start_token(lab, tmp_path):
    texts = tiny.write_jsonl(tmp_path / "texts.jsonl", [dict(text="red dog")] * 20)
    tokens = loaded(lab, tmp_path, texts)[0].tokens.tolist()
    assert tokens == [BOS, *tokens[1:3], EOS] * 20


def test_padding_in_ready_tokens_is_left_out_and_other_masks_are_refused(lab, tmp_path):
    row = dict(input_ids=[7, 8, EOS, EOS], attention_mask=[1, 1, 1, 0], labels=[7, 8, EOS, -100])
    data = tiny.write_jsonl(tmp_path / "ids.jsonl", [row] * 20)
    assert loaded(lab, tmp_path, data)[0].tokens.tolist() == [7, 8, EOS] * 20
    tiny.write_jsonl(data, [row | dict(labels=[-100, 8, EOS, -100])] * 20)
    with pytest.raises(rmt_lm.UserError, match="labels masks real tokens"):
        loaded(lab, tmp_path, data)


def test_a_model_that_swallows_the_cache_is_refused(lab, tmp_path):
    model, _ = rmt_lm.load(lab.run("rmt_lm", tmp_path, "--steps 1"))
    forward = model.lm.forward
    model.lm.forward = lambda cache=None, **options: forward(**options)
    with pytest.raises(rmt_lm.UserError, match="ignores `cache=`"):
        rmt_lm.generate(model, [5, 6], 3)


def test_generate_continues_each_record_on_a_line_of_its_own(lab, tmp_path, capsys):
    out = lab.run("rmt_lm", tmp_path / "run", "--steps 1 --lr 0 --model", lab.model("llama"))
    texts = ["red dog sun " * 9, "map"]
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [dict(text=text) for text in texts])
    tiny.main("rmt_lm", "--max_new_tokens 3 --out", out, "--generate", rows)
    model, tokenizer = rmt_lm.load(out)
    expected = [tokenizer.decode(rmt_lm.generate(model, tokenizer.encode(text), 3, stop=EOS)) for text in texts]
    assert capsys.readouterr().out.split("\n")[:-1] == [" ".join(text.split()) for text in expected]
