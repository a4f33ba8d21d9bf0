"""The decoding step for a row or two on a CPU, in NumPy, whose calls cost a fraction of torch's. It needs no compiler.

It reads only the chosen experts, in the model's own memory, or in int8 copies.
"""

from collections.abc import Callable
from math import exp
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moelm.generate.state import State, Step
from moelm.model import Transformer
from moelm.model.attention import Positions
from moelm.model.quantize import quantize

MOST_ROWS = 3  # With more, sharing the reading of the weights is worth torch's overhead.
SMALLEST_INT8 = 1 << 18  # Elements. A smaller matrix is read in less time than a call to torch takes.
Product = Callable[[np.ndarray], np.ndarray]


class _Layer(NamedTuple):
    attention_norm: np.ndarray
    qkv: Product
    out: Product
    moe_norm: np.ndarray
    router: np.ndarray
    experts: list[tuple[Product, Product]]


class LeanStep:
    def __init__(self, model: Transformer, many_rows: Step, int8: bool = False) -> None:
        self._shape, self._moe, self._many_rows = model.settings.model, model.settings.moe, many_rows

        def product(matrix: Tensor) -> Product:
            worthwhile = matrix.numel() >= SMALLEST_INT8 and matrix.shape[1] % 16 == 0
            return _int8_product(matrix) if int8 and worthwhile else _product(_array(matrix))

        self._layers = [
            _Layer(
                _array(block.attention_norm.weight),
                product(block.attention.qkv.weight),
                product(block.attention.out.weight),
                _array(block.moe_norm.weight),
                _array(block.moe.get_parameter("router")),
                [
                    (product(first), product(down))
                    for first, down in zip(block.moe.gate_up, block.moe.down, strict=True)
                ],
            )
            for block in model.blocks
        ]
        self._embedding, self._norm = _array(model.embedding.weight), _array(model.norm.weight)
        self._head = product(model.head_weight)
        self._state: State | None = None

    def __call__(self, state: State, tokens: Tensor, record: Tensor) -> None:
        if len(tokens) > MOST_ROWS:
            return self._many_rows(state, tokens, record)
        if state is not self._state:
            self._adopt(state)
        for row, (token, position) in enumerate(zip(tokens.tolist(), state.positions.tolist(), strict=True)):
            logits = self._row(token, position, self._caches[row], record.numpy()[row])
            self._logits[row] = logits[: self._logits.shape[1]]

    def _adopt(self, state: State) -> None:
        self._state, self._logits = state, _array(state.logits)
        self._caches = [[(_array(k[row]), _array(v[row])) for k, v in state.cache] for row in range(len(state.logits))]
        angles = Positions.at(torch.arange(state.length), self._shape)
        # RoPE as one product: for each position, the four diagonals of a matrix that rotates a head.
        self._diagonals = _array(torch.cat([angles.cos, angles.sin, -angles.sin, angles.cos], 1))
        d_head = self._shape.d_head
        low, high = np.arange(d_head).reshape(2, -1)
        self._rotation = np.zeros((d_head, d_head), np.float32)
        self._rotation_places = np.stack([low, low, high, high]) * d_head + np.stack([low, high, low, high])

    def _row(
        self, token: int, position: int, cache: list[tuple[np.ndarray, np.ndarray]], record: np.ndarray
    ) -> np.ndarray:
        H, G, d_head = self._shape.n_heads, self._shape.n_kv_heads, self._shape.d_head
        F, K, renormalize = self._moe.d_expert, self._moe.top_k, self._moe.renormalizes
        x, decisions = self._embedding[token].copy(), []
        self._rotation.put(self._rotation_places, self._diagonals[position])
        for layer, (keys, values) in zip(self._layers, cache, strict=True):
            heads = layer.qkv(self._normed(x, layer.attention_norm)).reshape(-1, d_head)
            rotated = heads.dot(self._rotation)
            keys[:, position], values[:, position] = rotated[H : H + G], heads[H + G :]
            scores = (rotated[:H].reshape(G, -1, d_head) * d_head**-0.5) @ keys[:, : position + 1].mT
            odds = np.exp(scores - np.maximum.reduce(scores, -1, keepdims=True))
            x += layer.out((odds @ values[:, : position + 1] / np.add.reduce(odds, -1, keepdims=True)).ravel())

            normed = self._normed(x, layer.moe_norm)
            votes = layer.router.dot(normed).tolist()
            ranked = sorted(range(len(votes)), key=votes.__getitem__, reverse=True)
            shares = [exp(votes[expert] - votes[ranked[0]]) for expert in (ranked[:K] if renormalize else ranked)]
            total = sum(shares)
            decisions.append((ranked[:K], [share / total for share in shares[:K]]))
            for expert, weight in zip(*decisions[-1], strict=True):
                gate_up, down = layer.experts[expert]
                hidden = gate_up(normed)
                half = hidden[:F] * 0.5  # SiLU through tanh, which cannot overflow.
                x += down((np.tanh(half) * half + half) * hidden[F:]) * weight
        record.swapaxes(0, 1)[:] = decisions
        return self._head(self._normed(x, self._norm))

    def _normed(self, x: np.ndarray, gain: np.ndarray) -> np.ndarray:
        return x * gain * (float(x.dot(x)) / len(x) + self._shape.norm_eps) ** -0.5


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy()


def _product(matrix: np.ndarray) -> Product:
    """BLAS would wake its threads for a middling matrix, which costs more than it gains. In blocks, it does not."""
    if 1 << 18 < matrix.size < 1 << 20 and len(matrix) % 64 == 0:
        blocks = matrix.reshape(-1, 64, matrix.shape[1])
        return lambda x: (blocks @ x).ravel()
    return matrix.dot


def _int8_product(matrix: Tensor) -> Product:
    """Torch's kernel is fast only from bf16 activations, which it widens itself. The scales stay in fp32."""
    values, scales = quantize(matrix.detach())
    ones, factors = torch.ones(len(values), dtype=torch.bfloat16), _array(scales)[:, 0]
    return lambda x: (
        torch._weight_int8pack_mm(torch.from_numpy(x[None]).bfloat16(), values, ones).float().numpy()[0] * factors
    )
