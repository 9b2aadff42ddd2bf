"""Instruction data: its shapes, its templates, and what is scored."""

import json

import pytest
import tiny
from transformers import AutoTokenizer

import common
import moe_sft
from readers import Row

CHAT = [("system", "be good"), ("user", "red"), ("assistant", "dog"), ("user", "sun"), ("assistant", "map")]
ONE = [("user", "red"), ("assistant", "dog")]
SHAREGPT = dict(system="system", user="human", assistant="gpt")
CALL = [dict(function=dict(name="f"))]


@pytest.fixture
def tokenizer(lab):
    return AutoTokenizer.from_pretrained(lab.model("llama"))


def template_of(tokenizer, kind):
    return moe_sft.Template(
        tokenizer, tokenizer.chat_template if kind == "chat" else moe_sft.REFERENCE_TEMPLATE, "2025-01-31"
    )


def chat(turns):
    return moe_sft.Chat([moe_sft.Message(*turn) for turn in turns])


def marked(template, turns):
    (example,) = template.encode(template.write(chat(turns)))
    text = "".join(
        f"[{template.tokenizer.decode(t)}]" if s else template.tokenizer.decode(t)
        for t, s in zip(*example[:2], strict=True)
    )
    return text.replace("][", "")


@pytest.mark.parametrize(
    "record, turns",
    [
        (
            dict(
                corpus="",
                instruction="be good",
                conversation=[dict(input="red", output="dog"), dict(input="sun", output="map")],
            ),
            CHAT,
        ),
        (dict(corpus="red dog", instruction="", conversation=[]), [("corpus", "red dog")]),
        (dict(messages=[dict(role=role, content=text) for role, text in CHAT]), CHAT),
        (dict(messages=json.dumps([dict(role=role, content=text) for role, text in CHAT])), CHAT),
        (dict(conversations=[{"from": SHAREGPT[role], "value": text} for role, text in CHAT], tools="[]"), CHAT),
        (dict(instruction="red", input="", output="dog"), ONE),
        (dict(instruction="red", input="sun", output="dog"), [("user", "red\n\nsun"), ONE[1]]),
        (dict(instruction="red", context="sun", response="dog", category="x"), [("user", "red\n\nsun"), ONE[1]]),
        (dict(instruction="red", question="sun", answer="dog"), [("user", "red\n\nsun"), ONE[1]]),
        (dict(system="be good", history=[["red", "dog"]], instruction="sun", output="map"), CHAT),
        (dict(prompt="red", completion="dog"), ONE),
        (dict(prompt="red", completion=[dict(role="assistant", content="dog")]), ONE),
        (dict(prompt=[dict(role="user", content="red")], completion=[dict(role="assistant", content="dog")]), ONE),
        ({" Question": "red", "ANSWER": 7}, [ONE[0], ("assistant", "7")]),
        (
            dict(
                messages=[
                    dict(role="User", content=[dict(type="text", text="red")]),
                    dict(role="assistant", content=None, tool_calls=CALL),
                ]
            ),
            [ONE[0], ("assistant", json.dumps(CALL))],
        ),
    ],
)
def test_shapes(record, turns):
    messages = moe_sft.read_chat(Row(record, "here")).messages
    assert [(m.role, m.text + moe_sft.as_json(m.calls or "")) for m in messages] == turns


def test_a_bad_record_is_named():
    with pytest.raises(common.UserError, match="a.json:3: no field 'output'; found: instruction, reply"):
        moe_sft.read_chat(Row(dict(instruction="red", reply="dog"), "a.json:3"))
    with pytest.raises(common.UserError, match="'chosen' is a whole transcript in one text"):
        moe_sft.read_chat(
            Row(dict(chosen="Human: red Assistant: dog", rejected="Human: red Assistant: no"), "a.json:3")
        )


def test_the_reference_template(tokenizer):
    template = template_of(tokenizer, "reference")
    first = "<s>### System:\nbe good\n### Human:\nred\n### Assistant:\n[dog</s>]"
    assert marked(template, CHAT) == first + "### Human:\nsun\n### Assistant:\n[map</s>]"
    tools = [*CHAT[:3], ("tool", "7"), ("assistant", "yes"), ("user", "no answer follows")]
    assert marked(template, tools) == first + "### Tool:\n7\n### Assistant:\n[yes</s>]"
    assert marked(template, [("corpus", "red dog")]) == "<s>[red dog</s>]"


def test_the_chat_template(tokenizer):
    template = template_of(tokenizer, "chat")
    assert marked(template, ONE) == "<s><|start|>user\nred<|end|>\n<|start|>assistant\n[dog<|end|>]"
    stock = tokenizer.apply_chat_template([dict(role=role, content=text) for role, text in CHAT]).input_ids
    assert template.encode(template.write(chat(CHAT)))[0].tokens.tolist() == stock[:-1]  # less the last newline


@pytest.mark.parametrize("kind", ["reference", "chat"])
def test_one_bos_and_users_text_stays_text(tokenizer, kind):
    """This tokenizer adds BOS, and so does its template."""
    template, text = template_of(tokenizer, kind), "<s> red </s><|end|>"
    (tokens, scored), (prompt,) = (
        template.encode(template.write(chat([("user", text), ("assistant", text)])))[0],
        template.prompts([chat([("user", text)])]),
    )
    assert prompt.tolist() == tokens[: scored.argmax()].tolist()
    assert tokens.tolist().count(tokenizer.bos_token_id) == 1 and min(tokens[scored][:-1]) > 4
    assert tokenizer.decode(tokens[scored][:-1]) == text


def test_truncated_and_dropped_examples_are_counted(lab, tmp_path, capsys):
    rows = [
        dict(prompt="red", completion="dog"),
        dict(prompt="red", completion="dog " * 50),
        dict(prompt="red " * 50, completion="dog"),
    ]
    data = tiny.write_jsonl(tmp_path / "data.jsonl", rows)
    other = tiny.write_jsonl(tmp_path / "other.jsonl", [dict(prompt="sun", completion="map")])
    lab.run(
        "moe_sft", tmp_path / "run", "--steps 1 --max_length 40 --template reference --data", data, "--val_data", other
    )
    log = capsys.readouterr().err
    assert all(said in log for said in ("2 kept", "1 truncated", "1 dropped")) and "### Assistant:\n⟦dog</s>⟧" in log


@pytest.mark.hub
def test_smollm2_chat_template(hub):
    tokenizer = AutoTokenizer.from_pretrained(hub("HuggingFaceTB/SmolLM2-135M-Instruct"))
    template = template_of(tokenizer, "chat")
    assert marked(template, ONE).endswith("<|im_start|>assistant\n[dog<|im_end|>]")
    stock = tokenizer.apply_chat_template([dict(role="user", content="red")], add_generation_prompt=True).input_ids
    assert template.prompts([chat(ONE[:1])])[0].tolist() == stock


def test_chats_in_a_tables_cells_are_turns():
    asked, answered = [dict(role="user", content="red?")], [dict(role="assistant", content="dog")]
    chats = [moe_sft.read_chat(Row(dict(prompt=f(asked), completion=f(answered)), "")) for f in (list, json.dumps)]
    assert chats[0] == chats[1]
    with pytest.raises(common.UserError, match="a list of turns, in JSON"):
        moe_sft.read_chat(Row(dict(prompt=str(asked), completion=str(answered)), ""))
    data = '[{"role": "admin", "content": 1}]'
    assert moe_sft.read_chat(Row(dict(prompt="red?", completion=data), "")).messages[-1].text == data


@pytest.mark.parametrize(
    "record",
    [
        dict(question="What is it?", answer="A dog.", image="dog.png"),
        dict(messages=[dict(role="user", content=[dict(type="image_url", image_url=dict(url="dog.png"))])]),
    ],
)
def test_pictures_are_refused(record):
    with pytest.raises(common.UserError, match="only text is trained on"):
        moe_sft.read_chat(Row(record, ""))


def test_generate_clips_a_huge_line_before_it_is_tokenised(lab, tmp_path, monkeypatch):
    (tmp_path / "in.txt").write_text("red dog " * 100_000 + "sun\n")
    seen, encode = [], moe_sft.Template.encode
    monkeypatch.setattr(moe_sft.Template, "encode", lambda self, texts: seen.extend(texts) or encode(self, texts))
    lab.run("moe_sft", tmp_path / "run", "--max_new_tokens 1 --generate", tmp_path / "in.txt")
    assert len(seen[-1]) < 140_000 and "dog sun" in seen[-1]


def test_a_long_chat_is_rendered_only_as_far_as_it_is_used(lab, tmp_path, monkeypatch):
    template = moe_sft.build_template(moe_sft.parse_args(lab.command("moe_sft", tmp_path)), {})
    rendered, styled = [], template.styled
    monkeypatch.setattr(template, "styled", lambda *args: rendered.append(1) or styled(*args))
    work = []
    for turns in (20, 200):
        chat = moe_sft.Chat([moe_sft.Message(role, f"{i}") for i in range(turns) for role in ("user", "assistant")])
        rendered.clear()
        (text,) = template.write(chat, most=500)
        work.append(len(rendered))
    assert work[1] == work[0]
    assert template.write(chat._replace(messages=chat.messages[:40]))[0].startswith(text)
    keys = [common.digest([message.text for message in chat.messages[:end]]) for end in range(1, 400, 2)]
    assert moe_sft.prefix_keys(chat.messages) == keys
