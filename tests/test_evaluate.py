import json
import math

import pytest
import torch
from torch.nn import functional as F

import moelm


def test_loss_and_bits_per_byte_equal_a_plain_computation(run, tmp_path):
    lm = moelm.load(run, "cpu")
    texts = {"short": "猫", "long": "The cat sees a café. " * 40, "exact": "~" * 63, "over": "~" * 64}
    (tmp_path / "a.json").write_text(json.dumps([{"text": text, "domain": name} for name, text in texts.items()]))
    result = lm.evaluate(tmp_path / "a.json")

    nats = {}
    for name, text in texts.items():
        ids = torch.tensor([lm.tokenizer.end_of_text, *lm.tokenizer.encode(text), lm.tokenizer.end_of_text])
        logits = torch.cat([lm.model(window[None])[0][0] for window in ids[:-1].split(64)])
        nats[name] = F.cross_entropy(logits, ids[1:], reduction="sum").item()
        bits = nats[name] / math.log(2) / len(text.encode())
        expected = {"loss": nats[name] / (len(ids) - 1), "bits_per_byte": bits, "tokens": len(ids) - 1}
        assert result["domains"][name] == pytest.approx(expected, rel=1e-5)
    assert result["loss"] * result["tokens"] == pytest.approx(sum(nats.values()), rel=1e-5)
