"""The mixture of adapter experts against a per-token loop and the stock model."""

import json
import shutil

import numpy as np
import processes
import pytest
import tiny
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import common
import moe_sft

FAMILIES = ["llama", "qwen2", "mistral", "opt", "gpt_neox", "cohere", "gemma2"]
CPU = torch.device("cpu")
TOKENS = torch.arange(20, 45)[None]


def build(lab, family="llama", flags=""):
    argv = lab.command("moe_sft", "unused", "--model", lab.model(family), f"--dtype fp32 --dropout 0 {flags}")
    torch.manual_seed(0)
    args = moe_sft.parse_args(argv)
    model = moe_sft.build_model(args, moe_sft.build_config(args), CPU)
    if args.recompute:
        model.lm.activation_checkpointing_enable()
    return model


def examples(*lengths):
    rng = np.random.default_rng(0)
    return [moe_sft.Example(rng.integers(5, 300, n), np.arange(n) >= n // 3) for n in lengths]


def step(model, batches):
    model.zero_grad()
    losses = torch.stack([torch.stack(model(moe_sft.collate(batch, CPU))[:2]) for batch in batches]).sum(0)
    losses.sum().backward()
    return losses.detach(), tiny.gradients(model)


@pytest.mark.parametrize("family", ["llama", "opt", "gemma2"])
def test_step_0_is_the_base_model(lab, family):
    stock = AutoModelForCausalLM.from_pretrained(lab.model(family))
    torch.testing.assert_close(build(lab, family).lm(TOKENS).logits, stock(TOKENS).logits)


@pytest.mark.parametrize("experts, k, tokens", [(4, 2, 20), (16, 1, 3)])
def test_the_block_equals_a_per_token_loop(experts, k, tokens):
    args = common.Args(num_experts=experts, topk=k, adapter_dim=8, moe_scaling=0.7, dropout=0.0)
    block = tiny.shake(moe_sft.Experts(16, args))
    x, h = (torch.randn(tokens, 16, requires_grad=True) for _ in range(2))
    rows = []
    for x_t, h_t in zip(x, h, strict=True):
        top, chosen = (block.router.weight @ x_t).topk(k)
        outputs = [block.up[e].T @ F.gelu(block.down[e] @ h_t) for e in chosen]
        rows.append(h_t + sum(gate * 0.7 * output for gate, output in zip(top.softmax(0), outputs, strict=True)))
    ours, naive, inputs = block(x, h), torch.stack(rows), [x, h, *block.parameters()]
    torch.testing.assert_close(ours, naive)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), inputs) for y in (ours, naive)), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_the_router_reads_the_input_and_the_experts_the_output(lab, family):
    model, x = tiny.shake(build(lab, family)), torch.randn(5, 32)
    layer = moe_sft.feed_forward_layers(model.lm)[0]
    if family == "opt":
        hooked, h = layer.fc2(layer.fc1(x).relu()), layer.fc2.forward(layer.fc1.forward(x).relu())
    else:
        hooked, h = layer.mlp(x), layer.mlp.forward(x)
    torch.testing.assert_close(hooked, model.experts[0](x, h))


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_equals_one_by_one_and_the_stock_loss(lab, family):
    model, data = tiny.shake(build(lab, family)), examples(10, 100, 25)
    packed = step(model, [data])
    torch.testing.assert_close(packed, step(model, [[example] for example in data]), atol=2e-3, rtol=1e-3)
    model.zero_grad()
    stock = 0
    for tokens, scored in data:
        labels = torch.tensor(np.where(scored, tokens, -100))[None]
        stock = stock + model.lm(torch.tensor(tokens)[None], labels=labels).loss * scored[1:].sum()
    torch.testing.assert_close(packed[0][0], stock)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("family", ["llama", "cohere", "gemma2", "granite"])
def test_the_chunked_head_has_the_plain_loss_and_gradient(lab, family, dtype):
    model, found = tiny.shake(build(lab, family, f"--dtype {dtype}")), []
    assert model.runs_head_apart and model.has_plain_head == (family == "llama")
    for _ in range(2):
        with common.autocast(model.args, CPU):
            loss = model(moe_sft.collate(examples(500), CPU)).prediction
        found.append([loss, *torch.autograd.grad(loss, [experts.up for experts in model.experts])])
        model.runs_head_apart = model.has_plain_head = False
    torch.testing.assert_close(*found, rtol=1e-4 if dtype == "fp32" else 0.02, atol=1e-3 if dtype == "fp32" else 0.05)


@pytest.mark.parametrize("family, dtype", [*((name, "fp32") for name in moe_sft.ONLY_CAUSAL), ("llama", "bf16")])
def test_attention_by_example_has_the_masked_loss_and_gradient(lab, family, dtype, monkeypatch):
    base = lab.model(family, sliding_window=None)
    model, found, widest = tiny.shake(build(lab, family, f"--dtype {dtype} --model {base}")), [], []
    stock = F.scaled_dot_product_attention
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda q, *rest, **more: widest.append(q.shape[2]) or stock(q, *rest, **more)
    )
    for _ in range(2):
        with common.autocast(model.args, CPU):
            loss = model(moe_sft.collate(examples(10, 2, 25), CPU)).prediction
        found.append([loss, *torch.autograd.grad(loss, [experts.up for experts in model.experts])])
        model.attends_apart = False
    assert widest == [9, 1, 24] * len(model.experts) + [34] * len(model.experts)
    torch.testing.assert_close(*found, rtol=1e-4 if dtype == "fp32" else 0.02, atol=1e-3 if dtype == "fp32" else 0.05)


def test_a_sliding_window_keeps_its_mask(lab):
    assert not build(lab, "mistral", f"--model {lab.model('mistral', sliding_window=4)}").attends_apart


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_recomputation_changes_nothing(lab, family):
    outcomes, calls = [], []
    for flags in ("", "--recompute"):
        model = tiny.shake(build(lab, family, f"--bits 4 --dropout 0.1 {flags}")).train()
        model.experts[0].router.register_forward_hook(lambda *_, flags=flags: calls.append(flags))
        outcomes.append(step(model, [examples(10, 30)]))
        assert all(experts.choices is None for experts in model.experts)  # or activations would stay alive
    torch.testing.assert_close(*outcomes)
    assert calls == ["", "--recompute", "--recompute"]


def test_balance_loss():
    batch = moe_sft.collate([moe_sft.Example(np.arange(9), np.ones(9, bool))], CPU)

    def balance(*layers):
        logits = (5 * F.one_hot(torch.tensor(layers), 4).float()).requires_grad_()
        loss = moe_sft.balance_loss(logits, logits.topk(1).indices, batch)[0] / 8
        return loss.item(), torch.autograd.grad(loss, logits)[0]

    likeliest = np.exp(5) / (np.exp(5) + 3)
    assert balance([0, 1, 2, 3] * 2)[0] == pytest.approx(1)
    collapsed, gradient = balance([0] * 8)
    assert collapsed == pytest.approx(4 * likeliest) and (gradient[..., 0] > 0).all() and (gradient[..., 1:] < 0).all()
    assert balance([0] * 8, [1] * 8, [2] * 8, [3] * 8)[0] == pytest.approx(collapsed)  # even only if layers are pooled


def test_the_balance_loss_evens_the_load(lab, tmp_path):
    off, on = (lab.run("moe_sft", tmp_path / str(c), f"--steps 30 --num_experts 8 --balance_coef {c}") for c in (0, 1))
    assert tiny.results(on)["val_max_load"] < tiny.results(off)["val_max_load"]
    assert np.sum(tiny.column(on, "expert_load")[-1], axis=1) == pytest.approx([1, 1], abs=1e-3)


@pytest.mark.parametrize("optim", ["adamw_torch", "paged_lion_8bit"])
def test_only_lora_experts_and_routers_change(lab, optim):
    model = build(lab, flags=f"--bits 4 --optim {optim}").train()
    before = {name: weight.data.clone() for name, weight in model.named_parameters()}
    optimizer = moe_sft.build_optimizer([w for w in model.parameters() if w.requires_grad], model.args)
    for _ in range(2):
        step(model, [examples(30)])
        optimizer.step()
    for name, weight in model.named_parameters():
        assert torch.equal(weight.data, before[name]) != ("lora_" in name or "experts" in name), name
    projection = model.lm.model.model.layers[0].mlp.up_proj.base_layer
    assert projection.weight.quant_state.quant_type == "nf4" and projection.weight.quant_state.nested
    assert sum("lora_A" in name for name in before) == 2 * 7 and optimizer.param_groups[0]["weight_decay"] == 0


@pytest.mark.parametrize("family, name", [("mixtral", "Mixtral"), ("bloom", "Bloom")])
def test_a_model_that_does_not_fit_is_refused_by_name(lab, family, name):
    with pytest.raises(common.UserError, match=name):
        build(lab, family)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_optimizer_state_is_paged_after_a_resume_where_it_can_be(lab, tmp_path, device):
    flags = f"--device {device} --optim paged_adamw_32bit --adapter_dim 1024"  # only large tensors are paged
    out, whole = lab.run("moe_sft", tmp_path / "parts", flags, "--steps 3"), lab.run("moe_sft", tmp_path, flags)
    saved = tiny.checkpoint(out)
    for tensor in torch.utils._pytree.tree_leaves(saved["optimizer"]["state"]) if device == "cpu" else []:
        if torch.is_tensor(tensor):
            tensor.is_paged = True  # as a GPU leaves it
    torch.save(saved, out / "last.pt")
    lab.run("moe_sft", out, flags)
    assert tiny.column(out, "loss") == pytest.approx(tiny.column(whole, "loss"), rel=0.02 if device == "cuda" else 0)
    state = torch.utils._pytree.tree_leaves(tiny.checkpoint(out)["optimizer"]["state"])
    assert any(getattr(tensor, "is_paged", False) for tensor in state) == (device == "cuda")


def save_logits(path, merge, result):
    torch.save(moe_sft.load(path, merge=merge)[0](TOKENS).logits.detach(), result)


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_export_and_merge_keep_the_logits(lab, tmp_path, family):
    sizes = "--bits 4 --num_experts 3 --topk 1 --adapter_dim 5 --lora_r 3 --lora_alpha 7 --moe_scaling 2"
    out = lab.run("moe_sft", tmp_path / "run", sizes, "--model", lab.model(family))
    trained = build(lab, family, sizes)
    untrained = trained.lm(TOKENS).logits
    common.restore(trained, moe_sft.build_template(trained.args, {}).tokenizer, tiny.checkpoint(out))
    expected, export = trained.lm(TOKENS).logits, shutil.move(out / "export", tmp_path / "moved")
    assert (expected - untrained).abs().max() > 0.1
    job = processes.CONTEXT.Process(target=save_logits, args=(export, False, tmp_path / "logits.pt"))
    job.start()
    assert processes.finish([job]) == [0]
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), expected)
    for path in (out, export):
        merged = moe_sft.load(path, merge=True)[0]
        torch.testing.assert_close(merged(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)
        assert not any("lora" in name or weight.dtype != torch.float32 for name, weight in merged.named_parameters())
    assert merged.generate(TOKENS, max_new_tokens=1)[0, -1] == expected[0, -1].argmax()
    assert not (export / "adapter_config.json").exists()  # peft would load half of the model
    tensors = load_file(export / "trained.safetensors")
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items() if not name.endswith("1.up")},
        export / "trained.safetensors",
    )
    with pytest.raises(common.UserError, match="is a damaged export .* trained.safetensors has changed"):
        moe_sft.load(export)


def test_without_experts_it_is_plain_lora_that_peft_loads(lab, tmp_path):
    from peft import PeftModel

    out = lab.run("moe_sft", tmp_path, "--num_experts 0")
    assert all("lora_" in name for name in tiny.checkpoint(out)["model"])
    stock = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(lab.model("llama")), out / "export")
    torch.testing.assert_close(moe_sft.load(out / "export")[0](TOKENS).logits, stock(TOKENS).logits)


@pytest.mark.parametrize("template", ["reference", "chat"])
def test_answers_learned_by_heart_stop_at_their_end(lab, tmp_path, capsys, template):
    """This tokenizer pads with EOS. The two prompts differ in length, so one is padded."""
    pairs = [("red", "sun map"), ("dog tree fish book rain star", "milk road bird")]
    data = tiny.write_jsonl(tmp_path / "data.jsonl", [dict(prompt=a, completion=b) for a, b in pairs])
    near = tiny.write_jsonl(tmp_path / "near.jsonl", [dict(prompt=a + " no", completion=b) for a, b in pairs])
    flags = ["--steps 80 --dropout 0 --template", template, "--data", data, "--val_data", near]
    out = lab.run("moe_sft", tmp_path / "run", *flags)
    (tmp_path / "in.txt").write_text(f"{pairs[0][0]}\n\n{pairs[1][0]}\n")
    tiny.main("moe_sft", "--out", out, "--generate", tmp_path / "in.txt")
    answers = [tuple(json.loads(line).values()) for line in capsys.readouterr().out.splitlines()]
    assert answers == [pairs[0], ("", ""), pairs[1]]


def test_the_published_launch_line(lab, tmp_path):
    line = f"""--model_name_or_path {lab.model("llama")} --data_path {tiny.write_data(tmp_path, "moe_sft", train=20)}
        --bf16 True --model_max_length 512 --output_dir {tmp_path}/run --num_train_epochs 1
        --per_device_train_batch_size 1 --per_device_eval_batch_size 1 --gradient_accumulation_steps 16
        --evaluation_strategy no --save_strategy steps --logging_strategy steps --eval_steps 1000 --save_steps 1000
        --logging_steps 10 --learning_rate 2e-4 --adam_beta2 0.999 --max_grad_norm 0.3 --weight_decay 0.0
        --warmup_steps 200 --tf32 True"""
    moe_sft.main([*line.split(), "--paper"])
    saved = tiny.checkpoint(tmp_path / "run")
    assert (saved["step"], saved["args"]["dtype"], saved["args"]["optim"]) == (2, "bf16", "paged_adamw_32bit")
    assert tiny.column(tmp_path / "run", "grad_norm")[0] > 0


@pytest.mark.hub
def test_the_demo_runs_on_smollm2(hub, tmp_path, capsys):
    hub("HuggingFaceTB/SmolLM2-135M")
    tiny.main("moe_sft", "--steps 1 --batch_size 1 --warmup 0 --eval_examples 2 --max_new_tokens 1 --out", tmp_path)
    log = capsys.readouterr().err
    assert "before: " in log and "after: " in log
    assert np.shape(tiny.column(tmp_path, "val_expert_load")[0]) == (30, 8)
    assert tiny.results(tmp_path)["val_loss"] < tiny.results(tmp_path)["val_loss_untrained"]
    assert tiny.checkpoint(tmp_path)["args"]["bits"] == 4


def test_passes_keep_to_their_tokens_and_lose_no_example():
    parts = moe_sft.passes(examples(10, 20, 3, 50, 5, 5), common.Args(pass_tokens=30), CPU)
    assert [[len(example.tokens) for example in part] for part in parts] == [[10, 20], [3], [50], [5, 5]]


def test_passes_give_the_whole_micro_batchs_update(lab, tmp_path):
    whole, split = (lab.run("moe_sft", tmp_path / n, f"--dropout 0 --batch_size 4 --pass_tokens {n}") for n in "09")
    for key in ("loss", "balance", "grad_norm"):
        assert tiny.column(split, key) == pytest.approx(tiny.column(whole, key), rel=2e-3)


def test_ranks_may_get_unequal_numbers_of_passes(lab, tmp_path):
    flags = "--batch_size 3 --pass_tokens 90 --template reference"
    one = lab.run("moe_sft", tmp_path / "one", flags, "--grad_accum 2")
    args = moe_sft.parse_args(lab.command("moe_sft", one, flags, "--grad_accum 2"))
    data, _ = moe_sft.load_data(args, moe_sft.build_template(args, {}), None)
    assert any(len(moe_sft.fetch(data["train"], args, step, CPU)) % 2 for step in range(1, 7))
    processes.run("moe_sft", lab.command("moe_sft", tmp_path / "two", flags), tmp_path / "log", ranks=2)
    assert tiny.column(tmp_path / "two", "loss") == pytest.approx(tiny.column(one, "loss"), rel=1e-3)


def test_dropout_hides_the_experts_input_but_not_what_they_add_to():
    args = common.Args(num_experts=4, topk=2, adapter_dim=8, moe_scaling=1.0, dropout=1.0)
    block = tiny.shake(moe_sft.Experts(16, args))
    x, h = torch.randn(2, 5, 16)
    assert torch.equal(block.train()(x, h), h)
    assert not torch.allclose(block.eval()(x, h), h)


def test_accuracy_is_the_share_of_answers_that_greedy_decoding_gives(lab, tmp_path):
    out = lab.run("moe_sft", tmp_path / "run", "--steps 1")
    lm, tokenizer = moe_sft.load(out)
    model, _ = moe_sft.rebuild(*moe_sft.build_parser().reopen(out, None, False), torch.device("cpu"))
    tokens = lm.generate(input_ids=TOKENS[:, :5], max_new_tokens=9, min_new_tokens=9)[0].numpy()
    scored = np.isin(np.arange(14), [5, 6, 7, 11, 12, 13])  # two answers
    spoilt = np.append(tokens[:-1], tokens[-1] + 1)
    examples = [moe_sft.Example(tokens, scored), moe_sft.Example(spoilt, scored)]
    assert moe_sft.evaluate(model, examples, "val")["val_accuracy"] == 75
    assert {"val_accuracy", "val_accuracy_untrained"} <= tiny.results(out).keys()
