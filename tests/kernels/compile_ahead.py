"""Compiles every kernel launch of a layer for a GPU that need not be there, and prints their resources as JSON.

    python tests/kernels/compile_ahead.py CAPABILITY DTYPE TOKENS D_MODEL D_EXPERT N_EXPERTS TOP_K
    python tests/kernels/compile_ahead.py CAPABILITY DTYPE PRESET     # a decoding step

It is a program of its own because a process has either Triton's interpreter or its compiler.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from moelm.config import load_settings
from moelm.generate import fused
from moelm.generate.state import State
from moelm.kernels import tiles
from moelm.model import Transformer
from moelm.moe.grouped import choose_in_triton, grouped_experts
from moelm.moe.routing import route

CARDS = {80: tiles.Card(163 * 1024, 108), 89: tiles.Card(99 * 1024, 128), 90: tiles.Card(227 * 1024, 132)}
POINTERS = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32", torch.int32: "*i32"}
POINTERS |= {torch.int64: "*i64", torch.bool: "*u1"}


def resources(kernel, args, kwargs, capability):
    options = {name: kwargs.pop(name) for name in ("num_warps", "num_stages") if name in kwargs}
    values = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    constants = {param.name: values[param.name] for param in kernel.params if param.is_constexpr}
    pointers = {name: POINTERS[value.dtype] for name, value in values.items() if isinstance(value, torch.Tensor)}
    types = {name: "fp32" if isinstance(value, float) else "i32" for name, value in values.items()} | pointers
    signature = {name: "constexpr" if name in constants else types[name] for name in kernel.arg_names}
    aligned = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in pointers}
    source = ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    ptx = compiled.asm["ptx"]
    return {
        "kernel": kernel.__name__,
        "shared": compiled.metadata.shared,
        "shared_limit": CARDS[capability].shared_memory,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": "wgmma" if "wgmma" in ptx else "mma" if "mma.sync" in ptx else None,
        "pipelined": "cp.async" in ptx,
    }


def layer(dtype, n_tokens, d_model, d_expert, n_experts, top_k):
    x = torch.empty(n_tokens, d_model, dtype=dtype, requires_grad=True)
    gate_up, down = torch.empty(n_experts, 2 * d_expert, d_model), torch.empty(n_experts, d_model, d_expert)
    scores = torch.randn(n_tokens, n_experts)
    choose_in_triton(scores, torch.ones(n_tokens, dtype=torch.bool), top_k)
    grouped_experts(x, route(scores, top_k), gate_up, down, "triton").backward(x)


@torch.no_grad()
def decoding(dtype, preset):
    model = Transformer.empty(load_settings(preset, ["model.n_layers=1"])).to(dtype)
    model.moe_layers[0].router.data = model.moe_layers[0].router.float()
    state = State.new(model, model.settings.model.vocab_size, 1, 256)
    results = state.logits.new_empty(1, 6)
    tokens = fused.draw(state, state.logits, 1.25, results[0, :1], results[:, :2])
    fused.FusedStep(model)(state, tokens, results[:, 2:].view(1, 2, 1, 2))


def main(capability, dtype, problem):
    def run(kernel, *args, grid, warmup, **kwargs):
        print(json.dumps(resources(kernel, args, kwargs, capability)))

    triton.JITFunction.run = run
    tiles.card = lambda device: CARDS[capability]
    layer(dtype, *map(int, problem)) if problem[1:] else decoding(dtype, *problem)


if __name__ == "__main__":
    main(int(sys.argv[1]), getattr(torch, sys.argv[2]), sys.argv[3:])
