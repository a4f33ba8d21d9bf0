"""A classifier on clustered data: without the balance loss the router collapses, and with it every expert works.

    python examples/clusters.py [--steps N]

The data is synthetic. Each of 8 clusters labels its points by a rule of its own.
"""

import argparse

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import moelm

CLUSTERS, FEATURES, CLASSES, WIDTH = 8, 16, 4, 16


def points(n: int, centres: Tensor, rules: Tensor) -> tuple[Tensor, Tensor]:
    cluster, offsets = torch.randint(CLUSTERS, (n,)), torch.randn(n, FEATURES)
    return centres[cluster] + offsets, torch.einsum("nf,nfc->nc", offsets, rules[cluster]).argmax(1)


def run(name: str, n_experts: int, balance_weight: float, steps: int) -> None:
    torch.manual_seed(0)
    # As real features do, these share a large mean. That is what lets a few experts win every token early on.
    world = 2 * torch.randn(CLUSTERS, FEATURES) + 4, torch.randn(CLUSTERS, FEATURES, CLASSES)
    test, labels = points(4000, *world)
    top_k = min(2, n_experts)
    norm = nn.RMSNorm(FEATURES)
    layer = moelm.MoE(FEATURES, 2 * WIDTH // top_k, n_experts, top_k, capacity_factor=None, d_out=CLASSES)
    optimizer = torch.optim.AdamW([*norm.parameters(), *layer.parameters()], 0.02)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        x, y = points(256, *world)
        logits, routing = layer(norm(x))
        (F.cross_entropy(logits, y) + balance_weight * routing.balance_loss()).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    logits, routing = layer.eval()(norm(test))
    load = " ".join(f"{share:4.0%}" for share in routing.load())
    print(f"{name:<22} held-out accuracy {(logits.argmax(1) == labels).float().mean():.1%}   load {load}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps
    run("dense", 1, 0, steps)
    run("MoE, no balance loss", 8, 0, steps)
    run("MoE, balance loss", 8, 0.1, steps)
