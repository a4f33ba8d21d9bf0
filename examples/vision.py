"""A small vision transformer with MoE blocks and two tasks: which digit is it, and which way has it been turned?

    pip install scikit-learn
    python examples/vision.py [--steps N]

The images are scikit-learn's copy of the UCI handwritten digits, by E. Alpaydin and C. Kaynak.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F

import moelm

WIDTH, EXPERT, TASKS = 48, 48, {"digit": 10, "turn": 4}


class Block(nn.Module):
    def __init__(self, n_experts: int) -> None:
        super().__init__()
        top_k = min(2, n_experts)
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 4, batch_first=True)
        self.moe = moelm.MoE(WIDTH, 2 * EXPERT // top_k, n_experts, top_k, activation="gelu")

    def forward(self, x: Tensor) -> tuple[Tensor, moelm.Routing]:
        normed = self.first_norm(x)
        x = x + self.attention(normed, normed, normed, need_weights=False)[0]
        y, routing = self.moe(self.second_norm(x))
        return x + y, routing


class VisionTransformer(nn.Module):
    """Nine overlapping patches, and a token for each task, from which its answer is read."""

    def __init__(self, n_experts: int) -> None:
        super().__init__()
        self.patches, self.places = nn.Conv2d(1, WIDTH, 4, 2), nn.Parameter(0.3 * torch.randn(len(TASKS) + 9, WIDTH))
        self.blocks = nn.ModuleList(Block(n_experts) for _ in range(2))
        self.heads = nn.ModuleList(nn.Linear(WIDTH, n_classes) for n_classes in TASKS.values())

    def forward(self, images: Tensor) -> tuple[list[Tensor], list[moelm.Routing]]:
        x, routings = F.pad(self.patches(images[:, None]).flatten(2).mT, (0, 0, len(TASKS), 0)) + self.places, []
        for block in self.blocks:
            x, routing = block(x)
            routings.append(routing)
        return [head(x[:, task]) for task, head in enumerate(self.heads)], routings


def turned(images: Tensor, digits: Tensor) -> tuple[Tensor, Tensor]:
    """Every image four ways, and the labels [N, 2]."""
    labels = torch.stack([digits.repeat(4), torch.arange(4).repeat_interleave(len(digits))], 1)
    return torch.cat([images.rot90(turn, (1, 2)) for turn in range(4)]), labels


def run(name: str, n_experts: int, steps: int) -> None:
    torch.manual_seed(0)
    data = load_digits()
    images, digits = torch.tensor(data.images).float() / 8 - 1, torch.tensor(data.target)
    (train, labels), (test, answers) = (turned(images[part], digits[part]) for part in torch.randperm(1797).split(1400))
    model = VisionTransformer(n_experts)
    optimizer = torch.optim.AdamW(model.parameters(), 0.005)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        batch = torch.randint(len(train), (64,))
        outputs, routings = model(train[batch])
        task = sum(map(F.cross_entropy, outputs, labels[batch].T))
        (task + 0.02 * sum(routing.balance_loss() for routing in routings)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    outputs, routings = model.eval()(test)
    firsts = routings[-1].experts[:, 0].view(len(test), -1)
    for number, task in enumerate(TASKS):
        accuracy = (outputs[number].argmax(1) == answers[:, number]).float().mean()
        shares = " ".join(f"{share:4.0%}" for share in firsts[:, number].bincount(minlength=n_experts) / len(test))
        print(f"{name:<6} {task:<6} held-out accuracy {accuracy:.1%}   its token's last experts {shares}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=700)
    steps = parser.parse_args().steps
    run("dense", 1, steps)
    run("MoE", 8, steps)
