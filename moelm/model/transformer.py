"""The decoder: an embedding, blocks of attention and experts, and a head."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from moelm.config import Settings
from moelm.model.attention import Attention, KVCache, Positions
from moelm.moe import MoE, Routing, Steer


class Block(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        model = settings.model
        self.attention_norm = nn.RMSNorm(model.d_model, model.norm_eps)
        self.attention = Attention(model)
        self.moe_norm = nn.RMSNorm(model.d_model, model.norm_eps)
        self.moe = MoE(model.d_model, **settings.moe.layer_options())

    def forward(
        self,
        x: Tensor,
        tokens: Tensor,
        positions: Positions,
        mask: Tensor | None,
        cache: KVCache | None,
        steer: Steer | None,
    ) -> tuple[Tensor, Routing]:
        x = x + self.attention(self.attention_norm(x), positions, cache)
        y, routing = self.moe(self.moe_norm(x), mask, tokens, steer)
        return x + y, routing


class Transformer(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        model = settings.model
        # Uniform, because a normal draw imports sympy on the meta device, where checkpoints are opened.
        table = torch.empty(model.vocab_size, model.d_model).uniform_(-1, 1)
        self.embedding = nn.Embedding.from_pretrained(table, freeze=False)
        self.blocks = cast(Sequence[Block], nn.ModuleList(Block(settings) for _ in range(model.n_layers)))
        self.norm = nn.RMSNorm(model.d_model, model.norm_eps)
        self.head = None if model.tie_embeddings else nn.Linear(model.d_model, model.vocab_size, bias=False)

    @classmethod
    def empty(cls, settings: Settings) -> "Transformer":
        """The shapes with no storage, on the meta device."""
        with torch.device("meta"):
            return cls(settings)

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    @property
    def head_weight(self) -> Tensor:
        return (self.head or self.embedding).weight

    @property
    def moe_layers(self) -> list[MoE]:
        return [block.moe for block in self.blocks]

    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> tuple[Tensor, list[Routing]]:
        """Logits [B, S, vocabulary] for tokens [B, S], and each layer's routing."""
        hidden, routings = self.hidden_states(tokens, mask)
        return self.logits(hidden), routings

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.head_weight)

    def hidden_states(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        cache: Sequence[KVCache] | None = None,
        start: Tensor | None = None,
        steering: Mapping[int, Steer] | None = None,
        entering: tuple[int, Tensor] | None = None,
    ) -> tuple[Tensor, list[Routing]]:
        """What the head reads, [B, S, D], and each layer's routing.

        `mask` [B, S] is false on padding, which must follow a row's real tokens. With a cache, row b's tokens stand
        from position start[b] on, see the earlier ones there, and are written to it. `steering` is keyed by layer.
        `entering` is a layer and its input, kept from an earlier pass; the layers below it are left out.
        """
        indices = torch.arange(tokens.shape[1], device=tokens.device)[None]
        positions = Positions.at(
            indices if start is None else start[:, None] + indices, self.settings.model, start is None
        )
        (first, x), routings = entering or (0, self.embedding(tokens)), []
        for layer in range(first, len(self.blocks)):
            block = self.blocks[layer]
            if self.training and self.settings.train.recompute:
                noisy = self.settings.moe.noise > 0
                block = partial(checkpoint, block, use_reentrant=False, preserve_rng_state=noisy)  # type: ignore[assignment]
            x, routing = block(x, tokens, positions, mask, cache[layer] if cache else None, (steering or {}).get(layer))
            routings.append(routing)
        return self.norm(x), routings

    def new_cache(self, batch_size: int, length: int) -> list[KVCache]:
        shape = (batch_size, self.settings.model.n_kv_heads, length, self.settings.model.d_head)
        return [KVCache(self.head_weight.new_zeros(shape), self.head_weight.new_zeros(shape)) for _ in self.blocks]
