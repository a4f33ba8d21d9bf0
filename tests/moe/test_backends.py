"""The fast backends against the loop: the output and every gradient."""

from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moelm import MoE
from tests.helpers import CPU, KERNEL_DEVICE, needs_triton, relative_error

FAST = ["portable", pytest.param("triton", marks=needs_triton)]
TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    """The kernels run without their trial, which has its own tests."""
    monkeypatch.setattr("moelm.moe.check._trial", lambda *problem: "")


@contextmanager
def poisoned_memory():
    """In this mode torch fills every uninitialised tensor with NaN, or the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def results(layer, x, dy, mask=None, dtype=torch.float32):
    with torch.autocast(x.device.type, dtype, dtype != torch.float32):
        y, routing = layer(x, mask)
    return routing, [y, *torch.autograd.grad(y, [x, *layer.parameters()], dy.to(y.dtype))]


def compare(backend, n_tokens, *shape, dtype=torch.float32, skew=0, masked=False, **options):
    """The backend's routing and results, having checked them against the loop's in fp32."""
    torch.manual_seed(n_tokens)
    with KERNEL_DEVICE if backend == "triton" else CPU:
        layer = MoE(*shape, backend="loop", **options)
        x, dy = torch.randn(n_tokens, layer.d_model), torch.randn(n_tokens, layer.d_out)
        x[:, 0], layer.router.data[:, 0] = 1, skew * torch.arange(layer.n_experts) / layer.n_experts
        mask = torch.rand(n_tokens) < 0.7 if masked else None
    _, expected = results(layer, x.requires_grad_(), dy, mask)
    layer.backend = backend
    with poisoned_memory():
        routing, found = results(layer, x, dy, mask, dtype)
        with torch.no_grad(), torch.autocast(x.device.type, dtype, dtype != torch.float32):
            assert torch.equal(layer(x, mask)[0], found[0])
    for name, result, reference in zip(["y", "x", *dict(layer.named_parameters())], found, expected, strict=True):
        assert relative_error(result, reference) < TOLERANCE[dtype] or (result - reference).abs().max() < 1e-6, name
    return routing, found


@pytest.mark.parametrize("backend", FAST)
@settings(max_examples=20)
@given(
    n_tokens=st.sampled_from([1, 7, 33, 150]),
    d_model=st.sampled_from([2, 17, 64, 70]),
    d_expert=st.sampled_from([1, 32, 45, 170]),
    n_experts=st.integers(1, 7),
    top_k=st.integers(1, 3),
    factor=st.sampled_from([None, 0.3, 1.25]),
    skew=st.sampled_from([0, 8]),
    masked=st.booleans(),
)
def test_odd_sizes(backend, n_tokens, d_model, d_expert, n_experts, top_k, factor, skew, masked):
    compare(backend, n_tokens, d_model, d_expert, n_experts, min(top_k, n_experts), factor, skew=skew, masked=masked)


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_overflow_and_empty_experts_in_each_precision(backend, dtype):
    if (backend, dtype, KERNEL_DEVICE) == ("triton", torch.bfloat16, CPU):
        pytest.skip("Triton's interpreter has no bf16")
    routing, (*_, d_gate_up, d_down) = compare(backend, 400, 72, 170, 5, 2, 1.5, dtype=dtype, skew=12)
    empty = routing.demand == 0
    assert routing.dropped_share() > 0
    assert empty.any()
    assert not d_gate_up[empty].any()
    assert not d_down[empty].any()
    assert d_gate_up.dtype == torch.float32


@needs_triton
@pytest.mark.parametrize(("kib", "multiprocessors"), [(99, 1), (163, 108), (227, 132)])
def test_every_card_s_tiles(monkeypatch, kib, multiprocessors):
    from moelm.kernels import tiles

    if kib * 1024 > tiles.card(KERNEL_DEVICE).shared_memory and KERNEL_DEVICE != CPU:
        pytest.skip("this card has less shared memory")
    monkeypatch.setattr(tiles, "card", lambda device: tiles.Card(kib * 1024, multiprocessors))
    compare("triton", 300, 256, 128, 3, 2, None, dtype=torch.float16)


@pytest.mark.parametrize("factor", [None, 0.5])
def test_one_expert_as_a_plain_mlp(factor):
    assert MoE(8, 8, 1, 1).choose_backend(CPU, torch.float32).name == "dense"
    compare("auto", 20, 16, 24, 1, 1, factor, masked=True)


@pytest.mark.parametrize("backend", FAST)
def test_it_compiles_as_one_graph(backend):
    torch.compiler.reset()
    with KERNEL_DEVICE if backend == "triton" else CPU:
        layer, (x, dy) = MoE(16, 24, 4, 2, 1.0, backend), torch.randn(2, 40, 16)
    _, expected = results(layer, x.requires_grad_(), dy)
    layer.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(layer, x, dy)[1], expected)


@needs_triton
def test_the_triton_path_reads_no_value_on_the_host(monkeypatch):
    """Meta tensors have no values, so any attempt to read one fails."""
    from moelm.kernels import products, tiles
    from moelm.moe import grouped
    from moelm.moe.routing import route

    launches = []
    monkeypatch.setattr(type(products.combine), "run", lambda kernel, *args, grid, **options: launches.append(grid))
    monkeypatch.setattr(tiles, "card", lambda device: tiles.Card(99 * 1024, 80))
    with torch.device("meta"):
        x, gate_up, down = torch.empty(300, 16), torch.empty(4, 48, 16), torch.empty(4, 16, 24)
        mask = torch.empty(300, dtype=torch.bool)
        routing = route(torch.empty(300, 4), 2, 1.25, mask, backup=True, choose=grouped.choose_in_triton)
    inputs = [x, routing.weights, gate_up, down]
    y, *saved = grouped._forward(inputs, [routing.experts, routing.places, routing.kept, routing.filled], "triton")
    grouped._module("triton").backward(y, *inputs, *saved, 64, torch.float32)
    assert len(launches) == 11


@needs_triton
@pytest.mark.parametrize(("n_tokens", "n_experts", "top_k"), [(1, 1, 1), (700, 5, 3), (300, 64, 8), (20, 1024, 2)])
def test_the_routing_kernels_equal_torch_s_operations(n_tokens, n_experts, top_k):
    from moelm.kernels import routing as kernels
    from moelm.moe import portable
    from moelm.moe.routing import route

    with KERNEL_DEVICE:
        scores, mask = torch.randn(n_tokens, n_experts), torch.rand(n_tokens) < 0.8
    found, expected = (route(scores, top_k, 1.0, mask, **options) for options in ({"choose": kernels.choose}, {}))
    for name in ("experts", "kept", "demand", "filled"):
        assert torch.equal(getattr(found, name), getattr(expected, name)), name
    decisions = ([each.contiguous() for each in (r.experts, r.places, r.kept, r.filled)] for r in (found, expected))
    layouts = [module.dispatch(*each, 9000, 16) for module, each in zip((kernels, portable), decisions, strict=True)]
    torch.testing.assert_close(*layouts)
    assert kernels.choose(scores * torch.nan, mask, top_k)[0].tolist() == [list(range(top_k))] * n_tokens


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize(
    "options",
    [
        {"activation": "gelu", "d_out": 9},
        {"d_out": 70, "d_shared": 11, "scoring": "sigmoid"},
        {"overflow": "backup", "renormalize": False, "balance": "bias"},
    ],
    ids=str,
)
def test_variants(backend, options):
    compare(backend, 150, 20, 45, 6, 2, 1.0, skew=2, masked=True, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(768, 1536, 8, 2), (768, 384, 64, 8), (1000, 170, 5, 3)])
def test_real_sizes_on_a_gpu(shape):
    compare("triton", 8192, *shape, 1.25, dtype=torch.bfloat16, skew=1)


@pytest.mark.gpu
def test_a_gpu_is_never_waited_for():
    with KERNEL_DEVICE:
        layer, (x, dy) = MoE(256, 512, backend="triton"), torch.randn(2, 1024, 256)
    results(layer, x.requires_grad_(), dy, dtype=torch.bfloat16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        _, found = results(layer, x, dy, dtype=torch.bfloat16)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.isfinite().all() for result in found)
