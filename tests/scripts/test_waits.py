"""How often an update would make the host wait for a GPU, counted on a CPU."""

import sys
from pathlib import Path

import pytest
import tiny
import torch
from test_loop import after_each_update
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "__array__", "equal"}
SIZED_BY_VALUES = {"nonzero", "masked_select", "unique", "bincount"}


class Waits(TorchFunctionMode):
    """Counts the calls in this repo's code that read a tensor, or whose result's size depends on its values."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        indices = tree_leaves(args[1]) if name in ("__getitem__", "__setitem__") else []
        is_masked = any(torch.is_tensor(index) and index.dtype == torch.bool for index in indices)
        goes_to_host = name == "to" and "cpu" in [arg for arg in args if isinstance(arg, str)]
        if name in READS | SIZED_BY_VALUES or is_masked or goes_to_host:
            frame = sys._getframe(1)
            while "/torch/" in frame.f_code.co_filename and "/optim/" not in frame.f_code.co_filename:
                frame = frame.f_back
            is_ours = Path(frame.f_code.co_filename).stem in [path.stem for path in tiny.ROOT.glob("*.py")]
            is_on_host = frame.f_code.co_qualname == "SparseBlock.forward" or (frame.f_code.co_name, name) == (
                "total",
                "tolist",
            )
            self.count += is_ours and not is_on_host
        return function(*args, **kwargs or {})


def waits_in_an_update(main, command):
    counts, waits = [], Waits()
    with waits, after_each_update(lambda: counts.append(waits.count)):
        main([*command, "--steps", "3", "--log_every", "0"])
    return counts[1] - counts[0]


@pytest.mark.parametrize("script", tiny.SCRIPTS)
def test_an_update_waits_for_the_device_once(script, lab, tmp_path):
    larger = dict(
        rmt_lm=["--max_n_segments 6 --sum_loss --k2 2 --model", lab.model("gpt2", num_hidden_layers=4)],
        moe_sft=["--num_experts 16 --model", lab.model("llama", num_hidden_layers=4)],
    ).get(script, ["--model", lab.model("t5", num_layers=4)])
    for name, flags in dict(small=[], large=[*larger, "--grad_accum 3"]).items():
        assert waits_in_an_update(__import__(script).main, lab.command(script, tmp_path / name, *flags)) == 1


@pytest.mark.parametrize("read", ["loss.cpu()", "loss.tolist()", "loss.item()", "common.total(loss)", "loss.to('cpu')"])
def test_each_way_to_read_a_tensor_is_counted(read, lab, tmp_path):
    line = "        scaler.update()\n"
    hacked = tiny.hack("rmt_lm", tmp_path, (line, f"{line}        {read}\n"))
    assert waits_in_an_update(hacked.main, lab.command("rmt_lm", tmp_path / "run")) == 2
