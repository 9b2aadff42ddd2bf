"""Finding the files of each split, in the layouts that data is published in."""

import bz2
import gzip
import lzma
import multiprocessing
import time

import pyarrow
import pytest
import tiny

import common
import rmt_lm
import seq2seq_pretrain
from nanokit.paths import files_of
from nanokit.prepare.corpus import build_tokenizer, corpus_tokens, encode_pieces, read_pieces
from nanokit.prepare.parallel import list_sources
from nanokit.read.cache import cached
from nanokit.read.records import holds_rows, read_rows
from nanokit.read.splits import list_splits

PACKERS = dict(gz=gzip.compress, bz2=bz2.compress, xz=lzma.compress)
PACKERS["zst"] = lambda content: pyarrow.compress(content, "zstd", asbytes=True)


def lay_out(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("red dog\n")
    return folder


def found(data, folder):
    splits = list_splits(str(data))
    return {s: " ".join(str(file.relative_to(folder)) for file in files_of(splits[s])) for s in splits}


@pytest.mark.parametrize(
    "files, expected, left",
    [
        ("train-10.txt train-9.txt dev.txt", dict(train="train-9.txt train-10.txt", val="dev.txt"), ""),
        ("train/b.txt train/a.txt test/a.txt", dict(train="train/a.txt train/b.txt", test="test/a.txt"), ""),
        (
            "README.md .gitattributes .git/train.txt data/train-00000-of-00001.txt data/test-00000-of-00001.txt",
            dict(train="data/train-00000-of-00001.txt", test="data/test-00000-of-00001.txt"),
            "",
        ),
        ("b.txt a/c.txt LICENSE", dict(train="a/c.txt b.txt"), ""),
        ("train.txt test_2016.txt test_2017.txt", dict(train="train.txt"), "test_2016.txt, test_2017.txt"),
        ("train_val.csv", dict(train="train_val.csv"), ""),
        ("blood_test_train.csv", dict(train="blood_test_train.csv"), ""),
        ("train.csv train2.csv eval.csv", dict(train="train.csv"), "eval.csv, train2.csv"),
        ("train.txt old/train.txt", dict(train="train.txt"), "old/train.txt"),
    ],
)
def test_layouts(files, expected, left, tmp_path, capsys):
    folder = lay_out(tmp_path / "a [copy]", files)
    assert found(folder, folder) == expected
    assert capsys.readouterr().err == (f"warning: {folder}: left out {left}\n" if left else "")


@pytest.mark.parametrize(
    "files, message",
    [
        ("cola/train-0.txt sst2/train-0.txt", "several train splits"),
        ("train_sft-0.txt train_gen-0.txt", "several train splits"),
        ("train.txt train.txt.gz", "train.txt twice"),
        ("train/a.de train/a.en", "several kinds"),
        ("README.md", "no train"),
    ],
)
def test_an_ambiguous_folder_is_refused(files, message, tmp_path):
    with pytest.raises(common.UserError, match=message):
        list_splits(str(lay_out(tmp_path, files)))


def test_a_glob_and_a_missing_shard(tmp_path, capsys):
    lay_out(tmp_path, "train-0-of-3.txt train-2-of-3.txt")
    assert found(tmp_path / "*.txt", tmp_path) == found(tmp_path, tmp_path)
    assert "only 2 of its 3 shards" in capsys.readouterr().err


def test_a_folder_with_no_train_split_is_refused(lab, tmp_path):
    with pytest.raises(SystemExit, match="no split named train, only val"):
        lab.run("rmt_lm", tmp_path / "run", "--data", lay_out(tmp_path / "data", "valid.txt"))


@pytest.mark.parametrize("script", tiny.SCRIPTS)
def test_sharded_and_compressed_copies_give_the_same_losses_and_a_change_is_noticed(script, lab, tmp_path):
    plain = tiny.write_data(tmp_path / "plain", script, train=12)
    (tmp_path / "packed/data").mkdir(parents=True)
    for file in plain.iterdir():
        lines = file.read_bytes().splitlines(keepends=True)
        for i, (ending, pack) in enumerate(PACKERS.items()):
            shard = tmp_path / f"packed/data/{file.stem}-{i:05}-of-00004{file.suffix}.{ending}"
            shard.write_bytes(pack(b"".join(lines[i * len(lines) // 4 : (i + 1) * len(lines) // 4])))
    a, b = (lab.run(script, tmp_path / f"{name}-run", "--data", tmp_path / name) for name in ("plain", "packed"))
    assert tiny.column(a, "loss") == tiny.column(b, "loss") and tiny.results(a) == tiny.results(b)
    shard.write_bytes(pack(lines[0]))
    with pytest.raises(SystemExit, match="--data or --val_data is not what"):
        lab.run(script, b, "--steps 7 --data", tmp_path / "packed")


def test_each_document_ends_as_a_record_does_and_a_run_inside_is_no_document(lab, tmp_path):
    lay_out(tmp_path, "a.txt b.txt")
    lab.run("rmt_lm", tmp_path / "run", "--steps 1")
    tokenizer = build_tokenizer(rmt_lm.parse_args(lab.command("rmt_lm", tmp_path / "run")))
    pieces = read_pieces(list_splits(str(tmp_path))["train"], tokenizer, "text")
    assert tokenizer.decode(sum(encode_pieces(pieces, tokenizer), [])) == "red dog\n</s>" * 2


def test_translation_sides_in_shards_and_compressed(tmp_path):
    lay_out(tmp_path, "train-0.de train-0.en train-1.de")
    (tmp_path / "train-1.en.gz").write_bytes(gzip.compress(b"sun\n"))
    args, pairs = common.Args(suffixes=["de", "en"]), [("red dog", "red dog"), ("red dog", "sun")]
    for data, expected in {"": pairs, "*.de": pairs, "train-1.en.gz": pairs[1:]}.items():
        source = list_sources(str(tmp_path / data), args.suffixes)["train"]
        assert list(seq2seq_pretrain.read_texts(source, args)) == expected
    (tmp_path / "train-0.en").unlink()
    with pytest.raises(common.UserError, match="train-0.de has only one side"):
        list_sources(str(tmp_path), args.suffixes)


def test_a_hub_split_is_chosen_and_only_needed_columns_are_loaded(monkeypatch, capsys):
    import datasets

    hub = {name: datasets.Dataset.from_dict(dict(text=[name], tokens=[[1, 2]])) for name in ("train_sft", "train_gen")}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, split=None: hub[split] if split else hub)
    with pytest.raises(common.UserError, match="owner/name::SPLIT"):
        list_splits("owner/name")
    source = list_splits("owner/name::train_gen")["train"]
    assert list(read_rows(source, only=["text"])) == [dict(text="train_gen")]
    assert "left out the columns tokens" in capsys.readouterr().err


def test_the_same_bytes_under_another_name_are_another_cache_entry(lab, tmp_path):
    args = rmt_lm.parse_args(lab.command("rmt_lm", tmp_path / "run"))
    tokenizer, texts = build_tokenizer(args), []
    for name in ("a.txt", "a.csv"):
        (tmp_path / name).write_text("text\nred\n")
        texts.append(tokenizer.decode(corpus_tokens(tmp_path / name, tokenizer, args)))
    assert texts == ["<s>text\nred\n", "<s>red</s>"]


def fill_cache(folder, began, pause):
    def content():
        yield b"a" * 100_000
        began.set()
        time.sleep(pause)
        yield b"b" * 100_000

    cached("tokens", content(), common.Args(cache_dir=folder))


def test_two_runs_share_a_cache_though_one_is_killed(tmp_path):
    context = multiprocessing.get_context("fork")
    began = [context.Event(), context.Event()]
    first, second = (context.Process(target=fill_cache, args=(tmp_path, began[i], 60 - 60 * i)) for i in (0, 1))
    first.start()
    began[0].wait(30)
    second.start()
    overlapped = began[1].wait(0.5)
    first.kill()
    second.join(30)
    assert not overlapped
    assert (tmp_path / "tokens").read_bytes() == b"a" * 100_000 + b"b" * 100_000


def test_links_are_followed_and_a_broken_one_is_refused(tmp_path):
    data = lay_out(tmp_path / "data", "valid.txt")
    (data / "train").symlink_to(lay_out(tmp_path / "elsewhere", "a.txt"))
    (tmp_path / "elsewhere" / "circle").symlink_to(data)
    assert found(data, data) == dict(train="train/a.txt", val="valid.txt")
    (data / "test.txt").symlink_to(tmp_path / "gone.txt")
    for place in (data, data / "*.txt"):
        with pytest.raises(common.UserError, match="test.txt is a link to .*gone.txt, which isn't there"):
            found(place, data)


def test_a_licence_among_books_is_named(tmp_path, capsys):
    assert found(lay_out(tmp_path, "a.txt license.txt"), tmp_path) == dict(train="a.txt")
    assert "left out license.txt" in capsys.readouterr().err


@pytest.mark.parametrize("pattern", ["", "*"])
def test_sparks_marker_and_an_empty_shard_are_passed_over(pattern, tmp_path):
    for name, content in {"_SUCCESS": "", "part-00000": "", "part-00001": '{"text": "a"}\n'}.items():
        (tmp_path / name).write_text(content)
    source = list_splits(str(tmp_path / pattern))["train"]
    assert holds_rows(source) and list(read_rows(source, ["text"])) == [dict(text="a")]


def test_advice_on_two_sides_names_the_files(lab, tmp_path):
    data = lay_out(tmp_path / "data", "src-train.txt tgt-train.txt")
    with pytest.raises(SystemExit, match="name a translation's sides train.de and train.en"):
        lab.run("seq2seq_pretrain", tmp_path / "run", "--suffixes src tgt --data", data)


@pytest.mark.parametrize("content, columns", [("good red dog\nbad sun\n", "0 1"), ("label text\ngood red\n", "label")])
def test_a_table_parted_by_spaces_is_named(content, columns, tmp_path):
    (tmp_path / "a.txt").write_text(content)
    with pytest.raises(common.UserError, match="only one column; part the cells by tabs or commas"):
        list(read_rows(tmp_path / "a.txt", columns.split()))
