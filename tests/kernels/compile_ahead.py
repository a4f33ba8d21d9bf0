"""Compiles every kernel launch of a layer for a GPU that need not be there, and prints their resources as JSON.

    python tests/kernels/compile_ahead.py CAPABILITY DTYPE TOKENS D_MODEL D_EXPERT N_EXPERTS TOP_K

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

from moelm.kernels import tiles
from moelm.moe.grouped import grouped_experts
from moelm.moe.routing import route

CARDS = {80: tiles.Card(163 * 1024, 108), 89: tiles.Card(99 * 1024, 128), 90: tiles.Card(227 * 1024, 132)}
POINTERS = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32", torch.int32: "*i32"}


def resources(kernel, args, kwargs, capability):
    options = {name: kwargs.pop(name) for name in ("num_warps", "num_stages") if name in kwargs}
    values = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    constants = {param.name: values[param.name] for param in kernel.params if param.is_constexpr}
    pointers = {name: POINTERS[value.dtype] for name, value in values.items() if isinstance(value, torch.Tensor)}
    signature = {name: "constexpr" if name in constants else pointers.get(name, "i32") for name in kernel.arg_names}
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


def main(capability, dtype, n_tokens, d_model, d_expert, n_experts, top_k):
    def run(kernel, *args, grid, warmup, **kwargs):
        print(json.dumps(resources(kernel, args, kwargs, capability)))

    triton.JITFunction.run = run
    tiles.card = lambda device: CARDS[capability]
    x = torch.empty(n_tokens, d_model, dtype=dtype, requires_grad=True)
    gate_up, down = torch.empty(n_experts, 2 * d_expert, d_model), torch.empty(n_experts, d_model, d_expert)
    grouped_experts(x, route(torch.randn(n_tokens, n_experts), top_k), gate_up, down, "triton").backward(x)


if __name__ == "__main__":
    main(int(sys.argv[1]), getattr(torch, sys.argv[2]), *map(int, sys.argv[3:]))
