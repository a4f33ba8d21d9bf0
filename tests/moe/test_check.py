import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moelm import MoE, MoelmError
from moelm.moe import check
from tests.helpers import CPU, KERNEL_DEVICE, needs_triton

pytestmark = needs_triton
CUDA = torch.device("cuda")


@pytest.fixture(autouse=True)
def _fresh_trials(monkeypatch):
    """A trial asked for on a GPU runs wherever the kernels can."""
    solve = check._solve
    monkeypatch.setattr(check, "_solve", lambda backend, device, *rest: solve(backend, KERNEL_DEVICE, *rest))
    check._trial.cache_clear()
    yield
    check._trial.cache_clear()


def fail_to_build(forward):
    def broken(*inputs):
        raise RuntimeError("ptxas fatal: unknown target\nand a long log")

    return broken


def scale_one_result(number, factor):
    return lambda run: lambda *inputs: tuple(r * factor if n == number else r for n, r in enumerate(run(*inputs)))


def test_the_default_is_triton_on_a_gpu_and_portable_elsewhere():
    assert MoE(16, 8).choose_backend(CUDA, torch.float16).name == "triton"
    assert MoE(16, 8).choose_backend(CPU, torch.float32).name == "portable"
    assert MoE(16, 8).choose_backend(CUDA, torch.float64).name == "portable"


@pytest.mark.parametrize(
    ("function", "sabotage", "reason"),
    [
        ("forward", fail_to_build, "do not build: ptxas fatal: unknown target$"),
        ("forward", scale_one_result(0, torch.nan), "do not agree.*output"),
        ("backward", scale_one_result(1, 1.1), "do not agree.*router's gradient"),
        ("backward", scale_one_result(3, 0.9), "do not agree.*down's gradient"),
    ],
)
def test_faulty_kernels_give_way_unless_asked_for_by_name(monkeypatch, function, sabotage, reason):
    from moelm.kernels import experts

    monkeypatch.setattr(experts, function, sabotage(getattr(experts, function)))
    choice = MoE(16, 8).choose_backend(CUDA, torch.float32)
    assert choice.name == "portable"
    with pytest.raises(MoelmError, match=reason) as error:
        MoE(16, 8, backend="triton").choose_backend(CUDA, torch.float32)
    assert choice.reason in str(error.value)


@pytest.mark.parametrize("mode", ["inference", "checkpoint", "compile"])
def test_the_trial_passes_inside_the_caller_s_modes_and_draws_no_global_random_numbers(mode):
    with KERNEL_DEVICE:
        layer, x = MoE(16, 8, backend="triton"), torch.randn(5, 16)
    state = torch.get_rng_state()
    if mode == "inference":
        with torch.inference_mode():
            y, _ = layer(x)
    elif mode == "checkpoint":
        y, _ = checkpoint(layer, x, use_reentrant=False)
        y.sum().backward()
    else:
        torch.compiler.reset()
        y, _ = torch.compile(layer, fullgraph=True, backend="eager")(x)
    assert torch.equal(torch.get_rng_state(), state)
    layer.backend = "loop"
    torch.testing.assert_close(y, layer(x)[0])
