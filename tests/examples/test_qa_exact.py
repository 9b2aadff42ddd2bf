"""Writes that are exactly nothing, reading one text in batches, and what the tiny recipe trains them with."""

import random
import tracemalloc

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_qa_questions import load, write_task

import common
import rmt_lm
import rmt_qa

EXACT = "--memory associative --exact_writes --key_width 4 --input_size 12 --overlap 2"
S = 8
FACT = 300  # the token at which `gated_by_a_token` writes


@pytest.mark.parametrize("bias, beta", [(-2.4, 0.0), (0.0, 0.45), (30.0, 1.0)])
def test_the_gate_is_the_stretched_sigmoid_and_a_shut_one_writes_nothing(bias, beta):
    association = tiny.shake(rmt_qa.Association(8, common.Args(key_width=2, exact_writes=True)))
    association.strength.weight.data.zero_()
    association.strength.bias.data.fill_(bias)
    m = torch.randn(1, 1, 8)
    key, value = association.phi(association.key(m))[0, 0], association.value(m)[0, 0]
    state = association.write(torch.zeros(1, 12, 9), m)[0]
    torch.testing.assert_close(state[:, :-1], beta * torch.outer(key, value))
    assert torch.equal(state[:, -1], key * (beta > 0)) and key.any()
    full = torch.rand(1, 12, 9)
    assert torch.equal(association.write(full, m), full) == (beta == 0)


@pytest.fixture
def gated_by_a_token(lab, tmp_path):
    """A model whose gates are open just in segments that hold FACT, and the size of each batch that it runs."""
    model = load(lab, tmp_path, EXACT, "--model", lab.model("llama"))[0].eval()
    sizes, texts, segment = [], [], model.segment

    def noting(state, text, *rest, **more):
        sizes.append(len(text))
        texts.append(text)
        return segment(state, text, *rest, **more)

    def gate(module, inputs, strength):
        return torch.where((texts[-1][:, 2:] == FACT).any(1)[:, None, None], strength.abs(), -9.0)

    model.segment = noting
    for association in model.associations:
        association.strength.register_forward_hook(gate)
    return model, sizes


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "writers",
    [[], range(70), [7], [14], [7, 14, 15, 69], range(0, 70, 2)],  # with none before, segments 7 to 14 are a block
    ids=["none", "all", "first of a block", "last of a block", "several", "every other"],
)
def test_batches_give_the_state_of_a_segment_at_a_time(writers, dtype, gated_by_a_token):
    model, sizes = gated_by_a_token
    model.args.dtype = dtype
    tokens = np.random.default_rng(0).integers(5, 200, 70 * S + 3)
    tokens[[i * S + 4 for i in writers]] = FACT
    reader = rmt_qa.read_text(model, tokens.tolist())
    batches = sizes.copy()

    state, padded = model.first_state(1), torch.tensor([[0, 0, *tokens]])
    with torch.no_grad(), common.autocast(model.args, state.device):
        for i in range(70):
            state = model.segment(state, padded[:, i * S : (i + 1) * S + 2], None, np.zeros(1), write=True)[0]
    assert torch.equal(reader.memory, state) and bool(state.any()) == bool(writers)
    assert reader.tokens[0].tolist() == tokens[-5:].tolist()
    if len(writers) == 70:
        assert batches == [1] * 70  # so it is no slower
    elif len(writers) < 5:
        assert batches[:4] == [1, 2, 4, 8] and len(batches) < 20


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text(" \na", max_size=4)))
def test_a_text_in_parts_is_stripped_as_a_whole_one(parts):
    assert "".join(rmt_qa.stripped(parts)) == "".join(parts).strip()


def test_a_files_length_costs_no_memory(lab, tmp_path, monkeypatch):
    out = lab.run("rmt_qa", tmp_path / "run", "--steps 1")
    monkeypatch.setattr(rmt_qa.Reader, "read", lambda reader, tokens: torch.zeros(9))
    monkeypatch.setattr(rmt_lm.cut_text, "__defaults__", (256,))
    peaks = []
    for lines in (500, 5000):
        (tmp_path / "long.txt").write_text((tiny.sentence(random.Random(0), 20, 20) + "\n") * lines)
        args = rmt_qa.parse_args(["--out", out, "--generate", tmp_path / "long.txt", "--question", "red?"])
        model, tokenizer = rmt_qa.load(out)
        monkeypatch.setattr("readers.BLOCK", 4096)
        tracemalloc.start()
        rmt_qa.generate_file(model, tokenizer, args)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_decoys_are_scraps_of_the_record_in_trainings_filler_alone(lab, tmp_path):
    data, filler = write_task(tmp_path)
    plain, scattered = (load(lab, tmp_path, *data, *filler, f"--decoys {rate}")[2] for rate in (0, 0.1))
    changed = 0
    for one, other in zip(plain["train"].sample(20, 0, 8), scattered["train"].sample(20, 0, 8), strict=True):
        book = plain["train"].book.tokens
        of_record = np.concatenate([piece for piece in one.pieces if not np.shares_memory(piece, book)])
        for before, after in zip(one.pieces, other.pieces, strict=True):
            assert np.isin(after[before != after], of_record).all()
            assert np.shares_memory(before, book) or (before == after).all()
            changed += (before != after).sum()
    assert 0.05 < changed / (8 * 100) < 0.4
    for one, other in zip(plain["val"].cover(20), scattered["val"].cover(20), strict=True):
        assert (one.tokens(0, one.length) == other.tokens(0, other.length)).all()


def test_only_a_new_tiny_run_has_exact_writes(lab):
    flags = ["--memory", "associative", "--data", lab.data("rmt_lm")]
    assert rmt_qa.parse_args([*flags, "--model_cfg", "tiny", "--tokenizer", lab.model("llama")]).exact_writes
    assert not rmt_qa.parse_args([*flags, "--model", lab.model("llama")]).exact_writes
    assert not rmt_qa.load(tiny.ROOT / "tests/releases/9a763f3/associative-export")[0].args.exact_writes


def test_a_block_of_segments_is_capped_by_the_size_of_their_states(gated_by_a_token, monkeypatch):
    model, sizes = gated_by_a_token
    monkeypatch.setattr(torch.Tensor, "nbytes", 2**26)
    rmt_qa.read_text(model, [7] * (70 * S))
    assert max(sizes) == 4


def test_a_saved_reader_holds_only_its_last_segment(gated_by_a_token):
    reader = rmt_qa.read_text(gated_by_a_token[0], [7] * (70 * S + 3))
    torch.save([reader.memory, reader.tokens], "story.pt")
    assert torch.load("story.pt")[1].untyped_storage().nbytes() == 5 * 8
