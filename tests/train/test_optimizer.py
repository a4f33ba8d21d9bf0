from copy import deepcopy

import pytest
import torch

from moelm.train.muon import POLYNOMIALS, orthogonalize
from moelm.train.optimizer import Optimizer
from moelm.train.recipe import learning_rates, role
from tests.helpers import random_model, relative_error, same_tensors


def give_gradients(model, scale=1.0):
    for parameter in model.parameters():
        parameter.grad = scale * torch.randn_like(parameter)


def by_svd(matrices):
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = 1.9 * values / values.norm(8, dim=-1, keepdim=True)
    for a, b, c in POLYNOMIALS[values.shape[-1] <= 128 :]:
        values = a * values + b * values**3 + c * values**5
    return left * values[..., None, :] @ right


@pytest.mark.parametrize("shape", [(3, 16, 64), (3, 64, 16), (2, 140, 140), (2, 1, 9)])
def test_orthogonalizing_applies_the_polynomials_to_each_matrix_s_singular_values(shape):
    matrices = torch.randn(shape) * torch.logspace(0, -4, shape[2])
    matrices[0] *= 1e-4
    assert relative_error(orthogonalize(matrices, torch.float32), by_svd(matrices)) < 2e-3
    assert not orthogonalize(torch.zeros(shape), torch.float32).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [48, 160])
def test_singular_values_end_near_one_and_never_blow_up(dtype, width):
    spread = torch.linalg.svdvals(orthogonalize(torch.randn(2, width, 3 * width), dtype).float())
    rank_one = torch.linalg.svdvals(orthogonalize(torch.randn(9, width, 1) * torch.randn(9, 1, width), dtype).float())
    assert spread.min() > 0.7
    assert max(spread.max(), rank_one.max()) < 1.4


class PlainMuon:
    def __init__(self, parts, head, lr, weight_decay):
        self.parts, self.head, self.lr, self.decay = parts, head, lr, weight_decay
        self.momentum = self.variance = 0

    def step(self):
        gradient = torch.stack([part.grad for part in self.parts])
        self.momentum = 0.9 * self.momentum + 0.1 * gradient
        self.variance = 0.95 * self.variance + 0.05 * gradient.square().mean(-1, keepdim=True)
        updates = by_svd((0.1 * gradient + 0.9 * self.momentum) / (self.variance.sqrt() if self.head else 1))
        for part, update in zip(self.parts, updates, strict=True):
            part -= self.lr * (self.decay * part + max(1, part.shape[0] / part.shape[1]) ** 0.5 * update)


@pytest.mark.parametrize("kind", ["muon", "adamw"])
def test_steps_equal_those_of_torch_s_adamw_and_clipping_and_of_a_plain_muon(kind):
    model = random_model(f"train.optimizer={kind}")
    optimizer, start, rates = Optimizer(model, torch.float32), deepcopy(model), learning_rates(model.settings)
    optimizer.lr_factor.fill_(0.5)
    copies, references = {}, []
    for name, parameter in model.named_parameters():
        copies[name] = [part.detach().clone() for part in (parameter if parameter.ndim == 3 else [parameter])]
        options = {"lr": 0.5 * rates[role(name)], "weight_decay": 0.05 * (role(name) == "matrix")}
        if kind == "muon" and role(name) in ("matrix", "head"):
            options["lr"] *= 2 if name.endswith(("down", "out.weight")) else 1
            references.append(PlainMuon(copies[name], role(name) == "head", **options))
        else:
            references.append(torch.optim.AdamW(copies[name], betas=(0.8, 0.95), eps=1e-10, **options))

    for scale in (1.0, 0.001, 0.1):
        give_gradients(model, scale)
        for name, parameter in model.named_parameters():
            for part, gradient in zip(copies[name], parameter.grad.view(-1, *copies[name][0].shape), strict=True):
                part.grad = gradient.clone()
        norm = torch.nn.utils.clip_grad_norm_([part for parts in copies.values() for part in parts], 1.0)
        assert optimizer.step().item() == pytest.approx(norm.item(), rel=1e-5)
        for reference in references:
            reference.step()
    for (name, parameter), before in zip(model.named_parameters(), start.parameters(), strict=True):
        assert relative_error(parameter - before, torch.stack(copies[name]).view_as(before) - before) < 1e-3, name


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("clip", ["1.0", "none"])
def test_a_gradient_that_is_not_finite_changes_only_the_loss_scale(value, clip):
    model = random_model(f"train.grad_clip={clip}")
    optimizer = Optimizer(model, torch.float16)
    give_gradients(model)
    optimizer.step()
    weights, state = deepcopy(model.state_dict()), deepcopy(optimizer.state)
    give_gradients(model)
    model.norm.weight.grad[3] = value
    optimizer.step()
    assert same_tensors(model.state_dict(), weights)
    assert same_tensors(optimizer.state, state | {"loss_scale": state["loss_scale"] / 2, "failures": torch.tensor(1.0)})
