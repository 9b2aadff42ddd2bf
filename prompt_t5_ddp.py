"""Low-rank soft prompts for a frozen T5, on GLUE, SuperGLUE, question answering or a table of your own.

T5 doesn't change. What is learned is L vectors that stand before the encoder's input, and these are the product of an
L x r and an r x d matrix: 8,680 numbers on t5-base, where ordinary prompt tuning has 76,800. Every task is text to
text. Xiao, Xu, Li, Lu and Li, "Decomposed Prompt Tuning via Low-Rank Reparameterization", Findings of EMNLP 2023.

    torchrun prompt_t5_ddp.py                              # demo: t5-small learns to sort messages by topic
    torchrun --nproc_per_node 8 prompt_t5_ddp.py --model t5-base --datasets rte,cb --epochs 100 --out out/nli
    torchrun prompt_t5_ddp.py --data reviews.csv --out out/reviews
    torchrun prompt_t5_ddp.py --out out/reviews --generate new_reviews.csv
"""

import functools
import itertools
import json
import math
import re
import string
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import BOOL, COUNT, REAL, SHARE, SWITCH, WHOLE, Args, Row, UserError, place, say

# ---- Flags

DEMO = dict(steps=100, enc_prompt_tokens=20, eval_every=25)
PLUMBING = "--auto_resume --saving_each_epoch --latest_ckpt_name --model_output_path --eval_in_train".split()
PLUMBING += "--close_tqdm -c --port -p --gupids -gp".split()
SAMPLING: dict[str, Callable[[int, int], float]] = dict(  # a task's weight, from its size and --size_limit
    uniform=lambda n, limit: n, stratified=lambda n, limit: math.log(max(n, 2)), t5=min, unifiedqa=lambda n, limit: 1
)


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def is_eval_mode(mode: str) -> bool:
    if mode not in ("train", "eval"):
        raise UserError(f"--mode {mode} is not supported: to predict, name the rows with --generate")
    return mode == "eval"


def build_parser() -> common.Parser:
    """Add a flag with plain `flag(...)`. common.Section says what .base, .fixed, .free and .once change."""
    parser = common.Parser(__file__, __doc__)
    # fmt: off
    flag = parser.section("model")
    flag.base("--model", "--model_name", type=place, help="Hub id or folder of a T5; left out, t5-small")
    flag.once("--trust_remote_code", **SWITCH, help="run the code that comes with a model")
    flag("--enc_prompt_tokens", "-el", type=WHOLE, default=100, help="length of the encoder's prompt, L")
    flag("--bottle_neck", "-bn", type=WHOLE, default=10, help="its rank, r; 0 is full rank")
    flag("--dec_prompt_tokens", type=WHOLE, default=0, help="length of a full-rank prompt for the decoder")
    flag.fixed("--prompt_init", choices=["uniform", "vocab"], default="uniform", help="vocab: word embeddings")
    flag.fixed("--dropout", type=SHARE, help="replaces T5's dropout rate")
    flag = parser.section("data")
    flag.fixed("--datasets", type=lambda text: names(text.lower()), help=f"with commas, of: {', '.join(TASKS)}")
    flag.free("--data", "-lp", "--local_file_prefix", type=place, help="your table, or a folder of tasks")
    flag.free("--val_data", type=place, help="else the validation split of --data, else a hold-out")
    flag.fixed("--hold_out_test", **SWITCH, help="where test labels are secret, test on half of the validation split")
    flag.fixed("--text_fields", type=names, help="your inputs, by name or number from 0; left out, all others")
    flag.fixed("--label_field", help="your table's answers, likewise; left out, a column such as label")
    flag.fixed("--label_names", type=names, help="words for your table's labels, in their sorted order")
    flag.fixed("--targets", choices=["words", "digits"], default="words", help="how T5 is to write a class")
    flag.fixed("--add_task_prefix", **BOOL, default=True, help="start each source with its task's name")
    flag.fixed("--add_verbalizer", "-vb", **SWITCH, help="start each source with a legend of the labels")
    flag.fixed("--max_source_length", type=common.number(int, 2), default=256, help="the prompt doesn't count")
    flag.fixed("--max_target_length", type=common.number(int, 2), default=128, help="longer targets are cut")
    flag.fixed("--sampling_method", "-sm", choices=SAMPLING, default="uniform", help="by n, ln n, capped n, or equal")
    flag.fixed("--size_limit", "-sl", type=COUNT, default=2**18, help="that cap")
    flag = parser.section("training")
    flag.free("--steps", "--max_train_steps", type=common.number(int, -1), default=-1, help="updates; -1: by --epochs")
    flag.free("--epochs", "-e", "--n_epochs", type=common.number(float, 1e-9), default=10.0, help="over the data")
    flag.free("--batch_size", "-ts", "--train_batch_size", type=COUNT, default=16, help="per micro-batch on each rank")
    flag.free("--grad_accum", "--accumulate_steps", type=COUNT, default=1, help="micro-batches per update")
    flag.fixed("--lr", type=REAL, default=0.3, help="peak learning rate")
    flag.fixed("--scale_lr", **SWITCH, help="multiply it by the square root of the number of ranks")
    flag.fixed("--schedule", "--lr_scheduler_type", choices=common.SCHEDULES, default="linear", help="after warm-up")
    flag.fixed("--warmup", "--num_warmup_steps", type=REAL, default=0.1, help="updates, or a fraction when below 1")
    flag.fixed("--weight_decay", type=REAL, default=1e-5, help="decoupled, on all that is trained")
    flag.fixed("--max_grad_norm", type=REAL, default=1.0, help="0 doesn't clip")
    flag.fixed("--seed", type=WHOLE, default=0, help="of new weights, example order and dropout")
    flag = parser.section("run")
    flag.once("--out", "--save_ckpt_dir", default="out/prompt_t5_ddp", help="the run folder")
    flag.once("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto is CUDA when there is one")
    flag.once("--dtype", choices=["auto", "fp32", "bf16", "fp16"], default="auto", help="auto is fp32 on a CPU")
    flag.once("--compile", **SWITCH, help="torch.compile each layer")
    flag.free("--log_every", type=WHOLE, default=10, help="in updates; 0 is only at the end")
    flag.free("--eval_every", type=WHOLE, default=500, help="likewise")
    flag.free("--save_every", "--saving_steps", type=WHOLE, default=100, help="likewise")
    flag.free("--keep", type=WHOLE, default=0, help="numbered snapshots to keep")
    flag.free("--patience", "--early_stopping_patience", type=WHOLE, default=0, help="evaluations with no gain; 0: any")
    flag.once("--resume", "-ckpt", "--from_checkpoint", type=place, help="continue from this snapshot, not last.pt")
    flag.fixed("--init_from", "--load_source_path", type=place, help="start from another run's weights")
    flag.once("--tensorboard", **SWITCH, help="mirror the metrics there")
    flag = parser.section("evaluation, generation and export")
    flag.once("--eval_only", **SWITCH, help="score the run in --out")
    flag.once("--mode", dest="eval_only", type=is_eval_mode, default=False, help="train, or eval for --eval_only")
    flag.free("--eval_batch_size", "-es", type=COUNT, help="left out, --batch_size")
    flag.fixed("--eval_examples", type=COUNT, help="score only this many examples at the start of each split")
    flag.once("--generate", metavar="FILE", help="label each row of this file")
    flag.once("--export", metavar="DIR", help="write the best weights of --out there, for another machine")
    # fmt: on
    parser.ignore(PLUMBING)
    for name in ("--prompt_type", "-pt"):
        parser.refuse(name, "the prompt is always a parameter", unless="param")
    for name in ("--is_dynamic_share", "--sharing_ratio", "-sr", "--share_seed", "-ss", "--stoch_task", "-st"):
        parser.refuse(name, "all tasks share one whole prompt, and --sampling_method mixes them")
    for name in ("--min_training_epoch", "--max_epochs_before_stop", "-me"):
        parser.refuse(name, "--patience stops a run early")
    return parser


def parse_args(argv: Sequence[str] | None = None) -> Args:
    args, typed = build_parser().resolve(argv, lambda args: DEMO)

    args.model = args.model or "google-t5/t5-small"
    if "epochs" in typed and "steps" not in typed:
        args.steps = -1
    if args.steps == 0:
        raise UserError("--steps 0 trains nothing: to score the untrained model, pass --eval_only")
    if args.scale_lr and "lr" not in common.origin(args).inherited:  # a checkpoint's is scaled already
        args.lr *= math.sqrt(common.world())
    if not args.enc_prompt_tokens and not args.dec_prompt_tokens:
        raise UserError("--enc_prompt_tokens 0 leaves nothing to train without --dec_prompt_tokens")
    if unknown := [name for name in args.datasets or [] if name not in TASKS]:
        raise UserError(f"--datasets has no task {unknown[0]}; choose from {', '.join(TASKS)}")
    if args.datasets and (args.text_fields or args.label_field or args.label_names):
        raise UserError("--text_fields, --label_field and --label_names describe your own table: leave out --datasets")
    if args.val_data and len(args.datasets or []) > 1:
        raise UserError("--val_data serves one task: with several, each has its own validation split")
    return args


# ---- The method. B examples, sources of S and targets of T tokens, a prompt of L vectors and rank r, width d.


class Batch(NamedTuple):
    source: Tensor  # (B, S)
    mask: Tensor  # (B, S), true on real tokens
    shifted: Tensor  # (B, T), the decoder's input
    scored: Tensor  # (N,) places of the real targets among the B x T
    targets: Tensor  # (N,)


class PromptT5(nn.Module):
    def __init__(self, lm: Any, args: Args) -> None:
        super().__init__()
        self.lm, self.args, self.use_prompts = lm.requires_grad_(False), args, True
        L, r, d = args.enc_prompt_tokens, args.bottle_neck, lm.config.d_model
        if args.prompt_init == "uniform":
            factors = [torch.rand(shape) - 0.5 for shape in ([(L, r), (r, d)] if r else [(L, d)])]
        else:
            factors = [self.embed(torch.randint(min(5000, lm.config.vocab_size), (L,)))]  # T5's commonest tokens
            if r:  # the nearest matrix of rank r
                u, s, v = torch.linalg.svd(factors[0], full_matrices=False)
                factors = [u[:, :r] * s[:r].sqrt(), s[:r, None].sqrt() * v[:r]]
        self.factors = nn.ParameterList([factor.contiguous() for factor in factors] if L else [])
        self.decoder_prompt = nn.Parameter(torch.randn(args.dec_prompt_tokens, d), args.dec_prompt_tokens > 0)

    def encoder_prompt(self) -> Tensor:
        """(L, d), in fp32 even under autocast."""
        with torch.autocast(self.lm.device.type, enabled=False):
            return functools.reduce(torch.matmul, self.factors) if self.factors else self.decoder_prompt[:0]

    def embed(self, tokens: Tensor, prompt: Tensor | None = None) -> Tensor:
        x = self.lm.get_input_embeddings()(tokens)
        return torch.cat([prompt.expand(len(x), -1, -1), x], dim=1) if prompt is not None and self.use_prompts else x

    def encode(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Any]:
        """What the decoder needs of the source. The mask gains L leading ones, for cross-attention too."""
        x = self.embed(input_ids, self.encoder_prompt())  # (B, L + S, d)
        mask = F.pad(attention_mask, (x.shape[1] - input_ids.shape[1], 0), value=1)
        return dict(encoder_outputs=self.lm.encoder(inputs_embeds=x, attention_mask=mask), attention_mask=mask)

    def logits(self, batch: Batch, encoded: dict[str, Any]) -> Tensor:
        """(N, vocabulary), for the real targets only. The decoder prompt's outputs are not among them."""

        def keep_scored(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            return inputs[0][:, -batch.shifted.shape[1] :].flatten(0, 1).index_select(0, batch.scored)

        # A hook, because calling the head ourselves would miss the rescaling that T5 has and Flan-T5 lacks.
        with self.lm.get_output_embeddings().register_forward_pre_hook(keep_scored):
            x = self.embed(batch.shifted, self.decoder_prompt)
            return self.lm(**encoded, decoder_inputs_embeds=x, use_cache=False).logits.float()

    def forward(self, batch: Batch, encoded: dict[str, Any] | None = None) -> Tensor:
        """The loss, summed over the real target tokens."""
        logits = self.logits(batch, encoded or self.encode(batch.source, batch.mask))
        return F.cross_entropy(logits, batch.targets, reduction="sum")

    @torch.no_grad()
    def generate(
        self, input_ids: Tensor, attention_mask: Tensor, max_new_tokens: int = 20, encoded: dict[str, Any] | None = None
    ) -> Tensor:
        """Greedy. The decoder prompt goes into the cache with the start token, and is never fed again."""
        config, encoded = self.lm.config, encoded or self.encode(input_ids, attention_mask)
        tokens = torch.full_like(input_ids[:, :1], config.decoder_start_token_id)
        x, cache, done = self.embed(tokens, self.decoder_prompt), None, torch.zeros_like(tokens, dtype=torch.bool)
        while tokens.shape[1] <= max_new_tokens and not done.all():
            out = self.lm(**encoded, decoder_inputs_embeds=x, cache=cache, use_cache=True)
            new = out.logits[:, -1:].argmax(-1).masked_fill(done, config.pad_token_id)
            tokens, done = torch.cat([tokens, new], dim=1), done | (new == config.eos_token_id)
            x, cache = self.embed(new), out.cache
        return tokens


class CrossAttention(nn.Module):
    """T5's cross-attention with its products in another order, since targets are short and sources long.

    q (x K)^T is (q K^T) x^T, and p (x V) is (p x) V: so K and V meet the T targets, not the L + S source positions.
    """

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = stock.q, stock.k, stock.v, stock.o
        self.heads, self.dropout = (stock.n_heads, -1), stock.dropout

    def forward(self, y: Tensor, key_value_states: Tensor, mask: Tensor | None, **_: Any) -> tuple[Tensor, None, None]:
        x, q = key_value_states, self.q(y).unflatten(2, self.heads)  # (B, L + S, d) and (B, T, heads, width)
        mask = None if mask is None else mask[:, :, :1]  # the same for every query
        options: dict[str, Any] = dict(attn_mask=mask, dropout_p=self.dropout * self.training, scale=1.0)
        if 2 * q.shape[1] > q.shape[3]:  # for a long target, the usual order is cheaper
            k, v = (linear(x).unflatten(2, self.heads).transpose(1, 2) for linear in (self.k, self.v))
            out = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, **options).transpose(1, 2)
        else:
            k, v = (linear.weight.unflatten(0, self.heads) for linear in (self.k, self.v))  # (heads, width, d)
            q = torch.einsum("bthw,hwd->bthd", q, k)
            read = F.scaled_dot_product_attention(q.flatten(1, 2)[:, None], x[:, None], x[:, None], **options)
            out = torch.einsum("bthd,hwd->bthw", read.reshape(q.shape), v)
        return self.o(out.flatten(2)), None, None


def build_model(args: Args) -> PromptT5:
    from transformers import AutoModelForSeq2SeqLM

    options = {} if args.dropout is None else dict(dropout_rate=args.dropout)
    lm = common.pretrained(AutoModelForSeq2SeqLM, args.model, args, **options)
    if "t5" not in lm.config.model_type:
        raise UserError(f"--model {args.model} is a {lm.config.model_type}, not a T5: try google-t5/t5-small")
    if getattr(lm.config, "decoder_start_token_id", None) is None:  # as in a bare T5Config
        lm.config.decoder_start_token_id = lm.config.pad_token_id
    for block in lm.decoder.block if lm.config.model_type == "t5" else []:
        block.layer[1].EncDecAttention = CrossAttention(block.layer[1].EncDecAttention)
    return PromptT5(lm, args)


# ---- Data


class Task(NamedTuple):
    hub: str
    fields: list[str]
    labels: list[str]  # the words for classes 0, 1, 2...; none where the answer is free text
    metrics: list[str]  # the first picks the best checkpoint
    subset: str = ""  # MRQA's name for the task
    label_fields: Sequence[str] = ("label", "gold_label", "is_duplicate", "quality", "score", "answer")
    values: Sequence[str] = ()  # how a user's table writes each class


def task(hub: str, fields: str, labels: str, metrics: str = "accuracy", subset: str = "") -> Task:
    return Task(hub, fields.split(), names(labels), metrics.split(), subset)


GLUE, SUPER, MRQA, QA = "nyu-mll/glue:", "aps/super_glue:", "mrqa-workshop/mrqa", "token_f1 exact_match"
TASKS = dict(
    cola=task(GLUE + "cola", "sentence", "unacceptable, acceptable", "matthews"),
    sst2=task(GLUE + "sst2", "sentence", "negative, positive"),
    mrpc=task(GLUE + "mrpc", "sentence1 sentence2", "not equivalent, equivalent", "accuracy f1"),
    qqp=task(GLUE + "qqp", "question1 question2", "not duplicate, duplicate", "accuracy f1"),
    stsb=task(GLUE + "stsb", "sentence1 sentence2", "", "pearson spearman"),
    mnli=task(GLUE + "mnli", "premise hypothesis", "entailment, neutral, contradiction"),
    qnli=task(GLUE + "qnli", "question sentence", "entailment, not entailment"),
    rte=task(GLUE + "rte", "sentence1 sentence2", "entailment, not entailment"),
    wnli=task(GLUE + "wnli", "sentence1 sentence2", "not entailment, entailment"),
    boolq=task(SUPER + "boolq", "question passage", "false, true"),
    cb=task(SUPER + "cb", "premise hypothesis", "entailment, contradiction, neutral", "accuracy macro_f1"),
    copa=task(SUPER + "copa", "premise question choice1 choice2", "first, second"),
    multirc=task(SUPER + "multirc", "question answer paragraph", "false, true", "f1 question_exact_match"),
    wic=task(SUPER + "wic", "sentence1 sentence2 word", "false, true"),
    wsc=task(SUPER + "wsc.fixed", "text", "false, true"),
    record=task(SUPER + "record", "query entities passage", "", QA),
    squad=task("rajpurkar/squad", "question context", "", QA, "SQuAD"),
    nq=task(MRQA, "question context", "", QA, "NaturalQuestionsShort"),
    hotpotqa=task(MRQA, "question context", "", QA, "HotpotQA"),
    searchqa=task(MRQA, "question context", "", QA, "SearchQA"),
    newsqa=task(MRQA, "question context", "", QA, "NewsQA"),
    winogrande=task("allenai/winogrande:winogrande_xl", "sentence option1 option2", "first, second"),
    scitail=task("allenai/scitail:snli_format", "sentence1 sentence2", "entailment, neutral"),
    paws=task("google-research-datasets/paws:labeled_final", "sentence1 sentence2", "not paraphrase, paraphrase"),
    yelp=task("fancyzhx/yelp_polarity", "text", "negative, positive"),
)
# What the benchmarks' own downloads call a field of the Hub's.
ALIASES = dict(sentence1=["#1 string", "premise"], sentence2=["#2 string", "hypothesis"])
ALIASES |= dict(premise=["sentence1"], hypothesis=["sentence2"])
OTHER_COLUMNS = [*ALIASES, "answers", "subset", "idx", "span1_text", "span2_index", "target", "qas", "passage", "data"]
DETERMINERS = "a an the few her his each every many much my our some that their these this those which whose your"
LABEL_COLUMNS = "label labels target class category sentiment answer output".split()
TOPICS = dict(
    food="pizza soup bread cheese pasta salad cake rice butter chicken sandwich chocolate",
    sport="football tennis golf hockey basketball baseball soccer rugby cricket boxing volleyball skiing",
    music="guitar piano jazz violin opera song concert drum choir melody orchestra album",
)
SENTENCES = "I was thinking about {}.|Tell me more about {}.|My sister loves {}.|We talked about {} all day.".split("|")
SENTENCES += ["Is {} popular here?", "There is a new book on {}.", "He knows nothing about {}.", "Today it is all {}."]


class Example(NamedTuple):
    source: str
    target: str  # to train on. WSC's wrong candidates have none
    golds: list[str]  # the right answers
    group: str  # MultiRC's question, or WSC's candidate
    source_ids: Any = ()
    target_ids: Any = ()


Data = dict[str, dict[str, list[Example]]]  # by split, then by task


def demo_splits() -> dict[str, Any]:
    """Validation has sentences that training hasn't."""
    rows = [
        dict(message=sentence.format(word), label=topic)
        for sentence in SENTENCES
        for topic, words in TOPICS.items()
        for word in words.split()
    ]
    return dict(train=rows[72:], val=rows[:72])


def plain(label: Any) -> str:
    """Labels are the same whatever their case, spaces and underscores, and 1.0 is 1."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", " ".join(str(label).lower().replace("_", " ").split()))


def flatten(row: Row) -> Iterator[dict[str, Any]]:
    """A record of a benchmark's own download, as rows like the Hub's."""
    passage = row.get("passage")
    if "data" in row:  # SQuAD
        paragraphs = (paragraph for article in row["data"] for paragraph in article["paragraphs"])
        yield from (dict(qa, context=paragraph["context"]) for paragraph in paragraphs for qa in paragraph["qas"])
    elif isinstance(passage, dict) and "qas" in row:  # ReCoRD
        entities = [passage["text"][entity["start"] : entity["end"] + 1] for entity in passage["entities"]]
        yield from (dict(qa, passage=passage["text"], entities=entities) for qa in row["qas"])
    elif isinstance(passage, dict):  # MultiRC
        for i, question in enumerate(passage["questions"]):
            shared = dict(paragraph=passage["text"], question=question["question"], idx=f"{row.where}/{i}")
            yield from (dict(shared, answer=one["text"], label=one.get("label", -1)) for one in question["answers"])
    elif "qas" in row:  # MRQA
        yield from (dict(qa, context=row["context"]) for qa in row["qas"])
    elif "3" in row:  # CoLA
        yield dict(label=row["1"], sentence=row["3"])
    elif "header" not in row:
        yield row | row["target"] if isinstance(row.get("target"), dict) else row  # WSC


def task_rows(name: str, source: Any) -> list[Row]:
    spec, rows = TASKS[name], []
    if spec.subset and "subset" in getattr(source, "column_names", []):  # much faster than row by row
        source = source.select(np.flatnonzero(np.array(source["subset"][:]) == spec.subset))
    headless = name == "cola" and isinstance(source, Path) and ".tsv" in source.name
    headless = headless and "sentence" not in next(common.read_lines(source), "").lower().split("\t")
    columns = ["1", "3"] if headless else [*spec.fields, *spec.label_fields]
    records = common.read_rows(source, columns, only=[*columns, *OTHER_COLUMNS])
    for row in itertools.islice(records, 100_000 if name == "yelp" else None):
        with common.blame(f"{row.where}: not in the shape of {name}"):
            if row.get("subset", spec.subset) == spec.subset:
                rows += [Row(fields, row.where) for fields in flatten(row)]
    if next(records, None):
        say(f"{name}: dropped all past the first {len(rows):,}, as the paper does")
    return rows


def task_sources(name: str, args: Args) -> dict[str, Any]:
    """The splits of a benchmark task: on the Hub, or in the folder or files under --data that bear its name."""
    spec, root = TASKS[name], Path(args.data or "")
    below = sorted([*root.glob("*"), *root.glob("*/*")]) if args.data and root.is_dir() else []
    folders = [str(path) for path in below if path.is_dir() and re.sub(r"[\W_]", "", path.name.lower()) == name]
    files = [path for path in below if spec.subset and spec.subset.lower().removesuffix("short") in path.name.lower()]
    if files and not folders:  # as MRQA ships them: train/NewsQA.jsonl.gz, dev/NewsQA.jsonl.gz
        val = [path for path in files if re.search("dev|val", str(path.relative_to(root)), re.I)]
        train = [path for path in files if path not in val]
        if len(train) != 1 or len(val) > 1:
            raise UserError(f"which files in {root} are for {name}? Name one with --data, and one with --val_data")
        val = [Path(args.val_data)] if args.val_data else val
        return dict(train=train[0], val=val[0]) if val else dict(train=train[0])
    if not folders and args.data and len(args.datasets) > 1:
        raise UserError(f"{root} has no folder for {name}")
    sources = common.find_splits(args, folders[0] if folders else args.data or spec.hub)
    if name == "yelp" and "val" not in sources and "test" in sources:
        sources["val"] = sources.pop("test")
    return sources


def table_task(rows: list[Row], args: Args) -> Task:
    """A task for the user's own table, from its columns and the labels that occur."""
    columns = list(rows[0])
    label = (args.label_field or next((name for name in LABEL_COLUMNS if name in columns), "")).strip().lower()
    others = [name for name in columns if name != label and not re.fullmatch(r"(.*[ _])?id|idx|index|unnamed.*", name)]
    fields = [name.lower() for name in args.text_fields or others]
    if not label or not fields:
        raise UserError(f"{rows[0].where}: pass --label_field and --text_fields; found: {', '.join(columns)}")
    spellings = Counter(filter(None, (row.text(label).strip() for row in rows)))
    spelled = {plain(word): word for word, _ in reversed(spellings.most_common())}  # the commonest spelling wins
    numeric = all(re.fullmatch(r"-?\d+(\.\d+)?", value) for value in spelled)
    values = sorted(spelled, key=float if numeric else str)
    say(f"reading {', '.join(fields)} as the text, and {label} as the answer, with {len(values):,} values")
    if args.label_names:
        if set(values) <= set(indices := [str(i) for i in range(len(args.label_names))]):
            values = indices
        if len(args.label_names) != len(values):
            raise UserError(f"--label_names needs a word for each of the labels {', '.join(values[:20])}")
    elif not 1 < len(values) <= min(max(len(rows) // 2, 2), 200):  # free text
        return Task("", fields, [], ["exact_match", "token_f1"], "", [label])
    labels = args.label_names or (values if numeric else [spelled[value] for value in values])
    return Task("", fields, labels, ["accuracy", "f1" if len(labels) == 2 else "macro_f1"], "", [label], values)


def class_targets(spec: Task, args: Args) -> list[str]:
    return [str(i) if args.targets == "digits" else word.lower() for i, word in enumerate(spec.labels)]


def source_text(name: str, spec: Task, row: Row, args: Args) -> str:
    if isinstance(row.get("entities"), list):
        row["entities"] = ", ".join(dict.fromkeys(row["entities"]))
    columns = zip(spec.fields, args.text_fields or spec.fields, strict=True)  # a later table may name them otherwise
    values = {field: row.text(column, *ALIASES.get(column, [])).strip() for field, column in columns}
    if name == "wsc":
        with common.blame(f"{row.where}: span2_index should count the words before the pronoun"):
            words, at = row.text("text").split(" "), int(row["span2_index"])
            words[at] = re.sub(r"\w+", r"*\g<0>*", words[at], count=1)
        values["text"] = " ".join(words)
    parts = [name] * (args.add_task_prefix and name in TASKS)
    if args.add_verbalizer and spec.labels and name != "wsc":  # no curly braces: T5's vocabulary lacks them
        legend = [f"{i} is {word}" for i, word in enumerate(spec.labels)] if args.targets == "digits" else spec.labels
        parts.append(f"labels: {', '.join(legend)}.")
    return " ".join(parts + [f"{field}: {value}" for field, value in values.items()])


def gold_answers(name: str, spec: Task, row: Row) -> list[str]:
    """Empty where the label is secret or blank."""
    if name in TASKS and "token_f1" in spec.metrics:
        answers = row.get("answers", [])
        answers = answers["text"] if isinstance(answers, dict) else answers
        return list(dict.fromkeys(answer["text"] if isinstance(answer, dict) else answer for answer in answers))
    field = next((field for field in spec.label_fields if field in row and field not in spec.fields), None)
    value = row.text(field).strip() if field else ""
    if not value or name in TASKS and plain(value) in ("-1", "-"):
        return []
    value = "entailment" if (name, value) == ("scitail", "entails") else value
    if name == "stsb" and not re.fullmatch(r"\d(\.\d*)?", value):
        raise UserError(f"{row.where}: the score {value!r} should be a number from 0 to 5")
    codes = spec.values or [str(i + (name == "winogrande")) for i in range(len(spec.labels))]  # that one counts from 1
    classes = dict(zip([*map(plain, spec.labels), *codes], spec.labels * 2, strict=True))
    if spec.labels and plain(value) not in classes:
        raise UserError(f"{row.where}: the label {value!r} is none of: {', '.join(classes)}")
    return [classes.get(plain(value), value)]


def make_example(name: str, spec: Task, row: Row, args: Args) -> Example:
    golds, group = gold_answers(name, spec, row), ""
    if not golds:
        field = "answers" if name in TASKS and "token_f1" in spec.metrics else spec.label_fields[0]
        raise UserError(f"{row.where}: no value for {field!r}; found: {', '.join(row)}")
    target = class_targets(spec, args)[spec.labels.index(golds[0])] if spec.labels else golds[0]
    if name == "stsb":
        target = f"{round(float(target) * 5) / 5:.1f}"
    elif name == "wsc":
        target, group = row.text("span1_text") * (golds == ["true"]), row.text("span1_text")
    elif name == "multirc":
        group = f"{idx['paragraph']}/{idx['question']}" if isinstance(idx := row["idx"], dict) else idx
    return Example(source_text(name, spec, row, args), target, golds, group)


def tokenise(title: str, examples: list[Example], tokenizer: Any, args: Args, dropped: str = "0") -> list[Example]:
    """Each rank tokenises a share, and all get the whole."""
    done, cut, special = [], 0, common.SpecialText(tokenizer)
    for chunk in common.progress(common.chunks(common.share(examples), 1000), "tokenising"):
        special.count(*(example.source for example in chunk))
        sources = common.encode(tokenizer, [common.clip(example.source, args.max_source_length) for example in chunk])
        targets = common.encode(tokenizer, [common.clip(example.target, args.max_target_length) for example in chunk])
        for example, source, target in zip(chunk, sources, targets, strict=True):
            cut += len(source) > args.max_source_length or len(target) > args.max_target_length
            source = common.truncate(source, args.max_source_length)
            target = common.truncate(target, args.max_target_length) if example.target else []
            done.append(example._replace(source_ids=np.array(source, np.int32), target_ids=np.array(target, np.int32)))
    say(f"{title}: kept {len(examples):,}, truncated {int(common.total(cut)[0]):,} of them, dropped {dropped}")
    special.report(title)
    return common.gather(done)


def find_tasks(args: Args, extra: dict[str, Any]) -> dict[str, Task]:
    """`extra` is kept in checkpoints. A user's table leaves its columns and labels there."""
    if args.datasets:
        return {name: TASKS[name] for name in args.datasets}
    spec = Task(*extra["table"])
    if len(args.text_fields or spec.fields) != len(spec.fields):
        raise UserError(f"--text_fields needs a column for each that the run was trained on: {', '.join(spec.fields)}")
    return dict(table=spec._replace(label_fields=[args.label_field.strip().lower()]) if args.label_field else spec)


def read_task(name: str, args: Args, extra: dict[str, Any]) -> dict[str, list[Example]]:
    if args.datasets:
        rows = {split: task_rows(name, source) for split, source in task_sources(name, args).items()}
    else:
        columns = [*(args.text_fields or []), *([args.label_field] if args.label_field else LABEL_COLUMNS)]
        sources = common.find_splits(args) if args.data else demo_splits()
        rows = {split: list(common.read_rows(source, columns)) for split, source in sources.items()}
    if empty := [split for split in rows if not rows[split] and (split != "test" or len(rows) == 1)]:
        raise UserError(f"the {empty[0]} split of {args.data or name} is empty")
    if not args.datasets and not (args.eval_only and "table" in extra):
        extra["table"] = tuple(table_task(next(iter(rows.values())), args))
    spec = find_tasks(args, extra)[name]
    if "test" in rows and len(rows) > 1 and not any(gold_answers(name, spec, row) for row in rows["test"]):
        say(f"{name} test: dropped all {len(rows.pop('test')):,}, which have no labels; see --hold_out_test")
    named = {split: common.naming_columns(name, rows[split]) for split in rows}
    splits = {split: [make_example(name, spec, row, args) for row in named[split]] for split in rows}
    if "val" not in splits and "train" in splits:
        splits["train"], splits["val"] = hold_out(splits["train"], common.hold_out_seed(args), 0.1, 1000)
    if args.hold_out_test and "test" not in splits:
        splits["val"], splits["test"] = hold_out(splits["val"], 0, 0.5, len(splits["val"]))
    return splits


def load_data(args: Args, tokenizer: Any, extra: dict[str, Any]) -> Data:
    data: Data = dict(train={}, val={}, test={})
    for name in args.datasets or ["table"]:
        splits = read_task(name, args, extra)
        targets = class_targets(find_tasks(args, extra)[name], args)
        labels = common.encode(tokenizer, targets)
        for target, ids in zip(targets, labels, strict=True):
            written = tokenizer.decode(common.truncate(ids, args.max_target_length), skip_special_tokens=True)
            if plain(written) != plain(target):
                raise UserError(f"T5 can't write the label {target!r}: pass --label_names, or --targets digits")
        if examples := splits.pop("train", None):
            kept = [example for example in examples if example.target]
            dropped = f"{len(examples) - len(kept):,} whose candidate is not the referent" if name == "wsc" else "0"
            data["train"][name] = kept = tokenise(f"{name} train", kept, tokenizer, args, dropped)
            if not kept:
                raise UserError(f"no training example of {name} is left: see the counts above")
            longest = max(map(len, labels + [example.target_ids for example in kept]))  # generation stops there
            extra["longest"] = extra.get("longest", {}) | {name: longest}
        for split, examples in splits.items():
            examples = common.first_of(f"{name} {split}", examples, args.eval_examples)
            data[split][name] = tokenise(f"{name} {split}", examples, tokenizer, args)
    return data


def hold_out(examples: list[Example], seed: int, fraction: float, most: int) -> tuple[list[Example], list[Example]]:
    """The answers to one MultiRC question stay together."""
    groups = [list(group) for _, group in itertools.groupby(examples, lambda example: example.group or id(example))]
    rest, held = common.hold_out(groups, seed, fraction, most)
    return list(itertools.chain(*rest)), list(itertools.chain(*held))


class Sampler:
    """An update is examples of one task and of like length, so next to nothing is padded."""

    POOL = 50  # updates whose examples are sorted together

    def __init__(self, tasks: dict[str, list[Example]], args: Args) -> None:
        self.tasks, self.seed, self.size = list(tasks.values()), args.seed, common.global_batch(args)
        weights = np.array([SAMPLING[args.sampling_method](len(examples), args.size_limit) for examples in self.tasks])
        rng = np.random.default_rng([args.seed, 0, 1])
        self.draws = rng.choice(len(weights), args.steps + 1, p=weights / weights.sum())  # each update's task
        self.pool = functools.lru_cache(len(self.tasks))(self.sort_pool)

    def sort_pool(self, task: int, number: int, updates: int) -> np.ndarray:
        picks = common.order(len(self.tasks[task]), self.seed, number * updates * self.size, updates * self.size)
        picks = picks[np.argsort([len(self.tasks[task][i].source_ids) for i in picks], kind="stable")]
        return np.random.default_rng([self.seed, number, 2]).permutation(picks.reshape(updates, self.size))

    def __getitem__(self, step: int) -> list[Example]:
        task = int(self.draws[step - 1])
        updates = min(max(len(self.tasks[task]) // self.size, 1), self.POOL)
        number, i = divmod(int(np.count_nonzero(self.draws[: step - 1] == task)), updates)
        return [self.tasks[task][pick] for pick in self.pool(task, number, updates)[i]]


def collate(examples: Sequence[Example], lm: Any) -> Batch:
    source, mask = common.pad([example.source_ids for example in examples], lm.config.pad_token_id)
    target, real = common.pad([example.target_ids for example in examples], lm.config.pad_token_id)
    shifted = np.insert(target[:, :-1], 0, lm.config.decoder_start_token_id, axis=1)
    return Batch(*(common.to_device(a, lm.device) for a in (source, mask, shifted, np.flatnonzero(real), target[real])))


def fetch(model: PromptT5, sampler: Sampler, args: Args, step: int) -> list[Batch]:
    """This rank's micro-batches for an update."""
    return [collate(examples, model.lm) for examples in common.share(common.chunks(sampler[step], args.batch_size))]


# ---- Evaluation and generation


def words(text: str, ignored: str = "a an the") -> list[str]:
    """As SQuAD compares answers."""
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return [word for word in bare.split() if word not in ignored.split()]


def token_f1(answer: str, gold: str) -> float:
    ours, theirs = Counter(words(answer)), Counter(words(gold))
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total()) if ours or theirs else 1.0


def correlation(x: np.ndarray, y: np.ndarray) -> float:
    return float(np.corrcoef(x, y)[0, 1]) if np.ptp(x * 1.0) and np.ptp(y * 1.0) else 0.0


def ranks(x: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.sort(x), x, "left") + np.searchsorted(np.sort(x), x, "right")  # ties share their mean


def score(spec: Task, answers: list[str], examples: list[Example]) -> dict[str, float]:
    """The task's metrics, from 0 to 100."""
    ours, golds = np.array(answers, object), np.array([example.golds[0] for example in examples], object)
    right, pairs = ours == golds, list(zip(answers, examples, strict=True))

    def f1(said: np.ndarray, true: np.ndarray) -> float:
        return 2 * (said & true).sum() / max(said.sum() + true.sum(), 1)

    def binary() -> tuple[np.ndarray, np.ndarray]:  # an answer that is no label counts as the wrong one
        return right == (golds == spec.labels[1]), golds == spec.labels[1]

    def numbers(texts: np.ndarray) -> np.ndarray:
        return np.array([float(text) if re.fullmatch(r"[0-5](\.\d*)?", text) else -1 for text in texts])

    groups, seen = [example.group for example in examples], {*ours, *golds}
    metrics: dict[str, Callable[[], Any]] = dict(
        accuracy=right.mean,
        f1=lambda: f1(*binary()),
        matthews=lambda: correlation(*binary()),
        macro_f1=lambda: np.mean([f1(ours == label, golds == label) for label in spec.labels if label in seen]),
        question_exact_match=lambda: 1 - len(set(itertools.compress(groups, ~right))) / len(set(groups)),
        pearson=lambda: correlation(numbers(ours), numbers(golds)),
        spearman=lambda: correlation(ranks(numbers(ours)), ranks(numbers(golds))),
        token_f1=lambda: np.mean([max(token_f1(answer, gold) for gold in example.golds) for answer, example in pairs]),
        exact_match=lambda: np.mean([words(answer) in map(words, example.golds) for answer, example in pairs]),
    )
    return {re.sub("^(macro|token|question)_", "", name): 100 * float(metrics[name]()) for name in spec.metrics}


def interpret(name: str, spec: Task, output: str, example: Example, args: Args) -> str:
    """What T5 wrote, as a label's word if it is one. On WSC: whether it names the candidate."""
    if name == "wsc" and example.group:
        said, candidate = set(words(output, DETERMINERS)), set(words(example.group, DETERMINERS))
        return str(bool(said) and (said <= candidate or candidate <= said)).lower()
    classes = dict(zip(map(plain, class_targets(spec, args)), spec.labels, strict=True))
    return classes.get(plain(output), output.strip())


@torch.no_grad()
def predict(model: PromptT5, tokenizer: Any, examples: list[Example], longest: int) -> tuple[list[str], float]:
    """T5's output for each example, in order, on every rank, and the summed loss. The encoder runs once for both."""
    args, size = model.args, model.args.eval_batch_size or model.args.batch_size
    by_length = sorted(range(len(examples)), key=lambda i: -len(examples[i].source_ids))
    loss, done = torch.zeros((), dtype=torch.float64, device=model.lm.device), list[tuple[int, str]]()
    model.eval()
    for rows in common.progress(common.share(common.chunks(by_length, size)), "evaluating"):
        batch = collate([examples[i] for i in rows], model.lm)
        with common.autocast(args, model.lm.device):
            encoded = model.encode(batch.source, batch.mask)
            loss += model(batch, encoded) if len(batch.targets) and model.use_prompts else 0
            tokens = model.generate(batch.source, batch.mask, longest, encoded)
        done += zip(rows, tokenizer.batch_decode(tokens, skip_special_tokens=True), strict=True)
    return [output for _, output in sorted(common.gather(done))], common.total(loss.item())[0]


def evaluate(
    model: PromptT5, tokenizer: Any, split: str, tasks: dict[str, list[Example]], extra: dict[str, Any]
) -> tuple[dict[str, float], dict[str, list[str]]]:
    """The metrics under their keys, and each task's answers."""
    args, metrics, answers, loss = model.args, dict[str, float](), {}, 0.0
    for name, examples in tasks.items():
        spec = find_tasks(args, extra)[name]
        longest = extra.get("longest", {}).get(name, args.max_target_length)
        longest += 0 if model.use_prompts else 8  # stock T5's not_equivalent is longer than our spelling
        outputs, part = predict(model, tokenizer, examples, longest)
        answers[name] = [interpret(name, spec, *pair, args) for pair in zip(outputs, examples, strict=True)]
        scores, loss = score(spec, answers[name], examples), loss + part
        metrics |= {key(split, name, metric, args): value for metric, value in scores.items()}
    scored = sum(len(example.target_ids) for examples in tasks.values() for example in examples)
    return {f"{split}_loss": loss / max(scored, 1)} | metrics, answers


def key(split: str, name: str, metric: str, args: Args) -> str:
    metric = re.sub("^(macro|token|question)_", "", metric)
    return f"{split}_{name}_{metric}" if len(args.datasets or []) > 1 else f"{split}_{metric}"


def validate(model: PromptT5, tokenizer: Any, data: Data, extra: dict[str, Any]) -> tuple[dict[str, float], float]:
    """The best checkpoint has the best mean of the tasks' first metrics. The loss settles a tie."""
    metrics, tasks = evaluate(model, tokenizer, "val", data["val"], extra)[0], find_tasks(model.args, extra)
    firsts = [metrics[key("val", name, spec.metrics[0], model.args)] for name, spec in tasks.items()]
    return metrics, float(np.mean(firsts)) - 1e-6 * metrics["val_loss"]


def final_results(model: PromptT5, tokenizer: Any, data: Data, extra: dict[str, Any]) -> dict[str, float]:
    """Each score beside those of T5 with no prompt at all, and of always giving the commonest answer."""
    args, results = model.args, dict[str, float]()
    for split in [split for split in ("val", "test") if data[split]]:
        metrics, answers = evaluate(model, tokenizer, split, data[split], extra)
        model.use_prompts = False
        untrained = evaluate(model, tokenizer, split, data[split], extra)[0]
        model.use_prompts, lines = True, []
        results |= metrics
        for name, examples in data[split].items():
            commonest = Counter(example.golds[0] for example in examples).most_common(1)[0][0]
            for metric, majority in score(find_tasks(args, extra)[name], [commonest] * len(examples), examples).items():
                at = key(split, name, metric, args)
                results |= {f"{at}_untrained": untrained[at], f"{at}_majority": majority}
                say(f"{at}: {metrics[at]:.1f} (untrained T5 {untrained[at]:.1f}, majority class {majority:.1f})")
            for answer, example in zip(answers[name], examples, strict=True):
                line = dict(task=name, input=example.source, prediction=answer, gold=example.golds)
                lines.append(json.dumps(line, ensure_ascii=False) + "\n")
        common.write(Path(args.out, f"{split}_predictions.jsonl"), "".join(lines))
    return results


def generate_file(model: PromptT5, tokenizer: Any, args: Args, extra: dict[str, Any]) -> None:
    if not args.datasets and "table" not in extra:
        load_data(args, tokenizer, extra)
    (name, spec), *others = find_tasks(args, extra).items()
    if others:
        raise UserError(f"this run has several tasks: say which one {args.generate} is for, as in --datasets {name}")
    path, columns = Path(args.generate), args.text_fields or spec.fields
    if not path.is_file():  # a pipe can't be read twice, and has no name to tell its format by
        raise UserError(f"--generate {path} is not a file: save the rows as .txt, .csv or .jsonl")
    if len(spec.fields) == 1 and name != "wsc" and not common.holds_rows(path):  # plain text, an input a line
        rows = [Row({columns[0]: line}, f"{path}:{i}") for i, line in enumerate(common.read_lines(path), 1)]
    else:
        rows = task_rows(name, path) if args.datasets else list(common.read_rows(path, columns))
    examples = [Example(source_text(name, spec, row, args), "", [], "") for row in rows]
    examples = tokenise(str(path), examples, tokenizer, args)
    outputs = predict(model, tokenizer, examples, extra.get("longest", {}).get(name, args.max_target_length))[0]
    for output, example in zip(outputs, examples, strict=True) if common.rank() == 0 else []:
        print(interpret(name, spec, output, example, args))


# ---- Loading and export


USAGE = """
from peft import PeftModel
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

base = {base!r}
model = PeftModel.from_pretrained(AutoModelForSeq2SeqLM.from_pretrained(base), ".")
tokenizer = AutoTokenizer.from_pretrained(base)
output = model.generate(**tokenizer({source!r}, return_tensors="pt"), max_new_tokens=20)
print(tokenizer.decode(output[0], skip_special_tokens=True))
"""
OUR_USAGE = """
import prompt_t5_ddp  # with common.py, from nano-methods. peft has no decoder prompt

model, tokenizer = prompt_t5_ddp.load(".", model={base!r})
print(tokenizer.decode(model.generate(**tokenizer({source!r}, return_tensors="pt"))[0], skip_special_tokens=True))
"""


def load(
    path: str | Path,
    device: str | torch.device = "cpu",
    trust_remote_code: bool = False,
    model: str | Path | None = None,
) -> tuple[PromptT5, Any]:
    """The model and tokenizer of a run folder (its best weights), a checkpoint or an export.

    `model` is where the base model is now, if it has moved.
    """
    saved = common.read_checkpoint(path, __file__)
    args = build_parser().reopen(saved, path, model, dtype="fp32", trust_remote_code=trust_remote_code)
    prompted = build_model(args)
    common.restore(prompted, saved)
    return prompted.to(device).eval(), common.pretrained_tokenizer(args.model, args, split_special_tokens=True)


def write_adapter(model: PromptT5, base: str, folder: Path) -> None:
    """A stock peft adapter, with the factors multiplied out."""
    from peft import PromptTuningConfig
    from safetensors.torch import save_file

    config = model.lm.config
    adapter = PromptTuningConfig(
        task_type="SEQ_2_SEQ_LM",
        base_model_name_or_path=base,
        num_virtual_tokens=model.args.enc_prompt_tokens,
        num_transformer_submodules=1,
        token_dim=config.d_model,
        num_layers=config.num_layers,
        num_attention_heads=config.num_heads,
    )
    adapter.save_pretrained(str(folder))
    save_file(dict(prompt_embeddings=model.encoder_prompt().detach()), folder / "adapter_model.safetensors")


def export(model: PromptT5, run: common.Run) -> None:
    args = model.args
    if args.dec_prompt_tokens and not args.export:
        return say("no export/: peft has no decoder prompt. Use --export, or prompt_t5_ddp.load() on the run folder")
    base = common.public_name(args.model) if args.export else args.model
    inputs = ["Each input is written out with the names of its fields:", ""]
    for name, spec in find_tasks(args, run.extra).items():
        blank = Row(dict.fromkeys([*spec.fields, *(args.text_fields or [])], "...") | dict(span2_index=0), name)
        source = source_text(name, spec, blank, args)
        inputs.append(f"- `{source}`, answered by {', '.join(class_targets(spec, args)) or 'free text'}")
    usage = (OUR_USAGE if args.dec_prompt_tokens else USAGE).format(base=base, source=source)
    with common.together():
        if common.rank() == 0:
            with run.export() as folder:
                if not args.dec_prompt_tokens:
                    write_adapter(model, base, folder)
                common.write_readme(run, folder, "A soft prompt for T5", "\n".join(inputs), usage)
                if args.export:
                    ours = {name: w for name, w in model.state_dict().items() if not name.startswith("lm.")}
                    common.make_portable(run, folder, ours, "lm.")


# ---- Training


@common.entry_point()
def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    """Returns the scores, or nothing if the command scored nothing."""
    args = parse_args(argv)
    device = common.setup(args)
    run = common.Run(args, __file__)
    scaler = common.precision(args, device, allow_fp16=False)  # T5 overflows in fp16
    tokenizer = common.pretrained_tokenizer(args.model, args, split_special_tokens=True)
    data = {} if args.generate or args.export else load_data(args, tokenizer, run.extra)
    model = build_model(args).to(device)
    run.restore(model)
    if args.generate:
        generate_file(model, tokenizer, args, run.extra)
        return {}
    if args.export:
        export(model, run)
        return {}
    if args.eval_only:
        return run.report(final_results(model, tokenizer, data, run.extra))

    if args.steps < 0:
        args.steps = math.ceil(args.epochs * sum(map(len, data["train"].values())) / common.global_batch(args))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, args.lr, weight_decay=args.weight_decay, fused=True)
    parts = [*data["train"].values(), *data["val"].values()]
    texts = [(example.source, example.target) for examples in parts for example in examples]
    run.start(model, optimizer, scaler, common.digest(texts))
    sampler = Sampler(data["train"], args)
    ddp = common.distribute(model, args)

    batches = fetch(model, sampler, args, run.step + 1)
    for step in run.steps():
        lr = common.learning_rate(args, step)
        for group in optimizer.param_groups:
            group["lr"] = lr

        # The loss is a sum divided by the whole update's count, so each token weighs the same wherever it fell.
        ddp.train()
        (scored,) = common.total(sum(len(batch.targets) for batch in batches))
        loss = torch.zeros((), device=device)
        for micro, batch in enumerate(batches):
            common.seed_dropout(args, step, micro)
            with common.sync_gradients(ddp, micro == len(batches) - 1):
                with common.autocast(args, device):
                    part = ddp(batch) / scored
                scaler.scale(part * common.world()).backward()  # DDP averages over ranks
            loss += part.detach()
        batches = fetch(model, sampler, args, step + 1)  # while the device works

        scaler.unscale_(optimizer)
        grad_norm = common.clip_gradients(weights, args.max_grad_norm)
        finite = bool(grad_norm.isfinite())  # the same on all ranks, and the update's one wait for the device
        if finite:
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        run.count(scored, finite)

        if run.due(args.log_every):
            run.log_training(loss, lr, grad_norm)
        if run.due(args.eval_every):
            run.log_validation(*validate(model, tokenizer, data, run.extra))
        stop = common.interrupted()
        if run.save_due() or stop:
            run.save()
        if stop:
            return run.stopped()

    run.restore_best()
    results = run.report(final_results(model, tokenizer, data, run.extra))
    export(model, run)
    return results


if __name__ == "__main__":
    main()
