"""Finding the files of each split, in the layouts that data is published in."""

import bz2
import gzip
import lzma
from collections import Counter

import pyarrow
import pytest
import tiny

import common
from readers import divide, holds_rows, list_splits, read_rows

PACKERS = dict(gz=gzip.compress, bz2=bz2.compress, xz=lzma.compress)
PACKERS["zst"] = lambda content: pyarrow.compress(content, "zstd", asbytes=True)


def lay_out(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("red dog\n")
    return folder


def found(data, folder):
    splits = list_splits(str(data))
    return {s: " ".join(str(file.relative_to(folder)) for file in splits[s]) for s in splits}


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
        ("data.csv test.csv", dict(train="data.csv", test="test.csv"), ""),
    ],
)
def test_layouts(files, expected, left, tmp_path, capsys):
    folder = lay_out(tmp_path / "a [copy]", files)
    assert found(folder, folder) == expected
    assert capsys.readouterr().err == (f"{folder}: left out {left}\n" if left else "")


@pytest.mark.parametrize(
    "files, message",
    [
        ("cola/train-0.txt sst2/train-0.txt", "several train splits"),
        ("train_sft-0.txt train_gen-0.txt", "several train splits"),
        ("train.txt train.txt.gz", "train.txt twice"),
        ("train/a.de train/a.en", "several kinds"),
        ("README.md", "no train"),
        ("emma.txt night_train.txt", "is night_train.txt a split of its own, or a file like emma.txt"),
        ("emma.txt the_acid_test.txt", "is the_acid_test.txt a split of its own"),
        ("train-0-of-3.txt train-2-of-3.txt", "only 2 of its 3 shards"),
        ("night_train.txt a_test_of_love.txt orchard.txt", "a split of its own"),
    ],
)
def test_an_ambiguous_folder_is_refused(files, message, tmp_path):
    with pytest.raises(common.UserError, match=message):
        list_splits(str(lay_out(tmp_path, files)))


@pytest.mark.parametrize(
    "files, pattern", [("train.txt valid.txt test.txt", "*.txt"), ("train/a.txt dev/a.txt", "*/*")]
)
def test_a_glob_over_several_splits_is_read_as_the_folder(files, pattern, tmp_path):
    assert found(lay_out(tmp_path, files) / pattern, tmp_path) == found(tmp_path, tmp_path)


def test_a_glob_may_choose_shards_but_none_may_be_missing(tmp_path):
    lay_out(tmp_path, "train-0-of-3.txt train-1-of-3.txt train-2-of-3.txt")
    assert found(tmp_path / "train-[02]*", tmp_path) == dict(train="train-0-of-3.txt train-2-of-3.txt")
    (tmp_path / "train-1-of-3.txt").unlink()
    with pytest.raises(common.UserError, match="only 2 of its 3 shards"):
        found(tmp_path / "*", tmp_path)


def test_a_hold_out_has_its_share_and_keeps_equal_inputs_together():
    keys = ["same"] * 300 + [str(i // 2) for i in range(200)]
    for seed in range(30):
        places = divide(dict(train=keys), {}, seed)
        assert 20 <= places.count("val") <= 30 and len(set(zip(keys, places, strict=True))) == len(set(keys))


def test_a_hold_out_has_each_classs_share():
    classes = ["red"] * 200 + ["dog"] * 30 + ["sun"] * 10 + ["map"]
    places = divide(dict(train=[*map(str, range(241))]), {}, 0, 0.1, classes)
    held = Counter(name for name, place in zip(classes, places, strict=True) if place == "val")
    assert held == dict(red=20, dog=3, sun=1)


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


def test_our_runs_and_caches_inside_the_data_are_not_data(lab, tmp_path):
    lay_out(tmp_path, "a.txt b.txt")
    lab.run("rmt_lm", tmp_path / "run", "--steps 1 --cache_dir", tmp_path / "tokens")
    assert found(tmp_path, tmp_path) == dict(train="a.txt b.txt")


def test_a_hub_split_is_chosen_and_only_needed_columns_are_loaded(monkeypatch, capsys):
    import datasets

    hub = {name: datasets.Dataset.from_dict(dict(text=[name], tokens=[[1, 2]])) for name in ("train_sft", "train_gen")}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, split=None: hub[split] if split else hub)
    with pytest.raises(common.UserError, match="owner/name::SPLIT"):
        list_splits("owner/name")
    source = list_splits("owner/name::train_gen")["train"]
    assert list(read_rows(source, ["text"], only=True)) == [dict(text="train_gen")]
    assert "left out the columns tokens" in capsys.readouterr().err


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
