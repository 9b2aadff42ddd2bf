"""The Recurrent Memory Transformer against a naive one, and its data."""

import json
import math
import weakref

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import rmt_lm
import rmt_qa
from readers import Files
from rmt_lm import Corpus, build_tokenizer

FAMILIES = ["gpt2", "gpt_neox", "llama"]
S, M = 6, 2


def build(lab, family, flags=""):
    argv = f"--model {lab.model(family)} --data {lab.data('rmt_lm')} --input_size 10 --dropout 0 --dtype fp32"
    script = rmt_qa if "associative" in flags else rmt_lm
    args = script.parse_args(f"{argv} --memory paper {flags}".split())
    torch.manual_seed(0)
    return script.build_model(args, build_tokenizer(args), {}).train()


def read(model, tokens, history, **options):
    """The model on rows of tokens, which are scored from position `history` on."""
    B, L = len(tokens), tokens.shape[1] - 1 - model.args.overlap
    return model(rmt_lm.Batch(tokens, np.tile(np.arange(L) >= history, (B, 1))), **options)


def naive_logits(lm, memory, tokens, cuts=(), reset=False):
    """The paper's recurrence on a stock model, with logits everywhere."""
    first = state = memory.expand(len(tokens), -1, -1)
    logits = []
    for i, segment in enumerate(tokens.split(S, dim=1)):
        state = first if reset else state.detach() if i in cuts else state
        out = lm(
            inputs_embeds=torch.cat([state, lm.get_input_embeddings()(segment), state], 1), output_hidden_states=True
        )
        state = out.hidden_states[-1][:, -M:]
        logits.append(out.logits[:, M:-M])
    return torch.cat(logits, 1)


def random_tokens(*shape):
    return torch.randint(5, 300, shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "family, flags, history, cuts",
    [(family, "", 24, []) for family in [*rmt_lm.POSITION_WISE, "opt"]]
    + [("gpt2", "--recompute", 0, []), ("llama", "--k2 2", 24, [1, 3]), ("opt", "--k2 2 --recompute", 0, [1, 3])],
)
def test_loss_and_gradients_equal_a_naive_rmt(lab, family, flags, history, cuts):
    model, stock = build(lab, family, flags), AutoModelForCausalLM.from_pretrained(lab.model(family))
    tokens, memory = random_tokens(3, 5 * S + 1), model.memory.detach().clone().requires_grad_()
    logits = naive_logits(stock, memory, tokens[:, :-1], cuts)[:, history:]
    expected = F.cross_entropy(logits.flatten(0, 1), tokens[:, history + 1 :].flatten(), reduction="sum")
    loss = read(model, tokens, history)[1]
    (loss + expected).backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(tiny.gradients(model.lm), tiny.gradients(stock), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(
        model.memory.grad, memory.grad if memory.grad is not None else 0 * memory, rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize("k2, reached", [(-1, 4), (1, 1), (3, 3)])
def test_no_gradient_and_no_graph_beyond_the_cut(lab, k2, reached):
    model, graphs = build(lab, "gpt_neox", f"--k2 {k2}"), []
    model.lm.base_model.register_forward_hook(lambda *_: graphs.append(torch.is_grad_enabled()))
    read(model, torch.arange(10, 11 + 4 * S)[None], 3 * S)[1].backward()
    touched = model.lm.get_input_embeddings().weight.grad[10 : 10 + 4 * S].view(4, -1).any(1).tolist()
    assert touched == graphs == [False] * (4 - reached) + [True] * reached


def test_weights_get_gradients_behind_a_cut_under_autocast(lab):
    model = build(lab, "llama", "--k2 2")
    with torch.autocast("cpu", torch.bfloat16):
        loss = read(model, random_tokens(1, 4 * S + 1), 3 * S)[1]
    loss.backward()
    assert all(weight.grad is not None and weight.grad.any() for weight in model.lm.parameters())


def test_recomputation_keeps_dropout_and_holds_almost_nothing_per_segment(lab):
    def step(flags, n):
        model, held = build(lab, "gpt2", f"--dropout 0.1 --use_adapter {flags}"), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: held.append(weakref.ref(x)) or x, lambda x: x):
            loss = read(tiny.shake(model), random_tokens(2, n * S + 1), 0, noise=0.5)[1]
        size = sum(x.numel() for ref in held if (x := ref()) is not None)
        loss.backward()
        return size, tiny.gradients(model)

    (plain, expected), (recomputed, gradients) = step("--recompute False", 20), step("--recompute", 20)
    torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=1e-3)
    assert recomputed < plain / 50


def test_no_memory_and_one_segment_is_the_stock_model(lab, family="gpt2"):
    tokens, stock = random_tokens(2, 11), AutoModelForCausalLM.from_pretrained(lab.model(family))
    torch.testing.assert_close(
        read(build(lab, family, "--num_mem_tokens 0"), tokens, 0)[1] / 20, stock(tokens, labels=tokens).loss
    )


def test_sliding_window_equals_a_model_that_has_one(lab):
    """Mistral is Llama with a sliding window."""
    model, tokens = build(lab, "llama", "--sliding_window --max_n_segments 3"), random_tokens(2, 31)
    stock = AutoModelForCausalLM.from_pretrained(lab.model("mistral"), sliding_window=10)
    stock.load_state_dict(model.lm.state_dict())
    logits = stock(tokens[:, :-1]).logits
    expected = F.cross_entropy(logits[:, 20:].flatten(0, 1), tokens[:, 21:].flatten(), reduction="sum")
    torch.testing.assert_close(read(model, tokens, 20)[1], expected)
    torch.testing.assert_close(rmt_lm.Reader(model).read(tokens[:1, :25]), logits[0, 24])


@pytest.mark.parametrize("family, prompt", [("gpt2", 1), ("gpt_neox", S), ("opt", 2 * S + 2)])
def test_generation_equals_teacher_forcing_across_boundaries(lab, family, prompt):
    model, tokens = build(lab, family).eval(), random_tokens(1, 4 * S + 1)
    reader = rmt_lm.Reader(model)
    logits = [reader.read(part) for part in [tokens[:, :prompt], *tokens[:, prompt:].split(1, 1)]]
    torch.testing.assert_close(
        torch.stack(logits), naive_logits(model.lm, model.memory, tokens)[0, prompt - 1 :], rtol=1e-4, atol=1e-4
    )
    start = tokens[0, :prompt].tolist()
    new = rmt_lm.generate(model, start, 9)
    forced = naive_logits(model.lm, model.memory, torch.tensor([start + new]))
    assert forced[0, prompt - 1 : -1].argmax(-1).tolist() == new
    assert rmt_lm.generate(model, start, 9, 5.0, top_k=1) == new != rmt_lm.generate(model, start, 9, 5.0)
    assert rmt_lm.generate(model, start, 9, stop=new[3]) == new[: new.index(new[3])]


@pytest.mark.parametrize("family", ["gpt2", "llama", "opt"])
def test_lora_and_adapters_start_silent_and_all_get_gradients(lab, family):
    model, tokens = build(lab, family, "--use_lora --use_adapter --freeze_model_weights").eval(), random_tokens(2, 13)
    plain = build(lab, family).eval()
    plain.memory.data.copy_(model.memory)
    torch.testing.assert_close(read(model, tokens, 0)[1], read(plain, tokens, 0)[1])
    read(tiny.shake(model), tokens, 0)[1].backward()
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    kinds = {next(kind for kind in ("memory", "lora_", "adapter") if kind in name) for name in trained}
    assert len(kinds) == 3
    assert all(weight.grad.any() for weight in trained.values())


def test_adapter_formula(lab):
    layer, x = tiny.shake(build(lab, "llama", "--use_adapter")).eval().lm.model.layers[0], torch.randn(2, 3, 32)
    norm, down, _, _, up = layer.adapter
    torch.testing.assert_close(layer.mlp(x), layer.mlp.forward(x) + 4 * up(down(norm(x)).relu()))


@pytest.mark.parametrize("flags, n", [("", 3), ("--sum_loss", 3), ("--stream", 99)])
@pytest.mark.parametrize("reset", [False, True])
def test_evaluation_scores_each_token_once(lab, flags, n, reset):
    model, tokens = build(lab, "llama", flags).eval(), random_tokens(20 * S + 4)
    losses = []
    for start in range(0, len(tokens) - 1, S):  # each segment with the history that it should have
        first = start - start % (n * S) if flags == "--sum_loss" else max(start - (n - 1) * S, 0)
        window = tokens[first : start + S + 1]
        logits = naive_logits(model.lm, model.memory, window[None, :-1], reset=reset)[0]
        losses += F.cross_entropy(logits, window[1:], reduction="none")[start - first :].tolist()
    scores = rmt_lm.evaluate(model, Corpus(tokens.numpy(), S, model.args), 3, use_memory=not reset)
    assert len(losses) == len(tokens) - 1
    assert scores == pytest.approx(dict(loss=np.mean(losses), ppl=math.exp(np.mean(losses))), rel=1e-5)


def test_curriculum_and_varying_segment_counts(lab, tmp_path, monkeypatch):
    whole = lab.run("rmt_lm", tmp_path / "whole", "--curriculum 1,2 4 --memory_noise 1 --save_every 3 --keep 2")
    assert tiny.column(whole, "segments") == [1, 1, 2, 2, 4, 4]
    resumed = lab.run(
        "rmt_lm", tmp_path / "resumed", "--curriculum 1 2 4 --memory_noise 1 --resume", whole / "step_00000003.pt"
    )
    tiny.assert_same_weights(whole, resumed)
    varied = lab.run("rmt_lm", tmp_path / "vary", "--vary_n_segments --steps 15")
    assert set(tiny.column(varied, "segments")) == {1, 2, 3}


def test_every_kind_of_data_gives_the_same_tokens(lab, tmp_path, monkeypatch):
    import datasets

    tokenizer = AutoTokenizer.from_pretrained(lab.model("gpt2"))
    lines = {split: [f"red {split} </s> sun\n", "", "map  tree\n"] * 20 for split in ("train", "validation", "test")}
    expected = {split: tokenizer.encode("".join(lines[split]), split_special_tokens=True) for split in lines}
    (tmp_path / "wiki").mkdir()
    for split in lines:
        (tmp_path / "wiki" / f"wiki.{split}.raw").write_text("".join(lines[split]))
        tiny.write_jsonl(tmp_path / "jsonl" / f"{split}.jsonl", [dict(Text=line) for line in lines[split]])
    ids = {split: datasets.Dataset.from_dict(dict(input_ids=[row[:7], row[7:]])) for split, row in expected.items()}
    datasets.DatasetDict(ids).save_to_disk(tmp_path / "ids")
    hub = {split: datasets.Dataset.from_dict(dict(text=lines[split])) for split in lines}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: {("Salesforce/wikitext", "wikitext-2-v1"): hub}[name])
    for source in (tmp_path / "wiki", tmp_path / "jsonl", tmp_path / "ids", "wikitext-2-v1"):
        args = rmt_lm.parse_args(lab.command("rmt_lm", tmp_path / "run", "--data", source))
        data, _ = rmt_lm.load_data(args, build_tokenizer(args), S)
        assert [data[split].tokens.tolist() for split in ("train", "val", "test")] == [*expected.values()]
    assert 1 not in expected["train"]


def test_each_file_of_plain_text_is_a_document(lab, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(lab.model("gpt2"))
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text("red dog\n")
    passages = rmt_lm.read_passages(tokenizer, "text", Files(tmp_path.iterdir()))
    assert tokenizer.decode(sum(rmt_lm.encode(tokenizer, passages), [])) == "<s>red dog\n</s>" * 2


def test_a_long_line_is_tokenised_in_pieces_with_the_same_result(lab):
    tokenizer, text = AutoTokenizer.from_pretrained(lab.model("gpt2")), "red  dog sun map " * 10_000
    pieces = list(rmt_lm.encode(tokenizer, [text]))
    assert len(pieces) > 5 and sum(pieces, []) == tokenizer.encode(text, add_special_tokens=False)


def test_pass_keys_are_hidden_in_an_earlier_segment():
    args = rmt_lm.parse_args([])
    tokenizer, size = build_tokenizer(args), rmt_lm.segment_length(args)
    texts = rmt_lm.load_data(args, tokenizer, size)[0]["val"].cover(5)
    rows, places = [text.tokens(0, 5 * size + 1) for text in texts], set()
    for row in rows:
        key = tokenizer.decode(row[-texts[0].scored :])
        assert len(key.split()) == 3 and not {*row[-3:]} & {*row[4 * size : -3]}
        (place,) = [i for i in range(4) if f"The pass key is {key}" in tokenizer.decode(row[i * size : (i + 1) * size])]
        places.add(place)
    assert places == {0, 1, 2, 3}


def test_the_demo_learns_to_use_its_memory(tmp_path):
    tiny.main("rmt_lm", "--device cpu --curriculum 2 --steps 200 --memory_noise 0 --eval_lengths 2 --out", tmp_path)
    assert tiny.results(tmp_path)["val_accuracy"] > 90 and tiny.results(tmp_path)["val_accuracy_no_memory"] < 5
    short = tiny.results(tmp_path)["val_loss"]
    tiny.main("rmt_lm", "--eval_only --max_n_segments 20 --out", tmp_path)
    results = tiny.results(tmp_path)
    assert results["val_loss"] > short == pytest.approx(results["val_loss_at_2"], abs=1e-3)


def test_a_frozen_backbone_from_another_run_or_a_config_survives(lab, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(tiny.LLAMA | dict(model_type="llama", vocab_size=384)))
    flags = ["--device cpu --steps 2 --lr 0.01 --input_size 12 --data", lab.data("rmt_lm"), "--out"]
    tiny.main(
        "rmt_lm", *flags, tmp_path / "a", "--num_mem_tokens 0 --model_cfg", config, "--tokenizer", lab.model("gpt2")
    )
    config.unlink()
    tiny.main("rmt_lm", *flags, tmp_path / "b", "--num_mem_tokens 2 --use_lora --seed 1 --backbone_cpt", tmp_path / "a")
    first, second = (rmt_lm.load(tmp_path / name)[0].lm.model.layers[0].self_attn.q_proj for name in "ab")
    assert torch.equal(first.weight, second.base_layer.weight) and second.lora_B.default.weight.any()


@pytest.mark.parametrize("optimizer", ["AdamW", "Adafactor"])
def test_the_published_launch_line(lab, tmp_path, capsys, optimizer):
    line = f"""--task_name {tiny.write_data(tmp_path / "data", "rmt_lm", train=60)} --model_path {tmp_path}/run
        --from_pretrained {lab.model("gpt2")} --model_type decoder --model_cls transformers:AutoModelForCausalLM
        --memory_cell_cls modeling_rmt.language_modeling:MemoryCell --model_cpt None --input_seq_len 248
        --recurrent_wrapper_cls modeling_rmt.language_modeling:RecurrentWrapper --input_size 128 --target_seq_len 128
        --num_mem_tokens 2 --max_n_segments 2 --batch_size 2 --gradient_accumulation_steps 2 --iters 2 --k1 -1 --k2 4
        --use_lora --freeze_model_weights --optimizer {optimizer} --weight_decay 0.001 --lr 1e-04 --lr_scheduler linear
        --num_warmup_steps 1000 --data_n_workers 2 --log_interval 100 --valid_interval 1000 --show_valid_examples 5
        --early_stopping_patience 15 --seed 43 --clip_grad_value 5.0 --save_best"""
    rmt_lm.main(line.split())
    assert capsys.readouterr().err.count("warning: ignoring") == 1
    saved = tiny.checkpoint(tmp_path / "run")
    assert (saved["global_batch"], saved["args"]["max_grad_norm"], saved["args"]["k2"]) == (4, 0, 4)
    assert all("lora" in name or name in ("memory", "gate") for name in saved["model"])


@pytest.mark.hub
def test_distilgpt2(hub, tmp_path):
    name = hub("distilbert/distilgpt2")
    tiny.main("rmt_lm", "--model", name, "--steps 1 --batch_size 1 --eval_keys 2 --use_lora --lr 0 --out", tmp_path)
    (model, tokenizer), stock = rmt_lm.load(tmp_path), AutoModelForCausalLM.from_pretrained(name)
    assert model.memory.std().item() == pytest.approx(stock.transformer.wte.weight.std().item(), rel=0.1)
    tokens = tokenizer("The capital of France is Paris.", return_tensors="pt").input_ids
    torch.testing.assert_close(
        rmt_lm.predict(model, model.embed(tokens), 0, slice(None))[1], stock(tokens).logits[0], rtol=1e-4, atol=1e-3
    )
    assert math.isfinite(tiny.results(tmp_path)["val_loss"])
