"""The decoder: an embedding, blocks of attention and experts, and a head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from moelm.config import Settings
from moelm.model.attention import Attention, KVCache, Positions
from moelm.moe import MoE, Routing


class Block(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        model, moe = settings.model, settings.moe
        self.attention_norm = nn.RMSNorm(model.d_model, model.norm_eps)
        self.attention = Attention(model)
        self.moe_norm = nn.RMSNorm(model.d_model, model.norm_eps)
        self.moe = MoE(model.d_model, moe.d_expert, moe.n_experts, moe.top_k, moe.capacity_factor, moe.backend)

    def forward(
        self, x: Tensor, positions: Positions, mask: Tensor | None, cache: KVCache | None
    ) -> tuple[Tensor, Routing]:
        x = x + self.attention(self.attention_norm(x), positions, cache)
        y, routing = self.moe(self.moe_norm(x), mask)
        return x + y, routing


class Transformer(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        model = settings.model
        # Uniform, because a normal draw imports sympy on the meta device, where checkpoints are opened.
        table = torch.empty(model.vocab_size, model.d_model).uniform_(-1, 1)
        self.embedding = nn.Embedding.from_pretrained(table, freeze=False)
        self.blocks = nn.ModuleList(Block(settings) for _ in range(model.n_layers))
        self.norm = nn.RMSNorm(model.d_model, model.norm_eps)
        self.head = nn.Linear(model.d_model, model.vocab_size, bias=False)

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    @property
    def moe_layers(self) -> list[MoE]:
        return [module for module in self.modules() if isinstance(module, MoE)]

    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> tuple[Tensor, list[Routing]]:
        """Logits [B, S, vocabulary] for tokens [B, S], and each layer's routing."""
        hidden, routings = self.hidden_states(tokens, mask)
        return self.head(hidden), routings

    def hidden_states(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        cache: Sequence[KVCache] | None = None,
        start: Tensor | None = None,
    ) -> tuple[Tensor, list[Routing]]:
        """What the head reads, [B, S, D], and each layer's routing.

        `mask` [B, S] is false on padding, which must follow a row's real tokens. With a cache, row b's tokens stand
        from position start[b] on, see the earlier ones there, and are written to it.
        """
        indices = torch.arange(tokens.shape[1], device=tokens.device)[None]
        positions = Positions.at(indices if start is None else start[:, None] + indices, self.settings.model)
        x, routings = self.embedding(tokens), []
        for layer, block in enumerate(self.blocks):
            x, routing = block(x, positions, mask, cache[layer] if cache else None)
            routings.append(routing)
        return self.norm(x), routings

    def new_cache(self, batch_size: int, length: int) -> list[KVCache]:
        shape = (batch_size, self.settings.model.n_kv_heads, length, self.settings.model.d_head)
        return [KVCache(self.head.weight.new_zeros(shape), self.head.weight.new_zeros(shape)) for _ in self.blocks]
