"""GGUF files against the gguf package's reader, and against llama.cpp if its programs are on the PATH."""

import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch

import moelm
from moelm import MoelmError
from moelm.checkpoint import Checkpoint
from moelm.convert.to_gguf import export_gguf
from tests.helpers import relative_error, stored_model

TEXT = "The café  sees 123 猫's\n\n1 + 1 = 2 🦉 ."
EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1")


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 0), ("f16", 1e-3), ("q8_0", 1e-2)])
def test_the_file_holds_the_weights_in_the_type_asked_for(data, tmp_path, dtype, tolerance):
    checkpoint = Checkpoint(stored_model(tmp_path / "c", data.tokenizer))
    export_gguf(checkpoint, tmp_path / "m.gguf", dtype)
    reader, weights = gguf.GGUFReader(tmp_path / "m.gguf"), dict(checkpoint.weights())
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    up = tensors["blk.1.ffn_up_exps.weight"]
    assert (len(tensors), up.tensor_type.name) == (23, dtype.upper())
    found = torch.tensor(gguf.dequantize(up.data, up.tensor_type))
    assert relative_error(found, weights["blocks.1.moe.gate_up"][:, 24:]) <= tolerance
    assert tensors["blk.0.ffn_gate_inp.weight"].tensor_type.name == "F32"
    assert len(reader.fields["tokenizer.ggml.tokens"].contents()) == 320


def test_a_model_that_llama_cpp_would_run_wrongly_is_refused(data, tmp_path):
    with pytest.raises(MoelmError, match=r"moe\.activation=gelu"):
        export_gguf(
            Checkpoint(stored_model(tmp_path / "c", data.tokenizer, "moe.activation=gelu")), tmp_path / "m.gguf"
        )


@pytest.mark.skipif(not shutil.which("llama-debug"), reason="needs llama.cpp")
@pytest.mark.parametrize(
    ("words", "dtype", "tolerance"),
    [
        ("model.head_width=12 moe.top_k=3", "f32", 1e-4),
        ("moe.n_experts=1 model.tie_embeddings=true", "f32", 1e-4),
        ("moe.top_k=4", "f16", 0.05),
        ("moe.top_k=4 moe.d_expert=32", "q8_0", 0.6),
    ],
)
def test_llama_cpp_gives_our_tokens_and_logits(data, tmp_path, words, dtype, tolerance):
    lm = moelm.load(stored_model(tmp_path / "c", data.tokenizer, "model.rope_theta=321.0", *words.split()), "cpu")
    export_gguf(lm.checkpoint, tmp_path / "m.gguf", dtype)

    def llama(program, *options):
        command = [f"llama-{program}", "-m", "m.gguf", *options]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout

    assert [json.loads(llama("tokenize", "--ids", "-p", TEXT))] == lm.tokenizer.encode_prompts([TEXT])
    for text in (TEXT[:3], TEXT):
        # Its warm-up uses every expert, and a prompt of the same two tokens would use that graph again.
        llama("debug", "-p", text, *EXACT, "--no-warmup", "--save-logits")
        found = np.fromfile(next(path for path in tmp_path.glob("data/*.bin") if "tokens" not in path.name), np.float32)
        expected = lm.model(torch.tensor(lm.tokenizer.encode_prompts([text])))[0][0, -1]
        torch.testing.assert_close(torch.from_numpy(found), expected, rtol=0, atol=tolerance)
