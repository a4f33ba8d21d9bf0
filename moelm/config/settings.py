"""Every setting, with its default and its limits. The defaults are the `nano` preset; see docs/settings.md."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from moelm.variants import Activation, BackendName, Balance, Overflow, RouterName, Scoring, check_variant, renormalizes

# The settings that stored weights depend on.
ARCHITECTURE = (
    *(f"model.{key}" for key in ("d_model", "n_layers", "n_heads", "n_kv_heads", "head_width", "rope_theta")),
    *(f"model.{key}" for key in ("norm_eps", "qk_norm", "qkv_bias", "tie_embeddings")),
    *(f"moe.{key}" for key in ("n_experts", "top_k", "d_expert", "d_shared", "activation")),
    *(f"moe.{key}" for key in ("router", "scoring", "renormalize", "balance")),
)
AUX_LOSS_WEIGHT = 0.05


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ModelSettings(_Section):
    d_model: PositiveInt = 128
    n_layers: PositiveInt = 4
    n_heads: PositiveInt = 4
    n_kv_heads: PositiveInt = 2
    vocab_size: PositiveInt = 4096
    max_seq_len: PositiveInt | None = None
    rope_theta: PositiveFloat = 10_000.0
    norm_eps: PositiveFloat = 1e-5
    head_width: Annotated[int, Field(gt=0, multiple_of=2)] | None = None
    qk_norm: bool | Literal["full"] = False
    qkv_bias: bool = False
    tie_embeddings: bool = False

    @property
    def d_head(self) -> int:
        return self.head_width or self.d_model // self.n_heads

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if not self.head_width and self.d_model % (2 * self.n_heads):
            raise ValueError(
                f"model.d_model ({self.d_model}) must be a multiple of 2 x model.n_heads ({self.n_heads}), "
                "so that each head has an even width"
            )
        if self.n_heads % self.n_kv_heads:
            raise ValueError(
                f"model.n_heads ({self.n_heads}) must be a multiple of model.n_kv_heads ({self.n_kv_heads})"
            )
        return self


class MoESettings(_Section):
    n_experts: PositiveInt = 8
    top_k: PositiveInt = 2
    d_expert: PositiveInt = 256
    d_shared: NonNegativeInt = 0
    activation: Activation = "swiglu"
    router: RouterName = "learned"
    scoring: Scoring = "softmax"
    renormalize: bool | None = None
    noise: NonNegativeFloat = 0.0
    capacity_factor: PositiveFloat | None = 1.25
    overflow: Overflow = "drop"
    balance: Balance = "loss"
    backend: BackendName = "auto"

    aux_loss_weight: NonNegativeFloat | None = None
    z_loss_weight: NonNegativeFloat = 0.001
    bias_rate: NonNegativeFloat = 0.002

    @property
    def renormalizes(self) -> bool:
        return renormalizes(self.renormalize, self.top_k, self.router)

    @property
    def balance_weight(self) -> float:
        """The balance loss's weight: unless it is set, none where a bias does the balancing."""
        default = AUX_LOSS_WEIGHT if self.balance == "loss" else 0.0
        return default if self.aux_loss_weight is None else self.aux_loss_weight

    def layer_options(self) -> dict[str, Any]:
        """The arguments of `MoE`."""
        return self.model_dump(exclude={"aux_loss_weight", "z_loss_weight", "bias_rate"})

    @model_validator(mode="before")
    @classmethod
    def _one_expert_is_dense(cls, values: Any) -> Any:
        return {"top_k": 1, **values} if isinstance(values, dict) and str(values.get("n_experts")) == "1" else values

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        check_variant(self.layer_options(), "moe.")
        return self


class TrainSettings(_Section):
    steps: PositiveInt | None = None
    tokens: PositiveInt | None = None
    passes: PositiveFloat | None = None
    minutes: PositiveFloat | None = None
    batch_size: PositiveInt = 16
    micro_batch_size: PositiveInt | None = None
    seq_len: Annotated[int, Field(ge=2)] = 256
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0

    optimizer: Literal["muon", "adamw"] = "muon"
    matrix_lr: NonNegativeFloat | None = None
    embedding_lr: NonNegativeFloat | None = None
    head_lr: NonNegativeFloat | None = None
    lr: NonNegativeFloat | None = None
    weight_decay: NonNegativeFloat = 0.05
    warmup_steps: NonNegativeInt = 5
    decay_share: Annotated[float, Field(ge=0, le=1)] = 0.6
    grad_clip: PositiveFloat | None = 1.0

    compile: bool | None = None
    cuda_graph: bool = True
    recompute: bool = False
    log_every: PositiveInt = 10
    eval_every: PositiveInt = 500
    eval_tokens: PositiveInt = 65_536
    save_every: PositiveInt = 500
    keep_checkpoints: PositiveInt | None = 2

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.seq_len

    @model_validator(mode="after")
    def _batch_splits(self) -> Self:
        if self.micro_batch_size and self.batch_size % self.micro_batch_size:
            raise ValueError(
                f"train.batch_size ({self.batch_size}) must be a multiple of "
                f"train.micro_batch_size ({self.micro_batch_size})"
            )
        return self


class ParallelSettings(_Section):
    experts: PositiveInt = 1
    shard: bool = False


class Settings(_Section):
    model: ModelSettings = ModelSettings()
    moe: MoESettings = MoESettings()
    train: TrainSettings = TrainSettings()
    parallel: ParallelSettings = ParallelSettings()

    @property
    def context(self) -> int:
        """The most tokens that the model sees at once."""
        return self.model.max_seq_len or self.train.seq_len

    def flat(self) -> dict[str, Any]:
        """Every value under its `section.key`."""
        return {f"{name}.{key}": value for name, section in self.model_dump().items() for key, value in section.items()}

    @model_validator(mode="after")
    def _sequences_fit(self) -> Self:
        if self.train.seq_len > self.context:
            raise ValueError(f"train.seq_len ({self.train.seq_len}) cannot exceed model.max_seq_len ({self.context})")
        return self
