import json
import random
from importlib.util import find_spec

import pytest
import torch

from moelm.checkpoint import save_checkpoint
from moelm.config import load_settings
from moelm.model import Transformer
from moelm.train import open_run

SMALL = (
    *("model.d_model=32", "model.n_layers=2", "moe.d_expert=24", "moe.n_experts=4"),
    *("train.seq_len=32", "train.batch_size=8"),
)
needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
# Where the kernels run: on a GPU, or else in Triton's interpreter.
KERNEL_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CPU = torch.device("cpu")


def write_corpus(path, n_documents=200, seed=0):
    """Made-up documents in two domains."""
    pick = random.Random(seed).choice

    def sentence(domain):
        if domain == "sums":
            a, b = pick(range(10)), pick(range(10))
            return f"{a} + {b} = {a + b}"
        return f"The {pick(['cat', 'dog', 'owl'])} {pick(['sees', 'finds'])} a {pick(['café', 'tree', '猫'])}."

    with path.open("w", encoding="utf-8") as file:
        for number in range(n_documents):
            domain = ("tales", "sums")[number % 2]
            text = "\n".join(sentence(domain) for _ in range(pick(range(3, 9))))
            file.write(json.dumps({"text": text, "domain": domain}) + "\n")
    return path


def random_model(*overrides, seed=0):
    """Large random weights, norms included, so that no mistake hides behind a zero or a one."""
    torch.manual_seed(seed)
    model = Transformer(load_settings("nano", [*SMALL, "model.vocab_size=320", *overrides]))
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            tensor.normal_(name.endswith("norm.weight"), 0.05 if name.endswith("selection_bias") else 0.3)
    return model.eval()


def train(data, out, *overrides, stop_at=None, device="cpu", dtype="fp32", **options):
    with open_run("nano", [data], out, [*SMALL, *overrides], device=device, dtype=dtype, **options) as trainer:
        for update in trainer:
            if update.step + 1 == stop_at:
                trainer.stop()
    return trainer


def same_tensors(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def relative_error(result, expected):
    result, expected = result.detach().double(), expected.detach().double()
    return float((result - expected).norm() / expected.norm().clamp(min=1e-30))


def stored_model(folder, tokenizer, *overrides):
    """A checkpoint of `random_model`."""
    model = random_model("model.max_seq_len=64", *overrides)
    save_checkpoint(folder, model.settings, model.state_dict().items(), tokenizer)
    return folder
