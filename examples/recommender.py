"""A recommender with two objectives, each with its own gate over shared experts, as in YouTube's ranking model.

    python examples/recommender.py [--steps N]

The data is synthetic: each of 4 user segments clicks, and watches, by tastes of its own. No model is told the segment.
"""

import argparse

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import moelm

SEGMENTS, FEATURES, EXPERT, OUT = 4, 12, 8, 8
OBJECTIVES = ("click", "watch time")


class Ranker(nn.Module):
    def __init__(self, n_experts: int) -> None:
        super().__init__()
        top_k = min(2, n_experts)
        self.gates = nn.ModuleList(
            moelm.MoE(2 * FEATURES, 2 * EXPERT // top_k, n_experts, top_k, None, activation="gelu", d_out=OUT)
            for _ in OBJECTIVES
        )
        for gate in self.gates[1:]:  # One set of experts, and a router for each objective.
            gate.gate_up, gate.down = self.gates[0].gate_up, self.gates[0].down
        self.towers = nn.ModuleList(nn.Linear(OUT, 1) for _ in OBJECTIVES)

    def forward(self, x: Tensor) -> tuple[list[Tensor], list[moelm.Routing]]:
        mixes, routings = zip(*(gate(x) for gate in self.gates), strict=True)
        return [tower(mix)[:, 0] for tower, mix in zip(self.towers, mixes, strict=True)], list(routings)


def impressions(n: int, profiles: Tensor, tastes: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Features of the user and the item, the segment, the click, and the watch time."""
    segment, item = torch.randint(SEGMENTS, (n,)), torch.randn(n, FEATURES)
    appeal, depth = torch.einsum("nf,nof->on", item, tastes[segment])
    features = torch.cat([profiles[segment] + 0.7 * torch.randn(n, FEATURES), item], 1)
    return features, segment, torch.bernoulli(appeal.sigmoid()), F.softplus(depth) + 0.3 * torch.randn(n)


def run(name: str, n_experts: int, steps: int) -> None:
    torch.manual_seed(0)
    world = torch.randn(SEGMENTS, FEATURES), 0.7 * torch.randn(SEGMENTS, len(OBJECTIVES), FEATURES)
    test, segments, clicked, watched = impressions(8000, *world)
    model = Ranker(n_experts)
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        x, _, click, watch = impressions(256, *world)
        (odds, minutes), routings = model(x)
        task = F.binary_cross_entropy_with_logits(odds, click) + F.mse_loss(minutes, watch)
        (task + 0.01 * sum(routing.balance_loss() for routing in routings)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    (odds, minutes), routings = model.eval()(test)
    click_loss, watch_error = F.binary_cross_entropy_with_logits(odds, clicked), F.mse_loss(minutes, watched).sqrt()
    print(f"{name:<6} held-out click log loss {click_loss:.3f}, watch time error {watch_error:.3f}")
    for objective, routing in zip(OBJECTIVES, routings, strict=True) if n_experts > 1 else ():
        print(f"\n{objective}: the weight that each segment gives to each expert")
        weights = torch.zeros_like(routing.scores).scatter(1, routing.experts, routing.weights)
        for segment in range(SEGMENTS):
            print(f"segment {segment} ", *(f"{share:4.0%}" for share in weights[segments == segment].mean(0)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    steps = parser.parse_args().steps
    run("dense", 1, steps)
    run("MoE", 6, steps)
