"""Both directions against transformers, on large random weights with grouped queries and an unusual RoPE base."""

import json
import shutil

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import moelm
from moelm import MoelmError
from moelm.checkpoint import Checkpoint, save_checkpoint
from moelm.convert import from_hf, open_checkpoint, open_tokenizer
from moelm.convert.to_hf import export_hf
from tests.helpers import same_tensors, stored_model

TOKENS = torch.randint(300, (2, 40), generator=torch.Generator().manual_seed(0))
TEXT = "The café  sees 123 猫's\n\n<|endoftext|> 🦉 ."
SHAPE = {
    **{
        "vocab_size": 320,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
    **{
        "intermediate_size": 24,
        "rope_theta": 321.0,
        "max_position_embeddings": 64,
        "eos_token_id": 0,
        "pad_token_id": 0,
    },
}
ROUTED = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
THEIRS = {
    "mixtral": {"num_local_experts": 5, "head_dim": 12},
    "qwen2_moe": ROUTED | {"shared_expert_intermediate_size": 28},
    "qwen3_moe": ROUTED | {"norm_topk_prob": True, "head_dim": 16},
    "olmoe": {"num_experts": 5, "num_experts_per_tok": 3},
    "llama": {"tie_word_embeddings": True},
    "mistral": {},
    "qwen2": {},
    "qwen3": {"head_dim": 6},
}


def require_same(lm, peer):
    (logits, routings), routed = lm.model(TOKENS), lm.settings.moe.n_experts > 1
    expected = peer.eval()(TOKENS, **({"output_router_logits": True} if routed else {}))
    assert expected.logits.std() > 1
    torch.testing.assert_close(logits, expected.logits, rtol=0, atol=1e-4)
    for routing, scores in zip(routings, expected.router_logits, strict=True) if routed else ():
        assert torch.equal(routing.experts, scores.topk(lm.settings.moe.top_k).indices)


def loaded(folder):
    peer, report = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, experts_implementation="eager"
    )
    assert not any(report.values()), report
    return peer


def saved(folder, tokenizer, kind, **options):
    peer = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, **SHAPE, **THEIRS[kind]), experts_implementation="eager"
    )
    for name, parameter in peer.named_parameters():
        parameter.data.normal_("norm" in name, 0.3)
    peer.save_pretrained(folder, **options)
    tokenizer.save(folder)
    return peer


def edit(path, **changes):
    contents = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({key: value for key, value in (contents | changes).items() if value != "absent"}))


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        ("", "mixtral"),
        ("model.tie_embeddings=true model.head_width=12 moe.top_k=3 moe.noise=1", "mixtral"),
        ("moe.top_k=1", "qwen2_moe"),
        ("moe.d_shared=10 model.qkv_bias=true", "qwen2_moe"),
        ("model.qk_norm=true moe.renormalize=false", "qwen3_moe"),
        ("model.qk_norm=full", "olmoe"),
        ("moe.n_experts=1", "llama"),
        ("moe.n_experts=1 model.qk_norm=true", "qwen3"),
    ],
)
def test_an_export_loads_in_transformers_and_comes_back(data, tmp_path, monkeypatch, words, kind):
    monkeypatch.setattr("moelm.tensors.FILE_BYTES", 10**9 if words else 50_000)
    lm = moelm.load(stored_model(tmp_path / "c", data.tokenizer, "model.rope_theta=321.0", *words.split()), "cpu")
    assert export_hf(lm.checkpoint, tmp_path / "hf") == kind
    require_same(lm, peer := loaded(tmp_path / "hf"))
    require_same(back := moelm.load(tmp_path / "hf", "cpu"), peer)

    tokenizer, ids = AutoTokenizer.from_pretrained(tmp_path / "hf"), lm.tokenizer.encode_prompts([TEXT])
    assert tokenizer([TEXT]).input_ids == ids == back.tokenizer.encode_prompts([TEXT])
    assert tokenizer.decode(ids[0][1:]) == TEXT
    output = peer.generate(**tokenizer(["a", "abcdef"], padding=True, return_tensors="pt"), max_new_tokens=8)
    assert tokenizer.batch_decode(output[:, -8:], skip_special_tokens=True) == lm.generate(
        ["a", "abcdef"], 8, temperature=0
    )


@pytest.mark.parametrize(
    "words",
    [
        "moe.activation=gelu",
        "moe.scoring=sigmoid",
        "moe.balance=bias",
        "moe.router=hash",
        "moe.d_shared=8 model.qk_norm=true",
    ],
)
def test_a_model_that_no_type_carries_is_refused_by_its_setting(data, tmp_path, words):
    with pytest.raises(MoelmError, match=words.replace(" ", "|")):
        export_hf(Checkpoint(stored_model(tmp_path / "c", data.tokenizer, *words.split())), tmp_path / "hf")
    assert not (tmp_path / "hf").exists()


@pytest.mark.parametrize("kind", THEIRS)
def test_an_import_gives_transformers_logits(data, tmp_path, kind):
    peer = saved(tmp_path / "hf", data.tokenizer, kind, max_shard_size="40KB")
    found = open_checkpoint(tmp_path / "hf")
    save_checkpoint(tmp_path / "ours", found.settings, found.weights(), found.tokenizer(), found.origin)
    require_same(moelm.load(tmp_path / "ours", "cpu"), peer)
    export_hf(Checkpoint(tmp_path / "ours"), tmp_path / "again")
    assert same_tensors(loaded(tmp_path / "again").state_dict(), peer.state_dict())


def test_fused_tensors_old_keys_and_16_bits(data, tmp_path):
    peer = saved(tmp_path, data.tokenizer, "mixtral")
    save_file(peer.state_dict(), tmp_path / "model.safetensors")
    edit(tmp_path / "config.json", rope_parameters="absent", rope_theta=321, rope_scaling=None, sliding_window=64)
    require_same(moelm.load(tmp_path, "cpu"), peer)
    save_file(peer.bfloat16().state_dict(), tmp_path / "model.safetensors")
    assert {tensor.dtype for _, tensor in open_checkpoint(tmp_path).weights()} == {torch.bfloat16}


@pytest.fixture(scope="module")
def original(data, tmp_path_factory):
    saved(folder := tmp_path_factory.mktemp("original"), data.tokenizer, "mixtral")
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.mark.parametrize(
    "change",
    [
        {"sliding_window": 16},
        {"rope_scaling": {"type": "linear", "factor": 2}},
        {"rope_parameters": {"rope_type": "yarn"}},
        {"quantization_config": {"bits": 4}},
        {"hidden_act": "gelu"},
        {"partial_rotary_factor": 0.5},
        {"attention_bias": True},
        {"model_type": "gpt2"},
        {"hidden_size": "absent"},
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_name(folder, change):
    edit(folder / "config.json", **change)
    with pytest.raises(MoelmError, match=next(iter(change))):
        moelm.load(folder)


def test_missing_extra_quantised_and_pickled_weights_are_refused(folder):
    tensors, name = load_file(folder / "model.safetensors"), "model.layers.1.block_sparse_moe.experts.3.w2.weight"
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    for changed, cause in [
        ({key: tensor for key, tensor in tensors.items() if key != name}, f"lacks the tensor {name}"),
        (tensors | {"extra": torch.ones(1)}, "unknown tensor extra"),
        (tensors | {name: tensors[name].to(torch.int8)}, "quantised"),
    ]:
        save_file(changed, folder / "model.safetensors")
        with pytest.raises(MoelmError, match=cause):
            moelm.load(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(MoelmError, match="only safetensors"):
        moelm.load(folder)


def test_an_outside_tokenizer_keeps_its_conventions(folder, tmp_path):
    edit(folder / "generation_config.json", eos_token_id=[0, 7])
    lm = moelm.load(folder, "cpu")
    assert (lm.tokenizer.opening, lm.tokenizer.ends) == ([], [0, 7])
    assert lm.tokenizer.encode_prompts(["", "<|endoftext|>"]) == [[0], [0]]
    trace = lm.trace("The cat")
    assert torch.equal(trace.experts[:, 1], lm.model(trace.tokens[None])[1][1].experts)
    assert trace.loss.isnan().tolist() == [True] + [False] * (len(trace.tokens) - 1)
    assert lm.trace("").experts.shape == (0, 2, 2)

    backend = lm.tokenizer.backend
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="! $A", special_tokens=[("!", 1)])
    backend.save(str(folder / "tokenizer.json"))
    open_checkpoint(folder).tokenizer().save(tmp_path)
    assert type(lm.tokenizer).load(tmp_path).marks == ([1], [0, 7], True)


def test_a_tokenizer_by_hub_name_has_the_conventions_of_its_folder(folder, tmp_path, monkeypatch):
    def download(name, patterns):
        for pattern in patterns:
            for file in folder.glob(pattern):
                shutil.copy(file, cache)
        return cache

    (cache := tmp_path / "cache").mkdir()
    monkeypatch.setattr(from_hf, "download", download)
    edit(folder / "generation_config.json", eos_token_id=[0, 7])
    assert open_tokenizer("owner/name").marks == open_tokenizer(str(folder)).marks == ([], [0, 7], True)
    assert not list(cache.glob("*.safetensors"))
