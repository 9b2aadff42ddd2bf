"""seq2seq's tokenizer: a new BPE or a model's own, its languages, and the tokens of each side."""

import importlib.util
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import common
from common import Args, UserError, say
from nanokit import released
from nanokit.console import listing
from nanokit.models import advice_on, pretrained_tokenizer
from nanokit.paths import digest
from nanokit.prepare.parallel import find_sources, read_texts
from nanokit.read.cache import cached, cached_tokens, content_digest
from nanokit.read.records import holds_rows
from nanokit.read.tokens import SpecialText, clip, encode

SPECIALS = dict(bos_token="<s>", pad_token="<pad>", eos_token="</s>", unk_token="<unk>")  # CTranslate2 needs this order
SENTINELS = [f"<extra_id_{i}>" for i in range(100)]
GAP = r"<extra_id_\d+>"
LANGUAGE_CODE = r"[a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2}"  # NLLB's and mBART's


def train_bpe(source: tuple[Any, ...], args: Args) -> Iterator[bytes]:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    bpe.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", left=1)])
    specials = [*SPECIALS.values(), *SENTINELS]
    bpe.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", specials.index("</s>"))])
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=args.vocab_size, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    texts = itertools.chain.from_iterable(read_texts(source, args))
    bpe.train_from_iterator((clip(text, args.max_length) for text in texts), trainer)
    yield bpe.to_str().encode()


def is_multilingual(tokenizer: Any, args: Args) -> bool:
    return hasattr(tokenizer, "set_tgt_lang_special_tokens") and args.languages != []


def language_tokens(tokenizer: Any) -> dict[str, int]:
    if hasattr(tokenizer, "lang_token_to_id"):  # M2M100
        return tokenizer.lang_code_to_id
    return {token: i for token, i in tokenizer.get_vocab().items() if re.fullmatch(LANGUAGE_CODE, token)}


def set_languages(tokenizer: Any, args: Args) -> None:
    """NLLB, M2M100 and mBART mark each side with its language, and take both for English unless told."""
    codes = sorted(language_tokens(tokenizer))
    names = args.languages or args.suffixes or [tokenizer.src_lang, tokenizer.tgt_lang]
    found = [[code for code in codes if name in (code, code.split("_")[0])] for name in names]  # de is de_DE
    if any(len(matches) != 1 for matches in found):
        advice = f"name them with --languages SRC TGT, among {listing(codes, 12)}"
        raise UserError(f"{args.tokenizer or args.model} needs the code of each side's language: {advice}")
    (tokenizer.src_lang,), (tokenizer.tgt_lang,) = found
    tokenizer.init_kwargs |= dict(src_lang=tokenizer.src_lang, tgt_lang=tokenizer.tgt_lang)  # for the export
    say(f"translating from {tokenizer.src_lang} to {tokenizer.tgt_lang}")


def load_tokenizer(name: str, args: Args) -> Any:
    from transformers import AutoConfig

    try:
        return pretrained_tokenizer(name, args, split_special_tokens=True)
    except UserError:
        if not importlib.util.find_spec("sentencepiece"):
            with common.blame(f"can't load the tokenizer of {name} {advice_on(name)}"):
                family = AutoConfig.from_pretrained(name, trust_remote_code=args.trust_remote_code).model_type
            if family in ("marian", "m2m_100"):
                raise UserError(f"the tokenizer of {name} needs `pip install sentencepiece`") from None
        raise


def build_tokenizer(args: Args, extra: dict[str, Any]) -> Any:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    if args.tokenizer or args.model:
        tokenizer = load_tokenizer(args.tokenizer or args.model, args)
        if tokenizer.eos_token_id is None:
            raise UserError(f"the tokenizer of {args.tokenizer or args.model} has no end token: name another")
        if is_multilingual(tokenizer, args):
            set_languages(tokenizer, args)
        elif args.languages:
            raise UserError("--languages is for NLLB, M2M100 and mBART; Marian takes its >>code<< as --source_prefix")
        return tokenizer
    if "tokenizer" not in extra:
        source = find_sources(args)["train"]
        kinds = [holds_rows(side) for side in source]
        settings = [args.suffixes, args.vocab_size, SPECIALS, released.reads_as_before(args)]
        name = digest(content_digest(source, args), kinds, settings) + ".json"
        extra["tokenizer"] = cached(name, train_bpe(source, args), args).read_text(encoding="utf-8")
    bpe = Tokenizer.from_str(extra["tokenizer"])
    added = [token.content for token in bpe.get_added_tokens_decoder().values()]
    specials = {role: token for role, token in SPECIALS.items() if token in added}  # earlier runs have only two
    return PreTrainedTokenizerFast(tokenizer_object=bpe, **specials, split_special_tokens=True)


def _cuts_start(args: Args) -> bool:
    return vars(args).get("truncate_from") == "start"


def _clipped(sides: tuple[str, ...], args: Args) -> tuple[str, ...]:
    source, *targets = (clip(text, args.max_length) for text in sides)
    return sides[0][-len(source) :] if _cuts_start(args) else source, *targets


def encode_source(source: tuple[Any, ...], tokenizer: Any, args: Args) -> Iterator[bytes]:
    """Plain text is one run of tokens. Of pairs, each side ends with -1, and a blank side has no tokens."""
    special = SpecialText(tokenizer)
    texts = (_clipped(sides, args) for sides in read_texts(source, args))
    while chunk := list(itertools.islice(texts, 1000)):
        special.count(*itertools.chain(*chunk))
        if len(chunk[0]) == 1:
            rows = encode(tokenizer, [text for (text,) in chunk], add_special_tokens=False)
        else:
            sources = encode(tokenizer, [args.source_prefix + source for source, _ in chunk])
            encoded = zip(sources, encode_targets(tokenizer, chunk), strict=True)
            sides = zip(itertools.chain(*chunk), itertools.chain(*encoded), strict=True)
            rows = [[*ids, -1] if text else [-1] for text, ids in sides]
        yield np.fromiter(itertools.chain.from_iterable(rows), np.int32).tobytes()
    special.report(source[0])


def encode_targets(tokenizer: Any, pairs: Sequence[tuple[str, ...]]) -> list[list[int]]:
    """With an end token, even where the tokenizer adds none, as GPT-2's."""
    rows = encode(tokenizer, [target for _, target in pairs], "text_target")
    return [ids if tokenizer.eos_token_id in ids else [*ids, tokenizer.eos_token_id] for ids in rows]


def shorten(ids: Any, limit: int, tail: int) -> Any:
    """The last tokens stay: they are the end token and, in mBART-25, the language's code."""
    return ids if len(ids) <= limit else np.concatenate([ids[: limit - tail], ids[-tail:]])


def tail_length(tokenizer: Any) -> int:
    (ids,) = encode_targets(tokenizer, [("a", "a")])
    return len(ids) - ids.index(tokenizer.eos_token_id)


def head_length(tokenizer: Any, args: Args) -> int | None:
    """Under --truncate_from start, the tokens that stay there: any start token or language, and the prefix."""
    if not _cuts_start(args):
        return None
    one, other = encode(tokenizer, [args.source_prefix + "a", args.source_prefix + "the"])
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)


def encode_sources(name: str, lines: list[str], tokenizer: Any, args: Args, gaps: bool = False) -> list[list[int]]:
    """With `gaps`, <extra_id_0> and its like are sentinels, and not text."""
    texts = [args.source_prefix + _clipped((line,), args)[0] for line in lines]
    rows = encode(tokenizer, texts)
    for i, text in enumerate(texts if gaps and sentinels(tokenizer) else []):
        if re.search(GAP, text):  # in training, the space before a gap goes with the hidden word
            rows[i] = tokenizer(re.sub(rf"\s+(?={GAP})", "", text), split_special_tokens=False)["input_ids"]
    cut = sum(len(ids) > args.max_length for ids in rows)
    say(f"{name}: kept {len(rows):,} lines, truncated {cut:,}, dropped 0")
    head = head_length(tokenizer, args)
    tail = tail_length(tokenizer) if head is None else max(args.max_length - head, 1)
    return [list(shorten(ids, args.max_length, tail)) or [tokenizer.eos_token_id] for ids in rows]


def sentinels(tokenizer: Any) -> list[int]:
    known = tokenizer.get_vocab()
    return [known[name] for name in SENTINELS if name in known]


def decode(tokenizer: Any, outputs: list[list[int]], sources: Sequence[Any]) -> list[str]:
    """Where a source has gaps, its output keeps the sentinels, which say what fills which."""
    marks = set(sentinels(tokenizer))
    dropped = set(tokenizer.all_special_ids) - marks
    texts = tokenizer.batch_decode(outputs, skip_special_tokens=True)
    for i, (output, source) in enumerate(zip(outputs, sources, strict=True)):
        if marks.intersection(source):
            texts[i] = tokenizer.decode([token for token in output if token not in dropped])
    return texts


def tokenised(source: tuple[Any, ...], tokenizer: Any, args: Args) -> np.ndarray:
    languages = [tokenizer.src_lang, tokenizer.tgt_lang] if is_multilingual(tokenizer, args) else None
    settings = [args.suffixes, languages, args.source_prefix, max(args.max_length, 2048)]  # where clip cuts
    settings += [released.reads_as_before(args), _cuts_start(args)]
    tokens = cached_tokens(source, tokenizer, settings, encode_source(source, tokenizer, args), args)
    if not len(tokens):
        raise UserError(f"{source[0]} is empty")
    return tokens
