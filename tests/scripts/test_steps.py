"""The example order, the schedules, dropout, the sparse block and Muon."""

import copy

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import common
import stock_models
from common import learning_rate, order
from stock_models import Dropout, Muon

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)


@seeded
@given(st.integers(1, 300), st.integers(0, 9), st.integers(0, 500), st.integers(1, 500))
def test_order_is_shuffled_epochs_however_it_is_cut(size, seed, start, count):
    whole = order(size, seed, 0, start + count + 2 * size).tolist()
    assert order(size, seed, start, count).tolist() == whole[start : start + count]
    assert sorted(whole[:size]) == sorted(whole[size : 2 * size]) == list(range(size))
    assert size < 9 or whole[:size] != whole[size : 2 * size]


@pytest.mark.parametrize("name", ["linear", "cosine", "cosine_with_restarts", "inverse_sqrt", "constant_with_warmup"])
def test_schedules_equal_transformers(name):
    """Ours count from 1, so that no update has a rate of zero."""
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    theirs = transformers.get_scheduler(name, optimizer, 10, 100).lr_lambdas[0]
    args = common.Args(lr=2.0, warmup=0.1, steps=100, schedule=name)
    expected = [2 * theirs(step if step <= 10 or name == "inverse_sqrt" else step - 1) for step in range(1, 101)]
    assert [learning_rate(args, step) for step in range(1, 101)] == pytest.approx(expected)


def test_dropout_drops_its_share_and_keeps_the_mean():
    model = Dropout(0.2)
    x = torch.ones(100_000, requires_grad=True)
    y = model(x)
    y.sum().backward()
    assert y.unique().tolist() == [0, 1.25] and torch.equal(x.grad, y)
    assert y.mean().item() == pytest.approx(1, abs=0.01) and torch.equal(model.eval()(x), x)


@pytest.mark.parametrize("frozen, shift", [(True, 0.3), (False, 0.3), (False, 0.0)])
def test_the_sparse_block_equals_t5s_own(frozen, shift):
    stock = transformers.models.t5.modeling_t5.T5DenseActDense(transformers.T5Config(d_model=16, d_ff=64))
    torch.manual_seed(0)
    stock.wi.weight.data.normal_(std=0.2)
    stock.dropout = torch.nn.Threshold(0.2, 0.0)  # it drops the same numbers, however they are laid out
    stock.wi.weight.data -= shift  # then most of the ReLU's inputs are below zero
    ours = copy.deepcopy(stock.requires_grad_(not frozen))
    ours.__class__ = stock_models.SparseBlock
    x, found = torch.rand(3, 7, 16, requires_grad=True), []
    x.data[0, :3] -= 0.5
    x.data[1, 2] = 0  # a row with no nonzeros
    for block in (stock, ours):
        y = block(x)
        found.append([y, *torch.autograd.grad(y.square().sum(), [x, *([] if frozen else block.parameters())])])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
    assert ("EmbeddingBag" in str(y.grad_fn.next_functions)) == (shift > 0) and y.any()


@pytest.mark.parametrize("has_bf16", [False, True])
def test_muon_is_torchs_muon_beside_adamw(has_bf16, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict(avx512_bf16=has_bf16))
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(8, 16), (16, 8), (8, 16), (4, 16)]]
    ours, theirs = ([torch.nn.Parameter(matrix.clone()) for matrix in start] for _ in range(2))
    optimizers = [
        Muon([dict(params=ours[:3], muon=True), dict(params=ours[3:])], 0.1, (0.9, 0.99), 0.2),
        torch.optim.Muon(theirs[:3], 0.1, 0.2, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[3:], 0.1, (0.9, 0.99), weight_decay=0.2),
    ]
    for _ in range(3):
        for i, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            one.grad = torch.randn_like(one) * 10**i  # each matrix must be normalised by itself
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=5e-3)  # theirs rounds to bf16
    assert (ours[0] - start[0]).abs().max() > 0.1


def test_warmup_stable_decay_falls_over_the_last_30_percent():
    args = common.Args(lr=1.0, warmup=10, steps=110, schedule="warmup_stable_decay")
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    (factor,) = transformers.get_wsd_schedule(optimizer, 10, 30, 110, decay_type="linear").lr_lambdas
    ours = [learning_rate(args, step) for step in range(11, 111)]
    assert ours == pytest.approx([factor(done) for done in range(10, 110)])
