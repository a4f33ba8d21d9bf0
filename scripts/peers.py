"""The benchmarks, with outside MoE kernels as further peers, on the same text and weights. It needs an NVIDIA GPU.

    pip install liger-kernel scattermoe sonic-moe     # any of them; one that is absent is reported as not run
    python scripts/peers.py layer|train|time-to-loss PRESET [--data DIR_OR_SOURCE] [--peer NAME]

Each takes the place of grouped_mm in the compiled plain PyTorch transformer of `moelm bench`.
"""

import argparse

import torch
from torch import Tensor
from torch.nn import functional as F

from moelm.bench.layer import bench_layer
from moelm.bench.plain import grouped
from moelm.bench.time_to_loss import bench_time_to_loss
from moelm.bench.timing import Bench
from moelm.bench.train import bench_train
from moelm.cli.bench import show, token_data
from moelm.cli.output import say
from moelm.config import load_settings
from moelm.hardware import DTYPE_NAMES, choose_device, choose_dtype, processor


@torch.compiler.disable
def liger(x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    from liger_kernel.ops import fused_moe

    return fused_moe.LigerFusedMoEFunction.apply(x, gate_up, down, experts.to(torch.int32), weights)


def scatter(x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    import scattermoe

    layout = scattermoe.flatten_sort_count(experts, num_experts=len(down))
    gate, up = scattermoe.parallel_linear(x, gate_up.mT, experts.shape[1], *layout, grouped_out=True).chunk(2, -1)
    return scattermoe.parallel_linear(F.silu(gate) * up, down.mT, 1, *layout, gates=weights, grouped_in=True)


@torch.compiler.disable
def sonic(x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    from sonicmoe.enums import ActivationType
    from sonicmoe.functional import moe_general_routing_inputs

    tokens = torch.arange(len(x), dtype=torch.int32, device=x.device).repeat_interleave(experts.shape[1])
    routing = weights.flatten().float(), tokens, experts.flatten().int()
    matrices = gate_up.permute(1, 2, 0), None, down.permute(1, 2, 0), None
    stream = torch.cuda.current_stream().cuda_stream
    return moe_general_routing_inputs(
        x, *routing, *matrices, len(down), stream, ActivationType.SWIGLU, concat_layout=True
    )[0]


STACKS = {"grouped_mm": grouped, "liger": liger, "scattermoe": scatter, "sonicmoe": sonic}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["layer", "train", "time-to-loss"])
    parser.add_argument("preset")
    parser.add_argument("overrides", nargs="*", metavar="section.key=value")
    parser.add_argument("--data", default="python")
    parser.add_argument("--peer", choices=STACKS, default="grouped_mm", help="for time-to-loss: the fastest in train")
    parser.add_argument("--tokens", type=int, default=40_000_000, help="for time-to-loss: the peer's budget")
    parser.add_argument("--rates", type=float, nargs="+", default=[0.0005, 0.001, 0.002])
    args = parser.parse_args()

    device = choose_device()
    settings = load_settings(args.preset, args.overrides, defaults={"moe.capacity_factor": None})
    bench = Bench(settings, device, choose_dtype("auto", device, training=True), 7, say)
    if args.job == "layer":
        result = bench_layer(bench, STACKS)
    else:
        with token_data(args.data, settings.model.vocab_size) as data:
            if args.job == "train":
                result = bench_train(bench, data, STACKS)
            else:
                result = bench_time_to_loss(bench, data, args.tokens, args.rates, STACKS[args.peer])
    show(
        vars(args)
        | {"hardware": processor(device), "dtype": DTYPE_NAMES[bench.dtype], "torch": torch.__version__}
        | result
    )


if __name__ == "__main__":
    main()
