"""The hand-assembled peer: the same transformer, with experts as PyTorch's own operations give them, to be compiled."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from moelm.graphs import Graphed
from moelm.model import Block, Transformer
from moelm.model.attention import Positions

Stack = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
"""From x [T, D], gate_up, down, experts [T, K] and weights [T, K], all in the products' dtype, to y."""


_uncompiled_grouped_mm = torch.compiler.disable(F.grouped_mm)  # The compiler takes it only in bf16.


def grouped(x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """Rows sorted by expert, through torch's grouped_mm."""
    ranked, order = experts.flatten().to(torch.int16).sort(stable=True)
    back = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    ends = (ranked[:, None] <= torch.arange(len(down), device=x.device)).sum(0, dtype=torch.int32)
    rows = _Shuffle.apply(x[:, None].expand(-1, experts.shape[1], -1).flatten(0, 1), order, back)
    product = F.grouped_mm if x.dtype == torch.bfloat16 else _uncompiled_grouped_mm
    rows = product(_swiglu(product(rows, gate_up.mT, offs=ends)), down.mT, offs=ends)
    return (_Shuffle.apply(rows, back, order).unflatten(0, experts.shape) * weights[..., None]).sum(1)


def gather(x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """For decoding: the chosen experts' matrices by index, as products and sums that the compiler fuses."""
    hidden = _swiglu((x[:, None, None] * gate_up[experts]).sum(-1)) * weights[..., None]
    return (hidden[:, :, None] * down[experts]).sum(-1).sum(1)


class _Shuffle(torch.autograd.Function):
    """A permutation of rows. Its gradient is the inverse one, which is faster than autograd's scatter."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, back: Tensor) -> Tensor:
        ctx.save_for_backward(back)
        return rows[order]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient[ctx.saved_tensors[0]], None, None


def _capturable(stack: Stack, device: torch.device, dtype: torch.dtype) -> bool:
    """grouped_mm reads its sizes on the host, except in bf16 on sm_90 and sm_100."""
    if device.type != "cuda" or stack is not grouped:
        return device.type == "cuda" and stack is gather
    return dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


def _swiglu(hidden: Tensor) -> Tensor:
    gate, up = hidden.chunk(2, -1)
    return F.silu(gate) * up


class PlainBlock(nn.Module):
    """Works on the weights of one of our blocks, and uses none of its code."""

    def __init__(self, block: Block, stack: Stack, dtype: torch.dtype) -> None:
        super().__init__()
        self.block, self.stack, self.dtype = block, stack, dtype

    def forward(self, x: Tensor, positions: Positions, cache: Any = None) -> tuple[Tensor, Tensor]:
        """The output, and the balance loss."""
        attention, (B, S, _) = self.block.attention, x.shape
        heads = attention.qkv(self.block.attention_norm(x)).view(B, S, -1, attention.d_head)
        q, k, v = heads.split([attention.n_heads, attention.n_kv_heads, attention.n_kv_heads], 2)
        q, k, v = positions.rotate(q).transpose(1, 2), positions.rotate(k).transpose(1, 2), v.transpose(1, 2)
        if cache is None:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
        else:
            place = positions.indices[0]
            cache.keys[:, :, place], cache.values[:, :, place] = k, v
            visible = torch.arange(cache.keys.shape[2], device=x.device) <= place[:, None]
            y = F.scaled_dot_product_attention(
                q.reshape(B, attention.n_kv_heads, -1, attention.d_head), cache.keys, cache.values, visible
            )
        x = x + attention.out(y.reshape(B, S, -1))
        y, balance = self.experts(self.block.moe_norm(x).flatten(0, 1))
        return x + y.view_as(x), balance

    def experts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        moe, x = self.block.moe, x.to(self.dtype)
        scores = F.linear(x, moe.get_parameter("router").to(self.dtype)).float()
        best, experts = scores.topk(moe.top_k)
        load = (experts[..., None] == torch.arange(moe.n_experts, device=x.device)).float().mean((0, 1))
        y = self.stack(x, moe.gate_up.to(x.dtype), moe.down.to(x.dtype), experts, best.softmax(-1).to(x.dtype))
        return y, moe.n_experts * (load * scores.softmax(-1).mean(0)).sum()


def plain_training(
    model: Transformer, dtype: torch.dtype, stack: Stack = grouped, aux_loss_weight: float = 0.01
) -> Callable[[np.ndarray, float], None]:
    """Trains the model's weights on a batch at a learning rate: autocast, clipping and fused AdamW, in a CUDA graph."""
    train, device = model.settings.train, model.device
    blocks = [PlainBlock(block, stack, dtype) for block in model.blocks]

    def head_loss(x: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model.logits(model.norm(x)).flatten(0, 1).float(), targets.flatten())

    if train.compile:
        for block in blocks:
            block.compile(dynamic=False)
    loss_of = torch.compile(head_loss, dynamic=False) if train.compile else head_loss
    graphed = _capturable(stack, device, dtype)
    rate, batch = torch.zeros((), device=device), torch.zeros(train.batch_size, train.seq_len + 1, device=device).long()
    optimizer = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.95), fused=True, capturable=graphed)
    positions = Positions.at(torch.arange(train.seq_len, device=device)[None], model.settings.model)

    def work() -> None:
        for tokens in (micro_batches := batch.split(train.micro_batch_size or train.batch_size)):
            with torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False):
                x, balance = model.embedding(tokens[:, :-1]), 0
                for block in blocks:
                    x, one = block(x, positions)
                    balance += one / len(blocks)
                loss = loss_of(x, tokens[:, 1:]) + aux_loss_weight * balance
            (loss / len(micro_batches)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    run = Graphed(work, device, graphed)

    def step(tokens: np.ndarray, lr: float) -> None:
        batch.copy_(torch.from_numpy(tokens), non_blocking=True)
        rate.fill_(lr)
        run()

    return step


def plain_decoding(
    model: Transformer, dtype: torch.dtype, stack: Stack, n_rows: int, start: int, n_new: int, compiled: bool
) -> Callable[[], None]:
    """Greedy, from a position on. In its favour, it reads no prompt, samples nothing and gives no token back."""
    model = deepcopy(model).to(dtype).requires_grad_(False)
    blocks, cache = [PlainBlock(block, stack, dtype) for block in model.blocks], model.new_cache(n_rows, start + n_new)
    tokens, position = torch.arange(n_rows, device=model.device)[:, None], torch.zeros(1, 1, device=model.device).long()
    table = Positions.at(torch.arange(start + n_new, device=model.device), model.settings.model)
    tune = partial(torch.compile, dynamic=False, options={"coordinate_descent_tuning": True}, disable=not compiled)
    layers, pick = [tune(block) for block in blocks], tune(lambda x: model.logits(model.norm(x)).argmax(-1))

    @torch.no_grad()
    def token() -> None:
        x, positions = model.embedding(tokens), Positions(position, table.cos[position], table.sin[position], False)
        for layer, kept in zip(layers, cache, strict=True):
            x, _ = layer(x, positions, kept)
        tokens.copy_(pick(x))
        position.add_(1)

    run = Graphed(token, model.device, _capturable(stack, model.device, dtype))

    def work() -> None:
        position.fill_(start)
        for _ in range(n_new):
            run()

    return work
