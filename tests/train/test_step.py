import numpy as np
import pytest
import torch

from moelm.train.step import TrainStep
from tests.helpers import KERNEL_DEVICE, needs_triton, random_model, relative_error

BATCH = np.random.default_rng(0).integers(320, size=(8, 33))


def gradients(batch, *overrides, dtype=torch.float32, device="cpu"):
    model = random_model(f"train.batch_size={len(batch)}", *overrides).to(device).train()
    step = TrainStep(model, dtype)
    step.optimizer.step = lambda: torch.ones((), device=device)
    step(batch, 1.0)
    return torch.cat([p.grad.flatten() for p in model.parameters()]) / step.optimizer.state["loss_scale"], step


@pytest.mark.parametrize("repeats", [2, 4])
def test_a_micro_batch_repeated_gives_the_same_gradient_and_metrics(repeats):
    once, single = gradients(BATCH, "moe.aux_loss_weight=1")
    repeated, several = gradients(np.tile(BATCH, (repeats, 1)), "moe.aux_loss_weight=1", "train.micro_batch_size=8")
    assert relative_error(repeated, once) < 1e-6
    first, second = single.take_metrics(), several.take_metrics()
    assert first.pop("load") == second.pop("load")
    assert first == pytest.approx(second)


def test_the_step_s_gradient_is_that_of_the_plain_formula():
    found, step = gradients(BATCH, "moe.aux_loss_weight=0.5", "moe.z_loss_weight=0.25")
    tokens = torch.from_numpy(BATCH)
    logits, routings = step.model(tokens[:, :-1])
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    total = loss + sum(0.5 * routing.balance_loss() + 0.25 * routing.z_loss() for routing in routings) / 2
    expected = torch.cat([each.flatten() for each in torch.autograd.grad(total, list(step.model.parameters()))])
    assert relative_error(found, expected) < 1e-5
    assert step.take_metrics()["loss"] == pytest.approx(loss.item())


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.2), (torch.float16, 0.03)], ids=str)
def test_mixed_precision_gives_fp32_gradients_near_the_exact_ones(dtype, tolerance):
    """Every token uses every expert, so that rounding cannot change the routing."""
    found, _ = gradients(BATCH, "moe.top_k=4", dtype=dtype)
    assert found.dtype == torch.float32
    assert 1e-5 < relative_error(found, gradients(BATCH, "moe.top_k=4")[0]) < tolerance


@pytest.mark.parametrize("word", ["moe.noise=0", "moe.noise=1"])
def test_recomputing_activations_changes_no_gradient_or_count(word):
    (kept, first), (recomputed, second) = (
        gradients(BATCH, word, f"train.recompute={each}") for each in ("false", "true")
    )
    assert torch.equal(kept, recomputed)
    assert first.take_metrics() == second.take_metrics()


@needs_triton
def test_the_model_s_gradient_through_the_kernels():
    found, step = gradients(BATCH, "moe.backend=triton", "train.cuda_graph=false", device=KERNEL_DEVICE)
    assert step.backend.name == "triton"
    assert relative_error(found.cpu(), gradients(BATCH, "moe.backend=loop")[0]) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_the_compiled_graph_trains_as_the_plain_loop_does(data, optimizer):
    batches, curves = data.batches(8, 32, 0), []
    for mode in (["train.compile=true"], ["moe.backend=loop"]):
        model = random_model(f"train.optimizer={optimizer}", "train.micro_batch_size=4", *mode).cuda().train()
        step, curve = TrainStep(model, torch.bfloat16), []
        assert step.graphed == step.compiled == (not curves)
        for number in range(12):
            step(batches[number], 0.5 * (number % 3))
            curve.append(step.take_metrics()["loss"])
        curves.append(curve)
    assert curves[0] == pytest.approx(curves[1], rel=0.03)
