from copy import deepcopy

import pytest
import torch

from moelm.train.muon import orthogonalize
from moelm.train.optimizer import Optimizer
from moelm.train.recipe import learning_rates, role
from tests.helpers import random_model, relative_error, same_tensors


def give_gradients(model, scale=1.0):
    for parameter in model.parameters():
        parameter.grad = scale * torch.randn_like(parameter)


@pytest.mark.parametrize("shape", [(3, 16, 64), (3, 64, 16), (2, 24, 24), (2, 1, 9)])
def test_orthogonalizing_applies_the_polynomial_to_each_matrix_s_singular_values(shape):
    matrices = torch.randn(shape) * torch.logspace(0, -4, shape[2])
    matrices[0] *= 1e-4
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    assert relative_error(orthogonalize(matrices, torch.float32), left * values[:, None] @ right) < 2e-3
    assert not orthogonalize(torch.zeros(shape), torch.float32).any()


@pytest.mark.parametrize("kind", ["muon", "adamw"])
def test_steps_equal_those_of_torch_s_optimizers_and_clipping(kind):
    model = random_model(f"train.optimizer={kind}")
    optimizer, start, rates = Optimizer(model, torch.float32), deepcopy(model), learning_rates(model.settings)
    optimizer.lr_factor.fill_(0.5)
    copies, references = {}, []
    for name, parameter in model.named_parameters():
        copies[name] = [part.detach().clone() for part in (parameter if parameter.ndim == 3 else [parameter])]
        options = {"lr": 0.5 * rates[role(name)], "weight_decay": 0.05 * (role(name) == "matrix")}
        if kind == "muon" and role(name) == "matrix":
            references.append(torch.optim.Muon(copies[name], **options))
        else:
            references.append(torch.optim.AdamW(copies[name], betas=(0.9, 0.95), eps=1e-10, **options))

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
        # torch's Muon orthogonalizes in bf16.
        tolerance = 0.05 if kind == "muon" and role(name) == "matrix" else 1e-3
        assert relative_error(parameter - before, torch.stack(copies[name]).view_as(before) - before) < tolerance, name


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
