"""From a record of any usual shape to a chat."""

import itertools
import json
from pathlib import Path
from typing import Any, NamedTuple

import common
from common import UserError
from nanokit.read.records import holds_rows, read_rows
from nanokit.read.tables import Row
from nanokit.read.text import read_lines

REASONING_FIELDS = ["reasoning_content", "reasoning", "thinking"]
Turns = list[tuple[str, str]]  # (role, text). The role "corpus" is plain text, scored whole.
ROLES = dict(human="user", gpt="assistant", model="assistant", bot="assistant", function_call="assistant")
ROLES |= dict(observation="tool", function="tool", developer="system")
KNOWN_ROLES = ["system", "user", "assistant", "tool", "ipython", "corpus"]
LEARN_MARKS = "weight train training loss loss_mask step_loss_mask kto_tag".split()  # 0 or false: not to be learned
PROMPTS = ("instruction", "prompt", "question", "input")
ANSWERS = ("output", "response", "completion", "answer")
COLUMNS = [*PROMPTS, *ANSWERS, "messages", "conversations", "text"]
SKILLS = [
    lambda a, b: (f"Shout: {a}", f"{a.upper()}!"),
    lambda a, b: (f"Swap: {a} {b}", f"{b} {a}"),
    lambda a, b: (f"As JSON: {a} {b}", f'["{a}", "{b}"]'),
    lambda a, b: (f"Tag: {a} {b}", f"#{a} #{b}"),
]
WORDS = "red dog sun map tree fish book rain star milk road bird door king moon ship cold gold hand wind".split()


def demo_splits() -> dict[str, Any]:
    """The validation prompts start with words that no training prompt has."""
    pairs = [skill(a, b) for a, b in itertools.permutations(WORDS[4:], 2) for skill in SKILLS]
    unseen = [SKILLS[(i + i // 4) % 4](WORDS[i % 4], WORDS[4 + i]) for i in range(16)]
    splits = dict(train=pairs, val=unseen)
    return {split: [dict(prompt=p, completion=c) for p, c in rows] for split, rows in splits.items()}


class Message(NamedTuple):
    role: str
    text: str
    reasoning: str = ""
    calls: Any = None  # tool calls, as the record has them
    reply_to: dict[str, str] | None = None  # the id and name of the call that a tool's result answers
    learn: bool = True


class Chat(NamedTuple):
    messages: list[Message]
    tools: Any = None  # a list, or its JSON


def joined(row: Row, *names: str) -> str:
    """Those of these fields that the row has."""
    texts = [row.text(name) for name in names if name in row]
    return "\n\n".join(text for text in texts if text.strip())


def is_to_learn(row: Row) -> bool:
    if str(dict(row).get("label")).lower() == "false":  # 0 may be a class
        return False
    if str(row.get("mask")).lower() == "true":
        return False
    return all(str(row.get(name)).lower() not in ("0", "0.0", "false") for name in LEARN_MARKS)


def read_message(message: Row) -> Message:
    """One turn of OpenAI's or ShareGPT's shape."""
    role = message.text("role", "from").strip().lower()
    calls = message.get("tool_calls") or None
    content = message.get("content")
    if isinstance(content, list):
        message["content"] = "".join(Row(part, message.where).text("text") for part in content)
    if calls:
        message.setdefault("content", "")
    text = message.text("content", "value")
    if role == "function_call":  # ShareGPT writes the call in place of the text
        calls = text
        text = ""
    reasoning = joined(message, *[name for name in REASONING_FIELDS if name in message][:1])
    reply_to = {name: message.text(name) for name in ("tool_call_id", "name") if name in message}
    return Message(ROLES.get(role, role), text, reasoning, calls, reply_to, is_to_learn(message))


def read_list(row: Row, name: str) -> list[Message]:
    with common.blame(f"{row.where}: {name!r} should be a list of turns"):
        items = json.loads(row[name]) if isinstance(row[name], str) else row[name]  # as in a CSV cell
        items = [Row(item, row.where) for item in items]
    messages = []
    for item in items:
        if "output" in item:  # the reference's shape
            messages.append(Message("user", item.text("input")))
            messages.append(Message("assistant", item.text("output"), learn=is_to_learn(item)))
        else:
            messages.append(read_message(item))
    return messages


def read_field(row: Row, name: str, role: str) -> list[Message]:
    """A field that may hold a text, a turn or a list of turns."""
    if isinstance(row[name], list):
        return read_list(row, name)
    if isinstance(row[name], dict):
        return [read_message(Row(row[name], row.where))]
    return [Message(role, row.text(name))]


def read_instruction(row: Row) -> list[Message]:
    """The prompt of Alpaca's shape and its like, after any earlier exchanges."""
    name = next((name for name in PROMPTS if name in row), PROMPTS[0])
    row.text(name)  # it must be there, even if blank
    messages = []
    with common.blame(f"{row.where}: 'history' should be a list of [prompt, response]"):
        history = row.get("history") or []
        for prompt, response in json.loads(history) if isinstance(history, str) else history:
            messages += [Message("user", prompt.strip()), Message("assistant", response.strip())]
    parts = dict.fromkeys([name, "question", "input", "context"])
    return [*messages, Message("user", joined(row, *parts))]


def read_preference(row: Row, before: list[Message]) -> list[Message]:
    """A preference pair teaches its chosen answer, which may repeat the conversation before it."""
    chosen = read_field(row, "chosen", "assistant")
    return chosen if _is_whole(chosen) else before + chosen


def _is_whole(messages: list[Message]) -> bool:
    return bool(messages) and messages[0].role in ("system", "user")


def read_chat(row: Row, answered: bool = True) -> Chat:
    """Any of the usual shapes of a record. Unless it is `answered`, it may lack its answer."""
    if joined(row, "corpus"):
        return Chat([Message("corpus", row.text("corpus"))])
    system = joined(row, "system", "system_prompt")
    conversation = next((name for name in ("messages", "conversations", "conversation") if name in row), None)
    if conversation:
        system = system or joined(row, "instruction")
        messages = read_list(row, conversation)
    elif any(isinstance(row.get(name), list) for name in ("prompt", "completion", "chosen")):
        messages = read_field(row, "prompt", "user") if "prompt" in row or "chosen" not in row else []
        if "completion" in row or answered and "chosen" not in row:
            messages += read_field(row, "completion", "assistant")
    elif "text" in row and not row.keys() & {*PROMPTS, *ANSWERS}:
        return Chat([Message("corpus", row.text("text"))])
    else:
        messages = read_instruction(row)
        if answered and "chosen" not in row:
            reasoning = joined(row, *[name for name in REASONING_FIELDS if name in row][:1])
            messages.append(Message("assistant", row.text(*ANSWERS), reasoning))
    if "chosen" in row:
        messages = read_preference(row, messages)
    if system:
        messages.insert(0, Message("system", system))
    if not is_to_learn(row):
        messages = [message._replace(learn=False) for message in messages]
    tools = row.get("tools")
    return Chat(messages, None if tools in ([], "[]", "") else tools)


def completion_only(row: Row, chat: Chat) -> Chat:
    """Where a record parts a prompt from what follows it, answers within the prompt are only context, as in TRL."""
    if "chosen" in row:
        chosen = read_field(row, "chosen", "assistant")
        kept = 1 if _is_whole(chosen) else len(chosen)
    elif "completion" in row and not row.keys() & {"messages", "conversations", "conversation"}:
        kept = len(read_field(row, "completion", "assistant"))
    else:
        return chat
    start = len(chat.messages) - kept
    context = [message._replace(learn=False) for message in chat.messages[:start]]
    return chat._replace(messages=context + chat.messages[start:])


def as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def tools_as_text(chat: Chat) -> Chat:
    if not chat.tools:
        return chat
    listed = f"Tools: {as_json(chat.tools)}"
    first, *rest = chat.messages
    if first.role == "system":
        return Chat([first._replace(text=f"{first.text}\n\n{listed}".strip()), *rest])
    return Chat([Message("system", listed), first, *rest])


def reason_to_drop(chat: Chat) -> str | None:
    unknown = [message.role for message in chat.messages if message.role not in KNOWN_ROLES]
    answers = [message for message in chat.messages if message.role in ("assistant", "corpus")]
    learned = [answer for answer in answers if answer.learn]
    if unknown:
        return f"with the unknown role {unknown[0]!r}"
    if answers and not learned:
        return "marked as not to be learned"
    if not any(map(says_something, learned)):
        return "with no answer, or a blank one"
    return None


def says_something(message: Message) -> bool:
    return bool(message.text.strip() or message.calls)


def read_questions(path: Path) -> list[Chat]:
    """Lines of text, or records without their last answers. A blank line has no messages."""
    if not path.is_file() or not holds_rows(path):
        return [Chat([Message("user", line)]) for line in read_lines(path)]
    chats = []
    for row in read_rows(path, COLUMNS):
        messages, tools = read_chat(row, answered=False)
        messages = [message._replace(role="user") if message.role == "corpus" else message for message in messages]
        if messages and messages[-1].role == "assistant":
            messages.pop()
        if not messages:
            raise UserError(f"{row.where}: the record has no turn to answer")
        chats.append(Chat(messages, tools))
    return chats
