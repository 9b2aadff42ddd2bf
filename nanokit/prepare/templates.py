"""From a chat to its tokens, and which of them are scored."""

import json
import math
import os
import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

import common
from common import UserError
from nanokit.prepare.chats import REASONING_FIELDS, Chat, Message, Turns, as_json, says_something, tools_as_text
from nanokit.read.tokens import SpecialText

# Noncharacters, which Unicode keeps for a program's own use. An answer stands between OPEN and CLOSE, and a BREAK
# inside a user's "</s>" keeps it from being read as one token.
OPEN = "\ufdd0"
CLOSE = "\ufdd1"
BREAK = "\ufdd2"
CALL_ID = "call00000"  # where a record has none. Mistral's templates want nine characters
REFERENCE_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}"
    "{{ '### ' + ('Human' if m.role == 'user' else m.role | title) + ':\\n' + m.content }}"
    "{{ eos_token if m.role == 'assistant' else '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
# Small chats that find out what a template can write.
ASK = Message("user", "q1q")
REPLY = Message("assistant", "q2q")
CALL = Message("assistant", "", calls=[dict(name="q3q", arguments=dict(q4q=1))])
RESULT = Message("tool", "q5q")
TOOL = dict(name="q3q", description="q6q", parameters=dict(type="object", properties={}, required=[]))


class Example(NamedTuple):
    tokens: np.ndarray
    scored: np.ndarray  # true on the tokens to be predicted


class Style(NamedTuple):
    """How a template wants its messages. What it has no form for is written into their text."""

    parts: bool = False  # content is a list of typed parts
    reasoning: bool = False  # in a field of its own
    arguments: str = ""  # of a tool call: "dict" or "string", and empty if it has no form for calls
    results: bool = False  # it has the role "tool"
    tools: bool = False  # it lists the tools


def split_reasoning(message: Message) -> tuple[str, str]:
    """The reasoning, from its field or from <think> tags, and the answer."""
    inline = re.match(r"\s*<think>(.*?)</think>\s*(.*)", message.text, re.S)
    if inline and not message.reasoning:
        return inline[1].strip(), inline[2]
    return message.reasoning, message.text


def as_functions(items: Any) -> list[dict[str, Any]]:
    """Tools or calls in the form that templates take, however the record wraps them."""
    items = json.loads(items) if isinstance(items, str) else items
    items = items if isinstance(items, list) else [items]
    return [dict(type="function") | (item if "function" in item else dict(function=item)) for item in items]


def has_words(text: str, rendered: str) -> bool:
    """Templates may trim and escape a text, so look for its longest word."""
    return max(re.findall(r"\w+", text), key=len, default="") in rendered


class Template:
    """Writes a chat as text with the answers between OPEN and CLOSE, and tokenises the pieces between the marks.

    An answer is what the template adds to its own generation prompt. With turns q1 a1 q2 a2 it is asked four times:

        q1 <generate>             q1 a1           so a1 is the difference, up to the end token
        q1 a1 q2 <generate>       q1 a1 q2 a2     and likewise a2

    If it writes a1 otherwise once a later turn follows, as when it drops old reasoning, the two are separate examples.
    """

    def __init__(self, tokenizer: Any, kind: str) -> None:
        if tokenizer.eos_token is None:
            raise UserError(f"the tokenizer of {tokenizer.name_or_path} has no end token, so answers couldn't end")
        if kind == "chat" and not tokenizer.chat_template:
            raise UserError(f"the tokenizer of {tokenizer.name_or_path} has no chat template: leave out --template")
        self.tokenizer = tokenizer
        self.kind = kind
        self.special = SpecialText(tokenizer).pattern.pattern
        with common.blame(f"can't use the chat template of {tokenizer.name_or_path}"):
            self.style = self.find_style()
            self.trailer = self.find_trailer()
            self.end = self.last_token(REPLY)
            self.stops = [self.end, tokenizer.eos_token_id]
            if self.style.arguments and self.last_token(CALL) not in self.stops:
                self.stops.append(self.last_token(CALL))

    def find_style(self) -> Style:
        def writes(words: str, messages: list[Message], listed: Any = None, **style: Any) -> bool:
            with suppress(Exception):  # a template may raise anything at a shape that it doesn't know
                text = self.apply(Chat(messages, listed), Style(**style), thinking=style.get("reasoning"))
                return all(word in text for word in words.split()) and "\\" + '"q4q' not in text
            return False

        found: dict[str, Any] = dict(parts=not writes("q1q q2q", [ASK, REPLY]))
        found["reasoning"] = writes("q7q", [ASK, REPLY._replace(reasoning="q7q")], **found, reasoning=True)
        found["tools"] = writes("q6q", [ASK, REPLY], [TOOL], **found, tools=True)
        for form in ("dict", "string"):
            if "arguments" not in found and writes("q3q q4q", [ASK, CALL], [TOOL], **found, arguments=form):
                found["arguments"] = form
        found["results"] = writes("q5q", [ASK, CALL, RESULT, REPLY], **found, results=True)
        return Style(**found)

    def find_trailer(self) -> str:
        """What the template writes after any last turn's end token, which the model never has to write."""
        backwards = [self.apply(Chat(messages), self.style)[::-1] for messages in ([ASK], [ASK, REPLY])]
        ending = os.path.commonprefix(backwards)[::-1]
        return "".join(re.split(self.special, ending, maxsplit=1)[1:])

    def last_token(self, answer: Message) -> int:
        (example,) = self.encode(self.write(Chat([ASK, answer])))
        return int(example.tokens[-1])

    def escape(self, value: Any) -> Any:
        """Users' text stays text, at any depth."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if not isinstance(value, str):
            return value
        text = re.sub("[\ufdd0-\ufdd2]", "\ufffd", value)
        return re.sub(self.special, lambda match: match[0][0] + BREAK + match[0][1:], text)

    def styled(self, message: Message, style: Style) -> dict[str, Any]:
        """A message as the template takes it."""
        fields: dict[str, Any] = dict(role=message.role)
        reasoning, text = split_reasoning(message) if message.role == "assistant" else ("", message.text)
        if reasoning and style.reasoning:
            fields |= dict.fromkeys(REASONING_FIELDS, reasoning)
        elif message.reasoning:
            text = f"<think>\n{reasoning}\n</think>\n\n{text}"
        else:
            text = message.text
        if message.calls and style.arguments:
            fields["tool_calls"] = [styled_call(call, style) for call in as_functions(message.calls)]
        elif message.calls:
            text += as_json(message.calls)
        if message.role in ("tool", "ipython"):
            fields |= dict(tool_call_id=CALL_ID) | (message.reply_to or {}) if style.results else dict(role="user")
        fields["content"] = [dict(type="text", text=text)] if style.parts else text
        return self.escape(fields)

    def apply(self, chat: Chat, style: Style, generate: bool = False, thinking: bool | None = None) -> str:
        """The template's own rendering."""
        options: dict[str, Any] = dict(tokenize=False, add_generation_prompt=generate)
        if self.kind == "reference":
            options["chat_template"] = REFERENCE_TEMPLATE
        if thinking is not None:
            options |= dict(enable_thinking=thinking, thinking=thinking)
        if chat.tools and style.tools:
            options["tools"] = self.escape(as_functions(chat.tools))
        else:
            chat = tools_as_text(chat)
        return self.tokenizer.apply_chat_template([self.styled(message, style) for message in chat.messages], **options)

    def exchange(self, chat: Chat) -> tuple[str, str]:
        """The generation prompt for the last message of a chat, and what the model must write after it."""
        *earlier, last = chat.messages
        before = chat._replace(messages=earlier)
        reasoning, text = split_reasoning(last)
        for thinking in (None, bool(reasoning)):  # the template's default, or the mode that this answer is in
            prompt = self.apply(before, self.style, True, thinking)
            whole = self.apply(chat, self.style, False, thinking)
            if whole.startswith(prompt) and has_words(self.escape(reasoning), whole[len(prompt) :]):
                answer = whole[len(prompt) :]
                break
        else:
            prompt, answer = self.exchange_with_prefill(chat, reasoning)
        called = [call["function"]["name"] for call in as_functions(last.calls or [])] if self.style.arguments else []
        if not all(has_words(self.escape(part), answer) for part in [text, reasoning, *called]):
            raise ValueError("it loses a part of an answer")
        if earlier[-1].role == "user" and not has_words(self.escape(earlier[-1].text), prompt):
            raise ValueError("it loses a user's turn")
        answer = answer.removesuffix(self.trailer)
        ended = re.fullmatch(rf"(.*(?:{self.special}))\s*", answer, re.S)
        return prompt, ended[1] if ended else answer + self.tokenizer.eos_token

    def exchange_with_prefill(self, chat: Chat, reasoning: str) -> tuple[str, str]:
        """Some generation prompts begin the answer, as with <think>, in a way that no finished turn shows."""
        earlier = chat.messages[:-1]
        prompt = self.apply(chat._replace(messages=earlier), self.style, generate=True)
        dummy = self.apply(chat._replace(messages=[*earlier, REPLY]), self.style)
        heading = dummy[: dummy.rindex(REPLY.text)]
        whole = self.apply(chat, self.style)
        if not whole.startswith(heading):
            raise ValueError("its finished turns don't go on from its generation prompt")
        answer = whole[len(heading) :]
        if prompt.rstrip().endswith("<think>"):
            answer = f"{self.escape(reasoning)}\n</think>\n\n{answer.split('</think>')[-1].lstrip()}"
        return prompt, answer

    def write(self, chat: Chat, most: float = math.inf) -> list[str]:
        """A marked text for each example that a chat gives. Turns that start past `most` characters are left out."""
        if chat.messages[0].role == "corpus":
            return [self.render([("corpus", chat.messages[0].text)])]
        texts: list[str] = []
        written = ""  # the last text, without its marks
        for i, message in enumerate(chat.messages):
            if i and message.role == "assistant" and message.learn and says_something(message):
                prompt, answer = self.exchange(chat._replace(messages=chat.messages[: i + 1]))
                if not texts or not prompt.startswith(written):
                    texts.append("")
                    written = ""
                texts[-1] += prompt[len(written) :] + OPEN + answer + CLOSE
                written = prompt + answer
                if len(written) > most:
                    break
        return [text.replace(" " + OPEN, OPEN + " ") for text in texts]  # a word's token has the space before it

    def render(self, turns: Turns) -> str:
        """For plain text and --masks marked: the marks go through the template, which may lose them."""
        bos = self.tokenizer.bos_token or ""
        eos = self.tokenizer.eos_token
        messages = []
        for role, text in turns:
            text = self.escape(text)
            messages.append(dict(role=role, content=OPEN + text + CLOSE if role in ("assistant", "corpus") else text))
        if turns and turns[0][0] == "corpus":
            text = bos + messages[0]["content"]
        else:
            template = REFERENCE_TEMPLATE if self.kind == "reference" else None
            text = self.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
        # An answer takes in the space before it and the end token after it, which is EOS if the template has none.
        text = re.sub(rf"{CLOSE}(\s*(?:{self.special}))?", lambda match: (match[1] or eos) + CLOSE, text)
        return text.replace(" " + OPEN, OPEN + " ")

    def encode(self, texts: list[str]) -> list[Example]:
        """What follows the last answer is left out. No special token is added, so there is never a second BOS."""
        rows = [marked_pieces(text) for text in texts]
        flat = [piece for row in rows for piece, _ in row] or [""]
        encoded = iter(self.tokenizer(flat, add_special_tokens=False, verbose=False)["input_ids"])
        examples = []
        for row in rows:
            tokens = []
            scored = []
            for _, is_answer in row:
                ids = next(encoded)
                tokens += ids
                scored += [is_answer] * len(ids)
            examples.append(Example(np.array(tokens, np.int32), np.array(scored, bool)))
        return examples

    def chat_prompts(self, chats: list[Chat]) -> list[np.ndarray]:
        """The tokens from which the next assistant turn is generated."""
        texts = [self.apply(chat, self.style, generate=True).removesuffix(" ") + OPEN for chat in chats]
        return [example.tokens for example in self.encode(texts)]

    def prompts(self, messages: list[str]) -> list[np.ndarray]:
        return self.chat_prompts([Chat([Message("user", message)]) for message in messages])


def styled_call(call: dict[str, Any], style: Style) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):  # as OpenAI's API gives them
        arguments = json.loads(arguments)
    function = call["function"] | dict(arguments=arguments if style.arguments == "dict" else as_json(arguments))
    return dict(id=CALL_ID) | call | dict(function=function)


def marked_pieces(text: str) -> list[tuple[str, bool]]:
    """The pieces to tokenise one by one, each with whether it is scored."""
    parts = re.split(f"[{OPEN}{CLOSE}]", text)[:-1]  # context, answer, context, answer...
    return [(piece, i % 2 == 1) for i, part in enumerate(parts) for piece in part.split(BREAK)]
