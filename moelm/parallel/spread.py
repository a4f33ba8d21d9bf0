"""A model laid over the ranks as its `parallel` settings say, and what its gradients then need."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from moelm.model import Transformer
from moelm.parallel.shards import is_sharded, local
from moelm.parallel.world import World


class Spread:
    """Give it a model on the meta device. It divides that, and gives each rank uninitialised memory for its part."""

    def __init__(self, model: Transformer, world: World) -> None:
        self.model, self.world, parallel = model, world, model.settings.parallel
        self._fsdp = parallel.shard and world.size > 1
        self._replicas: Any = None  # The ranks that hold the same part of a divided tensor, if there are others.
        self.loss_share = 1.0 if self._fsdp else 1 / world.size
        """What to multiply a rank's loss by. FSDP2 averages gradients, and the other layouts add them up."""
        if self._fsdp:
            self._shard()
        elif parallel.experts > 1:
            self._place_experts(parallel.experts)
        if model.device.type == "meta":
            model.to_empty(device=world.device)

    def add_gradients(self) -> None:
        """Sum each gradient over the ranks that hold the same weights."""
        if self.world.size == 1 or self._fsdp:
            return
        pending: list[Any] = [
            dist.all_reduce(
                local(parameter.grad), group=self._replicas if is_sharded(parameter) else None, async_op=True
            )
            for parameter in self.model.parameters()
            if not is_sharded(parameter) or self._replicas
        ]
        for work in pending:
            work.wait()

    def norm(self, tensors: Sequence[Tensor]) -> Tensor:
        """The norm over all ranks of the model's gradients or weights."""
        norm = torch.nn.utils.get_total_norm([each for each in tensors if not is_sharded(each)])
        if parts := [local(each) for each in tensors if is_sharded(each)]:
            copies = self._replicas.size() if self._replicas else 1
            norm = (norm.square() + self.world.sum(torch.nn.utils.get_total_norm(parts).square()) / copies).sqrt()
        return norm

    def reshard(self) -> None:
        """After forward passes with no backward one, FSDP2 still holds the embedding and the head whole."""
        if self._fsdp:
            self.model.reshard()  # type: ignore[operator]

    def _shard(self) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

        mesh = init_device_mesh(self.world.device.type, (self.world.size,))
        for block in self.model.blocks:
            fully_shard(block, mesh=mesh)
        fully_shard(self.model, mesh=mesh, reshard_after_forward=False)  # The loss reads the head afterwards.
        register_fsdp_forward_method(self.model, "hidden_states")

    def _place_experts(self, n_holders: int) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        from moelm.parallel.exchange import exchanged

        shape = self.world.size // n_holders, n_holders  # Neighbouring ranks, with the fastest links, exchange rows.
        mesh = init_device_mesh(self.world.device.type, shape, mesh_dim_names=("replicas", "experts"))
        self._replicas = mesh.get_group("replicas") if shape[0] > 1 else None
        for layer in self.model.moe_layers:
            layer.gate_up, layer.down = (
                nn.Parameter(distribute_tensor(stack, mesh["experts"], [Shard(0)], src_data_rank=None))
                for stack in (layer.gate_up, layer.down)
            )
            layer.around_experts = partial(exchanged, mesh.get_group("experts"))
