import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import moelm
from moelm import MoelmError
from moelm.checkpoint import Checkpoint


@pytest.fixture
def folder(run, tmp_path):
    return Path(shutil.copytree(Checkpoint(run).folder, tmp_path / "moved"))


def test_a_moved_checkpoint_needs_nothing_else(run, folder):
    (folder / "optimizer.safetensors").unlink()
    assert moelm.load(folder).generate("The", seed=0) == moelm.load(run).generate("The", seed=0)
    assert str(run.parents[1]) not in (folder / "config.json").read_text()


def test_a_16_bit_model_keeps_its_routers_in_fp32(run, data):
    lm = moelm.load(run, dtype="bf16")
    assert {name.split(".")[-1] for name, p in lm.model.named_parameters() if p.dtype != torch.bfloat16} == {"router"}
    assert lm.evaluate(data.folder)["loss"] == pytest.approx(moelm.load(run).evaluate(data.folder)["loss"], rel=0.02)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop("blocks.1.moe.down"), "lacks the tensor blocks.1.moe.down"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "unknown tensor extra"),
        (lambda tensors: tensors.update({"norm.weight": torch.ones(3)}), r"norm.weight has the shape \(3,\)"),
    ],
)
def test_a_wrong_tensor_is_named(run, folder, change, cause):
    tensors = load_file(Checkpoint(run).folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(MoelmError, match=cause):
        moelm.load(folder)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_truncated_file_is_named(folder, file):
    (folder / file).write_bytes((folder / file).read_bytes()[:-100])
    with pytest.raises(MoelmError, match=file.split(".")[0]):
        moelm.load(folder)


@pytest.mark.parametrize(
    ("change", "cause"), [({"format_version": 2}, "upgrade moelm"), ({"settings": {"moe.topk": 1}}, "moe.topk")]
)
def test_a_config_that_is_not_understood_is_refused(folder, change, cause):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    with pytest.raises(MoelmError, match=cause):
        moelm.load(folder)
