import pytest
import torch

from moelm.ablation import ablation
from moelm.evaluate import batch_tokens, evaluate, steering_for
from moelm.moe.steering import at_random
from tests.helpers import random_model


@pytest.mark.parametrize(
    ("words", "n_tokens"),
    [
        ("moe.top_k=2", 2500),  # Several batches.
        ("moe.n_experts=7", 500),  # Copies of the text, whose number does not divide that of the experts.
        ("moe.top_k=1 moe.balance=bias", 100),
        ("moe.router=hash", 100),
    ],
)
def test_each_rise_is_that_of_a_whole_evaluation(data, words, n_tokens):
    model, documents = random_model(*words.split()), list(data.documents("train", n_tokens))
    assert (sum(len(each.ids) for each in documents) > batch_tokens(model)) == (n_tokens == 2500)
    before = evaluate(model, documents, data.tokenizer)
    for layer, found in enumerate(ablation(model, documents, data.tokenizer)):
        trials = [steering_for(model, [(layer, expert)]) for expert in range(model.settings.moe.n_experts)]
        control = {layer: at_random(torch.Generator().manual_seed(layer))}
        for steering, rise in zip([*trials, control], [*found["experts"], found["random"]], strict=True):
            after = evaluate(model, documents, data.tokenizer, steering)
            domains = {name: each["loss"] - before["domains"][name]["loss"] for name, each in after["domains"].items()}
            assert rise["loss"] == pytest.approx(after["loss"] - before["loss"], abs=1e-5)
            assert rise["domains"] == pytest.approx(domains, abs=1e-5)
