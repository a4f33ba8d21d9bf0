"""The decoding step on an NVIDIA GPU: five Triton kernels a layer, which read only the chosen experts."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from moelm.generate.state import State
from moelm.kernels import decode
from moelm.model import Block, Transformer
from moelm.model.attention import frequencies

MOST_ROUTER = 1 << 16  # Elements. Each program reads all of the router, so a larger one goes the grouped way.


class FusedStep:
    def __init__(self, model: Transformer) -> None:
        self._model, self._frequencies = model, frequencies(model.settings.model, model.device)

    def __call__(self, state: State, tokens: Tensor, record: Tensor) -> None:
        model, shape, n_rows = self._model, self._model.settings.model, len(tokens)
        H, G, d_head, eps = shape.n_heads, shape.n_kv_heads, shape.d_head, shape.norm_eps
        x, width = model.embedding(tokens).float(), next_power_of_2(d_head)
        heads = x.new_empty(n_rows, H * d_head, dtype=model.head_weight.dtype)
        with torch.cuda.device_of(x):
            for layer, (block, cache) in enumerate(zip(model.blocks, state.cache, strict=True)):
                decode.rotated_qkv[((H + 2 * G) * cdiv(d_head // 2, 8), cdiv(n_rows, 16))](
                    x, block.attention_norm.weight, block.attention.qkv.weight, self._frequencies, state.positions,
                    heads, *cache, n_rows, state.length, eps, shape.d_model, H, G, d_head // 2, 128,
                )  # fmt: skip
                decode.attend[(H, n_rows)](
                    heads,
                    *cache,
                    state.positions,
                    state.length,
                    H,
                    G,
                    d_head,
                    width,
                    min(256, 16384 // width),
                    num_warps=8,
                )
                self._linear(heads, x, block.attention.out.weight, x, head=False)
                self._experts(block, x, record[:, 0, layer], record[:, 1, layer])
            self._linear(x, model.norm.weight, model.head_weight, state.logits, head=True)

    def _linear(self, x: Tensor, gain: Tensor, matrix: Tensor, y: Tensor, head: bool) -> None:
        columns, eps = 32 if head else 16, self._model.settings.model.norm_eps
        decode.linear[(cdiv(y.shape[1], columns), cdiv(len(x), 16))](
            x, gain, matrix, y, len(x), eps, x.shape[1], y.shape[1], head, columns, 128
        )

    def _experts(self, block: Block, x: Tensor, experts: Tensor, weights: Tensor) -> None:
        layer, norm, moe = block.moe, block.moe_norm, self._model.settings.moe
        (n_rows, D), E, K, F = x.shape, moe.n_experts, moe.top_k, moe.d_expert
        d_width, e_width = next_power_of_2(D), next_power_of_2(E)
        if n_rows * K > max(E, 2) or d_width * e_width > MOST_ROUTER:  # Rows now share experts: the grouped kernels.
            y, routing = layer(norm(x.to(self._model.head_weight.dtype)))
            x += y
            experts.copy_(routing.experts)
            weights.copy_(routing.weights)
            return
        activations, units = x.new_empty(n_rows, K, F), max(1, min(8, 8192 // d_width))
        decode.routed_swiglu[(cdiv(F, units), K, n_rows)](
            x, norm.weight, layer.router, layer.gate_up, activations, experts, weights, experts.stride(0),
            norm.eps, D, F, E, K, moe.renormalizes, d_width, e_width, units, num_warps=8,
        )  # fmt: skip
        decode.combined_down[(cdiv(D, 4), n_rows)](
            activations,
            layer.down,
            experts,
            x,
            experts.stride(0),
            D,
            F,
            K,
            4,
            min(next_power_of_2(F), 2048),
            num_warps=8,
        )


def draw(state: State, narrowed: Tensor, scale: float, draws: Tensor, results: Tensor) -> Tensor:
    """Sampling in one launch: returns the tokens, writes them with log-probabilities, and advances the positions."""
    (n_rows, n_tokens), tokens = narrowed.shape, torch.empty_like(state.positions)
    with torch.cuda.device_of(narrowed):
        decode.draw[(n_rows,)](
            state.logits, narrowed, draws, tokens, results, state.positions, state.length - 1, scale,
            results.stride(0), n_tokens, min(next_power_of_2(n_tokens), 8192), num_warps=16,
        )  # fmt: skip
    return tokens
