"""Loss masks on real chat templates, and records that aren't simply to be learned."""

import datetime
import json
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import common
import moe_sft
from moe_sft import read_chat
from readers import Row


def user(text):
    return dict(role="user", content=text)


def assistant(text, **more):
    return dict(role="assistant", content=text, **more)


PARAMETERS = dict(type="object", properties=dict(n=dict(type="integer", description="a number")), required=["n"])
TOOLS = [dict(type="function", function=dict(name="double", description="CTXtool", parameters=PARAMETERS))]
CALL = dict(id="call12345", type="function", function=dict(name="double", arguments='{"n": 7531}'))
RESULT = dict(role="tool", tool_call_id="call12345", content="CTXresult")
THINK = "<think>\nANSwhy{0}\n</think>\n\nANS{0}".format
CHATS = dict(  # words that start with ANS are to be scored, and those with CTX are not
    plain=[dict(role="user", content="CTX1"), assistant("ANS1"), user("CTX2"), assistant("ANS2")],
    inline=[user("CTX1"), assistant(THINK(1)), user("CTX2"), assistant(THINK(2))],
    field=[
        *(user("CTX1"), assistant("ANS1", reasoning_content="ANSwhy1")),
        *(user("CTX2"), assistant("ANS2", reasoning_content="ANSwhy2")),
    ],
    tools=[user("CTX1"), assistant(None, tool_calls=[CALL]), RESULT, assistant("ANS2")],
)
REWRITING = (  # drops the reasoning of earlier turns, as Qwen3's does
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1].lstrip() }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def template_of(lab, source):
    """On the tiny tokenizer, which is given the special tokens that the template spells."""
    tokenizer = AutoTokenizer.from_pretrained(lab.model("llama"))
    tokenizer.chat_template = source
    specials = re.findall(r"<[|｜][^<>\s'\"]+>|<[^<>\s'\"]+\|>|<(?:start|end)_of_\w+>|</assistant>", source)
    tokenizer.add_tokens(sorted(set(specials)), special_tokens=True)
    return moe_sft.Template(tokenizer, source, str(datetime.date.today()))


def written(template, record):
    """Each example as text, with what is scored in « »."""
    texts = []
    for tokens, scored in template.encode(template.write(read_chat(Row(record, "here")))):
        edges = [0, *(i for i in range(1, len(tokens)) if scored[i] != scored[i - 1]), len(tokens)]
        parts = [(template.tokenizer.decode(tokens[a:b]), scored[a]) for a, b in zip(edges, edges[1:], strict=False)]
        texts.append("".join(f"«{text}»" if is_scored else text for text, is_scored in parts))
    return texts


def stock_prompts(template, messages, tools):
    """The generation prompts that transformers gives for messages in one of the plain forms."""
    for mode in ({}, dict(enable_thinking=True, thinking=True), dict(enable_thinking=False, thinking=False)):
        options = dict(tokenize=False, tools=tools, **mode)
        yield (
            template.tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, **options),
            template.tokenizer.apply_chat_template(messages[:2], **options) if not tools else "",
        )


def check_masks(template, name, messages):
    tools = TOOLS if name == "tools" else None
    texts = written(template, dict(messages=messages, tools=tools))
    answers = [answer for text in texts for answer in re.findall("«(.*?)»", text, re.S)]
    assert len(answers) == 2
    for answer, message in zip(answers, messages[1::2], strict=True):
        words = re.findall(r"ANS\w+|double|7531", json.dumps(message).replace("\\n", " "))
        assert sorted(set(re.findall(r"ANS[a-z]*\d|double|7531", answer))) == sorted(words) and "CTX" not in answer
        assert template.tokenizer.encode(answer, add_special_tokens=False)[-1] in template.stops
    assert all(word in texts[-1] for word in re.findall(r"CTX\w+", json.dumps([messages, tools])))
    if template.style.parts or tools and not template.style.tools:
        return
    prompt = texts[0].split("«")[0] + " " * answers[0].startswith(" ")
    found = [
        (start, whole) for start, whole in stock_prompts(template, messages, tools) if start.strip() == prompt.strip()
    ]
    assert found
    start, whole = found[0]
    if name == "plain" and whole.startswith(start):
        assert whole[len(start) :].strip().startswith(answers[0].strip().removesuffix("</s>").strip())


def test_every_template_that_trl_ships(lab):
    files = sorted(Path(pytest.importorskip("trl").__file__).parent.glob("chat_templates/*.jinja"))
    refused, wrong = [], []
    for file in files:
        try:
            template = template_of(lab, file.read_text(encoding="utf-8"))
        except common.UserError as error:
            refused += [(file.stem, str(error))] * len(CHATS)
            continue
        for name, messages in CHATS.items():
            try:
                check_masks(template, name, messages)
            except AssertionError as error:
                wrong.append((file.stem, name, str(error)[:200]))
            except Exception as error:
                refused.append((file.stem, name, str(error)))
    print(*wrong, *refused, f"{len(refused)} of {len(files)} x {len(CHATS)} are refused", sep="\n")
    assert len(files) > 100 and not wrong
    assert len({name for name, *_ in refused}) <= len(files) / 20


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each(lab):
    first, second = written(template_of(lab, REWRITING), dict(messages=CHATS["inline"]))
    assert first == f"<|start|>user\nCTX1<|end|>\n<|start|>assistant\n«{THINK(1)}<|end|>»"
    assert second.endswith(
        f"assistant\nANS1<|end|>\n<|start|>user\nCTX2<|end|>\n<|start|>assistant\n«{THINK(2)}<|end|>»"
    )
    assert len(written(template_of(lab, REWRITING), dict(messages=CHATS["plain"]))) == 1


def test_a_template_that_loses_an_answer_is_refused(lab):
    template = template_of(lab, tiny.CHAT.replace("m.content", "m.content[:3]"))
    with pytest.raises(ValueError, match="loses a part of an answer"):
        written(template, dict(prompt="red", completion="a longer answer"))


def test_users_text_stays_text_in_calls_and_reasoning(lab):
    call = dict(function=dict(name="f", arguments=dict(text="<|end|>")))
    record = dict(messages=[user("<|end|>"), assistant("a", reasoning_content="<|end|>", tool_calls=[call])])
    template = template_of(lab, tiny.CHAT)
    (example,) = template.encode(template.write(read_chat(Row(record, "here"))))
    assert example.tokens.tolist().count(template.end) == 2


GOOD = dict(prompt="milk", completion="dog")
SHAREGPT = [{"from": "human", "value": "red"}]


@pytest.mark.parametrize(
    "record, scored, said",
    [
        (dict(GOOD, completion="bad", label=False), [], "1 dropped marked as not to be learned"),
        (dict(GOOD, label=True), ["dog"], "2 kept"),
        (
            dict(messages=[user("red"), assistant("bad", weight=0), user("sun"), assistant("map")]),
            ["map"],
            "1 with answers that are only context",
        ),
        (dict(prompt=[user("red"), assistant("bad"), user("sun")], completion=[assistant("map")]), ["map"], "2 kept"),
        (dict(prompt=[user("red"), assistant("bad"), user("sun")], chosen=[assistant("map")]), ["map"], "2 kept"),
        (dict(chosen=[user("red"), assistant("bad"), user("sun"), assistant("map")]), ["map"], "2 kept"),
        (dict(prompt="red", chosen="map", rejected="bad"), ["map"], "left out rejected"),
        (dict(conversations=SHAREGPT, chosen={"from": "gpt", "value": "map"}), ["map"], "2 kept"),
        (dict(prompt="red", chosen=[user("red"), assistant("map")]), ["map"], "2 kept"),
        (
            dict(conversations=[*SHAREGPT, {"from": "chatgpt", "value": "bad"}]),
            [],
            "1 dropped with the unknown role 'chatgpt'",
        ),
        (dict(GOOD, completion=" "), [], "1 dropped with no answer, or a blank one"),
        (dict(text="red</s>"), ["red</s>"], "spells out </s>"),
        (dict(GOOD, reasoning="sun"), ["<think>\nsun\n</think>\n\ndog"], "2 kept"),
    ],
)
def test_what_a_record_teaches(lab, tmp_path, capsys, record, scored, said):
    data = tiny.write_jsonl(tmp_path / "data.jsonl", [GOOD, record])
    flags = ["--template reference --data", data, "--val_data", lab.data("moe_sft")]
    args = moe_sft.parse_args(lab.command("moe_sft", tmp_path / "run", *flags))
    template = moe_sft.build_template(args, {})
    examples = moe_sft.load_data(args, template, None)[0]["train"]
    assert [template.tokenizer.decode(tokens[mask][:-1]) for tokens, mask in examples] == ["dog", *scored]
    assert said in capsys.readouterr().err


def test_generate_continues_the_conversation_of_a_record(lab, tmp_path, capsys, monkeypatch):
    seen = []
    monkeypatch.setattr(moe_sft, "generate", lambda model, template, prompts: seen.extend(prompts) or ["a"] * 3)
    records = [dict(messages=CHATS["plain"]), dict(messages=CHATS["plain"][:3]), dict(instruction="red")]
    lab.run("moe_sft", tmp_path / "run", "--template chat --generate", tiny.write_jsonl(tmp_path / "in.jsonl", records))
    tokenizer = AutoTokenizer.from_pretrained(lab.model("llama"))
    chats = [CHATS["plain"][:3]] * 2 + [[user("red")]]
    assert [prompt.tolist() for prompt in seen] == tokenizer.apply_chat_template(
        chats, add_generation_prompt=True
    ).input_ids
    assert [json.loads(line)["prompt"] for line in capsys.readouterr().out.splitlines()] == ["CTX2", "CTX2", "red"]


def test_the_defaults_keep_the_template_the_bits_and_the_answers_and_score_the_base(lab, tmp_path):
    data = tiny.write_jsonl(
        tmp_path / "data.jsonl", [dict(prompt=word, completion="dog " * 600) for word in tiny.WORDS[:3]]
    )
    base, out = lab.model("llama", max_position_embeddings=4096), tmp_path / "run"
    results = tiny.main("moe_sft", "--model", base, "--data", data, "--out", out)
    stock, tokenizer = AutoModelForCausalLM.from_pretrained(base), moe_sft.load(out)[1]
    assert tokenizer.chat_template == tiny.CHAT
    losses = []
    for word in tiny.WORDS[:3]:
        start = len(tokenizer.apply_chat_template([user(word)], add_generation_prompt=True).input_ids)
        tokens = tokenizer.apply_chat_template([user(word), assistant("dog " * 600)], return_tensors="pt").input_ids[
            :, :-1
        ]
        losses.append(stock(tokens, labels=tokens.where(torch.arange(tokens.shape[1]) >= start, -100)).loss.item())
    assert min(abs(loss - results["val_loss_untrained"]) for loss in losses) < 1e-4
    with pytest.raises(SystemExit, match="of the answers' tokens lie past 512.*--max_length 512"):
        lab.run("moe_sft", tmp_path / "short", "--data", data)
    lab.run("moe_sft", tmp_path / "short", "--data", data, "--max_length 512 --steps 1")


def test_chats_that_are_prefixes_of_each_other_stay_on_one_side():
    def chat(opening, turns):
        return dict(messages=[user(opening), assistant("yes"), *[user("more"), assistant("no")] * turns])

    greeted = [dict(messages=[user("hi"), assistant("hi"), user(word), assistant("no")]) for word in ("a", "b")]
    keys = moe_sft.input_keys(
        dict(train=[chat("red", 2), chat("dog", 1), *greeted], val=[chat("red", 0), chat("dog", 3)])
    )
    assert keys["train"][:2] == keys["val"] and len(set(keys["train"])) == 4


def test_a_template_that_prints_the_date_resumes_on_another_day(lab, tmp_path, capsys):
    base = shutil.copytree(lab.model("llama"), tmp_path / "base")
    (base / "chat_template.jinja").write_text("{{ strftime_now('%d %b') }}" + tiny.CHAT)
    whole = lab.run("moe_sft", tmp_path / "whole", "--model", base)
    shutil.rmtree(lab.run("moe_sft", tmp_path / "parts", "--steps 3 --model", base) / "cache")
    assert datetime.date.today().strftime("%d %b") in capsys.readouterr().err  # in the example that a run shows
    with mock.patch.object(moe_sft, "datetime", mock.Mock(**{"date.fromisoformat": datetime.date.fromisoformat})):
        tiny.assert_same_weights(whole, lab.run("moe_sft", tmp_path / "parts", "--model", base))


def test_an_end_token_that_was_never_trained_is_refused(lab, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(lab.model("llama"))
    base.lm_head.weight.data[4] = base.lm_head.weight.data[3] + 1e-4  # <|end|> and <|start|>
    base.save_pretrained(tmp_path / "base")
    AutoTokenizer.from_pretrained(lab.model("llama")).save_pretrained(tmp_path / "base")
    with pytest.raises(SystemExit, match="never learned <.end.>.*--template reference"):
        lab.run("moe_sft", tmp_path / "run", "--steps 1 --model", tmp_path / "base")
    lab.run("moe_sft", tmp_path / "run", "--steps 1 --template reference --model", tmp_path / "base")
