import pytest
import torch

import moelm
from moelm import MoelmError, surgery
from moelm.evaluate import evaluate
from moelm.model import Transformer
from tests.helpers import random_model

TOKENS = torch.randint(300, (3, 30), generator=torch.Generator().manual_seed(0))


def built(settings, weights):
    model = Transformer(settings).eval()
    model.load_state_dict(weights)
    return model


@pytest.mark.parametrize(
    "words",
    [
        "",
        "moe.top_k=1",
        "moe.scoring=sigmoid moe.renormalize=false moe.d_shared=5",
        "moe.balance=bias moe.activation=gelu",
    ],
)
@pytest.mark.parametrize("copies", [2, 3])
def test_growing_with_top_k_in_step_keeps_the_outputs_and_gives_copies_that_differ(words, copies):
    model = random_model(*words.split())
    grown = built(*surgery.grow(model, 4 * copies, copies * model.settings.moe.top_k, [], None))
    torch.testing.assert_close(grown(TOKENS)[0], model(TOKENS)[0], rtol=0, atol=1e-4)
    grown(TOKENS)[0].square().sum().backward()
    assert all(not torch.allclose(*layer.router.grad[:2]) for layer in grown.moe_layers)


def test_growing_with_top_k_kept_costs_little_and_divides_the_tokens(run, corpus):
    lm = moelm.load(run, "cpu")
    documents = list(lm.documents([corpus]))[:60]
    grown = built(*surgery.grow(lm.model, 8, None, documents, lm.tokenizer))
    before, after = (evaluate(model, documents, lm.tokenizer)["loss"] for model in (lm.model, grown))
    assert after == pytest.approx(before, abs=0.02)
    tokens = torch.tensor([token for document in documents for token in document.ids.tolist()][:1920]).view(-1, 32)
    for routing in grown(tokens)[1]:
        # Plain copies of the router's rows would give 1. From one toy model to another it ranges up to 0.27.
        assert (routing.experts[:, 0] // 2 == routing.experts[:, 1] // 2).float().mean() < 0.4
        assert 0.25 < routing.load()[::2].sum() < 0.75


def test_upcycling_keeps_the_outputs_and_uses_every_expert(data):
    dense = random_model("moe.n_experts=1")
    logits, routings = built(*surgery.upcycle(dense, 6, None, list(data.documents("val")), data.tokenizer))(TOKENS)
    torch.testing.assert_close(logits, dense(TOKENS)[0], rtol=0, atol=1e-4)
    assert all(routing.demand.all() for routing in routings)


def test_pruning_removes_experts_that_are_never_chosen_at_no_cost(data):
    model, documents = random_model("moe.balance=bias"), list(data.documents("val"))
    model.moe_layers[0].selection_bias[1] = model.moe_layers[1].selection_bias[3] = -5
    targets = torch.randint(300, (1, 32))
    # Text that the model likes, so that the experts in use have a cost.
    for position in range(1, 32):
        targets[0, position] = model(torch.cat([targets.new_zeros(1, 1), targets[:, :position]], 1))[0][
            0, -1, :300
        ].argmax()
    documents = [documents[0]._replace(ids=targets[0].numpy())]
    pruned = built(*surgery.prune(model, 3, None, documents, data.tokenizer))
    assert [layer.selection_bias.min() > -1 for layer in pruned.moe_layers] == [True, True]
    assert torch.equal(pruned.moe_layers[0].down, model.moe_layers[0].down[[0, 2, 3]])


@pytest.mark.parametrize(
    ("word", "operate", "cause"),
    [
        ("moe.n_experts=4", lambda model: surgery.upcycle(model, 8, None, [], None), "use grow"),
        ("moe.n_experts=1", lambda model: surgery.upcycle(model, 8, 1, [], None), "stays raw"),
        ("moe.n_experts=1", lambda model: surgery.grow(model, 8, None, [], None), "use upcycle"),
        ("moe.router=hash", lambda model: surgery.grow(model, 8, 4, [], None), "hash routing"),
        ("moe.n_experts=4", lambda model: surgery.prune(model, 4, None, [], None), "from 1 to 3"),
    ],
)
def test_what_makes_no_sense_is_refused(word, operate, cause):
    with pytest.raises(MoelmError, match=cause):
        operate(random_model(word))
