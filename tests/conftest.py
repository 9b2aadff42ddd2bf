"""Tiny models and data, made afresh for each test session."""

import gc
import os
import platform
import shutil
import subprocess
from importlib import metadata

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

import pytest
import tiny
import torch

import common

torch.set_num_threads(1)  # tiny models gain nothing from more, and workers share the cores


def pytest_collection_modifyitems(items):
    gc.freeze()  # or each full collection would go through all of the libraries' objects
    for item in items:
        if "cuda" in item.keywords and item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no GPU"))


def pytest_terminal_summary(terminalreporter):
    """What a bug report needs."""
    names = ["torch", "transformers", "peft", "datasets", "bitsandbytes", "causal-conv1d", "flash-attn", "kernels"]
    found = [f"{one.name} {one.version}" for name in names for one in metadata.distributions(name=name)]
    terminalreporter.write_line(
        f"nano-methods {common.VERSION}, Python {platform.python_version()}, {', '.join(found)}"
    )
    cards = "no nvidia-smi"
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,memory.total,compute_cap,driver_version", "--format=csv"]
        cards = subprocess.run(query, capture_output=True, text=True).stdout
    terminalreporter.write_line(f"CUDA {torch.version.cuda}, {torch.cuda.device_count()} card(s); {cards}")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path_factory, monkeypatch):
    """So that a command with no --out neither reads nor writes a real run."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    common.WARNED.clear()


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    return tiny.Lab(tmp_path_factory.mktemp("lab"))


@pytest.fixture
def hub():
    """Checks that a pretrained model can be had. CI must have it; elsewhere the test skips."""

    def need(name):
        from huggingface_hub import snapshot_download

        try:
            snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"], etag_timeout=10)
        except Exception as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"can't reach {name}: {type(error).__name__}")
        return name

    return need
