import json
import shlex
import sys
from io import BytesIO, TextIOWrapper
from urllib.request import urlopen

import pytest

import moelm
from moelm.cli import main
from moelm.data.documents import passages
from moelm.evaluate import evaluate
from moelm.moe import portable
from tests.helpers import SMALL

BENCH = (*SMALL, "model.vocab_size=320", "train.compile=false", "--rounds=1", "--device=cpu", "--dtype=fp32")


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder; gives its stdout, parsed if it is JSON, or else its error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("moelm.bench.timing.ROUND_SECONDS", 0.01)

    def call(*words, fails=False):
        with pytest.raises(SystemExit) as stopped:
            main([str(word) for word in words])
        out, call.stderr = capsys.readouterr()
        assert bool(stopped.value.code) == fails, (stopped.value.code, call.stderr)
        return stopped.value.code if fails else json.loads(out) if "--json" in words else out

    return call


def test_the_main_job(cli, corpus):
    texts = [json.loads(line)["text"] for line in corpus.read_text().splitlines()]
    prepared = cli("prepare", corpus, "--out", "d", "--vocab-size", 300, "--json")
    assert (prepared["documents"], prepared["bytes"]) == (200, len("".join(texts).encode()))

    trained = cli("train", "nano", "--data", "d", "--out", "r", *SMALL, "train.steps=12", "--device=cpu", "--json")
    assert (trained["step"], trained["backend"]) == (12, "portable")
    assert trained["tokens_per_second"] > 0
    assert "backend  portable" in cli.stderr
    assert cli("eval", "r", "d", "--json")["loss"] == pytest.approx(trained["val_loss"], rel=0.01)
    assert cli("eval", "r/step-000012", corpus, "--json")["tokens"] == prepared["tokens"]
    assert cli("prepare", corpus, "--out", "again", "--tokenizer", "r", "--json") == prepared
    assert cli("inspect", "r", "--json")["total_parameters"] == sum(
        p.numel() for p in moelm.load("r").model.parameters()
    )


def test_inspect_gives_mixtral_s_published_size(cli):
    out = cli("inspect", "mixtral-8x7b")
    assert "46.7B" in out
    assert "12.9B" in out


def test_generate_prints_what_it_returns_as_data(cli, run):
    words = ("generate", run, "--prompt", "The", "--prompt", "3 +", "--max-tokens", 9, "--seed", 1, "--top-p", 0.9)
    first, second = cli(*words, "--show-experts", "--json")["completions"]
    assert cli(*words) == f"The{first['text']}\n\n---\n3 +{second['text']}\n"
    assert len(first["experts"]) == len(first["tokens"]) == 9
    assert f"[{first['experts'][-1][0][0]}]\n\n---" in cli(*words, "--show-experts", "--layer", 0)


def test_analyze_gives_data_and_colours(cli, run, data, monkeypatch):
    trace = moelm.load(run).trace("The cat")
    result = cli("analyze", run, "--text", "The cat", "--json")
    assert result["trace"]["experts"] == trace.experts.tolist()
    assert [sum(layer["load"]) for layer in result["layers"]] == pytest.approx([1, 1])
    assert cli("analyze", run, data.folder, "--json")["documents"] == data.manifest["splits"]["val"]["documents"]
    out = cli("analyze", run, "--text", "The cat")
    for layer in range(2):
        assert (
            "".join(f"{p}[{e}]" for p, e in zip(trace.pieces, trace.experts[:, layer, 0].tolist(), strict=True)) in out
        )

    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert f"m{trace.pieces[0]}\x1b[0m" in cli("analyze", run, "--text", "The cat")


def test_users_text_never_acts_on_the_terminal(cli, run, tmp_path):
    hostile = "\x1b[2J[red]:smile:\x07"
    (tmp_path / "a.json").write_text(json.dumps([{"text": hostile, "domain": hostile}]))
    for out in (
        cli("generate", run, "--prompt", hostile, "--max-tokens", 1),
        cli("eval", run, "a.json"),
        cli("prepare", "a.json", "--out", "d"),
        cli("eval", run, hostile, fails=True),
    ):
        assert r"\x1b[2J[red]:smile:\x07" in out
    assert "\x1b" not in cli("analyze", run, "a.json")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("prepare missing.txt --out o", "no such file or folder: missing.txt"),
        ("prepare empty.txt --out o", "corpus is empty"),
        ("prepare CORPUS --out o --vocab-size 10", "from 257"),
        ("prepare CORPUS --out o --tokenizer no.json", "cannot load the tokenizer no.json"),
        ("prepare CORPUS --out o --encoding klingon", "unknown encoding"),
        ("train nano --data empty.txt --out o", "corpus is empty"),
        ("train nanno --data CORPUS --out o", "did you mean nano"),
        ("train nano --data CORPUS --out o moe.n_expert=4", "moe.n_expert"),
        ("train nano --data CORPUS --out o model.n_heads=5", "model.n_heads"),
        ("train mixtral-8x7b --data CORPUS --out o", "GiB"),
        ("train nano --data CORPUS --out o --device quantum", "device quantum"),
        ("train nano --data CORPUS --out empty.txt", "is a file"),
        ("generate nowhere", "no such checkpoint: nowhere"),
        ("generate .", "not a checkpoint"),
        ("generate RUN --dtype fp8", "unknown dtype"),
        ("generate RUN --layer 2", "no layer 2"),
        ("generate RUN --max-tokens 0", "max-tokens"),
        ("generate RUN --prompt-file empty.txt", "no prompt in empty.txt"),
        ("generate RUN --force-expert 3", "LAYER:EXPERT"),
        ("analyze RUN", "nothing to analyze"),
        ("analyze RUN --text a --html empty.txt", "not a routing report"),
        ("export RUN empty.txt --format gguf", "already exists"),
        ("import . o", "not a checkpoint"),
        ("experts grow RUN o --experts 6 --tokens 256", "multiple"),
        ("experts prune RUN o --experts 2", "needs --data"),
        ("train nano --data CORPUS --out o parallel.experts=2", "torchrun"),
        ("inspect nano --gpus 3 parallel.experts=3", "moe.n_experts (8) must be a multiple"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(cli, corpus, run, tmp_path, command, cause):
    (tmp_path / "empty.txt").touch()
    message = cli(*({"CORPUS": corpus, "RUN": run}.get(word, word) for word in command.split()), fails=True)
    assert message.startswith("error: ")
    assert cause in message
    assert "\n" not in message
    assert [path.name for path in tmp_path.iterdir()] == ["empty.txt"]


def test_quickstart_ends_with_commands_that_work(cli, corpus):
    out = cli("quickstart", "--data", corpus, "--device=cpu", "train.steps=3", *SMALL[:4], "train.seq_len=128")
    assert out.index("A sample") < out.index("layer 1") < out.index("Next")
    report, *commands, train = out.split("== Next ==\n")[1].splitlines()
    assert b"Routing in quickstart" in urlopen(report.split()[-1]).read()
    for words in map(shlex.split, commands):
        assert cli(*words[words.index("moelm") + 1 :])
    assert "YOUR_TEXT" in train


def test_prompts_come_from_files_stdin_and_a_dialogue(cli, run, tmp_path, monkeypatch):
    def prompts(*words):
        return [each["prompt"] for each in cli("generate", run, "--max-tokens=2", "--json", *words)["completions"]]

    (tmp_path / "p.txt").write_text("The café\r\n\r\n1 +\r\n", "utf-16", newline="")
    (tmp_path / "p.jsonl").write_text('{"prompt": "a\\nb"}')
    assert prompts("--prompt-file=p.txt", "--samples=2") == ["The café", "The café", "1 +", "1 +"]
    assert prompts("--prompt-file=p.jsonl") == ["a\nb"]
    monkeypatch.setattr(sys, "stdin", TextIOWrapper(BytesIO(b"x\ny")))
    assert prompts("--prompt-file=-") == ["x", "y"]
    monkeypatch.setattr(sys, "stdin", TextIOWrapper(BytesIO(b"The cat\n" + b"~" * 99 + b"\n3 +\n")))
    out = cli("generate", run, "--interactive", "--max-tokens=1")
    assert out.startswith("The cat")
    assert "\n3 +" in out
    assert "has 99 tokens" in cli.stderr


def test_a_model_goes_out_comes_back_changes_and_trains_on(cli, run, corpus):
    loss = cli("eval", run, corpus, "--json")["loss"]
    assert cli("export", run, "hf", "--format=hf", "--json")["type"] == "mixtral"
    cli("import", "hf", "back")
    assert cli("eval", "hf", corpus, "--json")["loss"] == cli("eval", "back", corpus, "--json")["loss"] == loss
    cli("prepare", corpus, "--out=d", "--tokenizer", run)
    assert cli("eval", "hf", "d", "--json") == cli("eval", run, "d", "--json")
    assert cli("inspect", run, "--gpus=2", "parallel.experts=2", "--json")["per_rank"]["all_to_all_bytes"]
    assert cli("eval", "back", corpus, "--disable-expert=0:1", "--json")["loss"] != loss
    assert "own text" in cli("experts", "grow", "back", "grown", "--experts=8", "--tokens=512")
    pruned = cli("experts", "prune", "grown", "pruned", "--experts=3", "--data", corpus, "--tokens=512", "--json")
    # So small a model may gain by pruning or lose, so each figure is compared with its own checkpoint's loss.
    for name, key in (("grown", "loss_before"), ("pruned", "loss_after")):
        lm = moelm.load(name, "cpu")
        sample = passages(lm.documents([corpus]), 512, lm.settings.train.seq_len)
        assert pruned[key] == pytest.approx(evaluate(lm.model, sample, lm.tokenizer)["loss"], abs=1e-5)
    assert pruned["loss_before"] != pruned["loss_after"]
    words = ("--init=pruned", "--data", corpus, "--out=r", *SMALL[4:], "train.steps=20", "--tensorboard", "--json")
    trained = cli("train", "nano", *words)
    assert (len(trained["load"][0]), trained["val_loss"] < 1.2) == (3, True)
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator").EventAccumulator(
        "r/tensorboard"
    )
    assert events.Reload().Scalars("loss")[-1].step == 20


def test_time_to_loss_finds_a_run_that_reaches_the_peer_s_loss(cli, data, tmp_path):
    result = cli("bench", "time-to-loss", *BENCH, "--data", data.folder, "--tokens=5000", "--plot=p.svg", "--json")
    ours, twin, peer = result["shown"]
    assert ours["loss"] <= peer["loss"] == min(run["loss"] for run in result["results"] if "peer" in run["name"])
    assert result["speedup"] == pytest.approx(result["recipe_gain"] * result["step_gain"])
    assert twin["name"] in (tmp_path / "p.svg").read_text()


@pytest.mark.parametrize("job", ["layer", "train", "decode"])
def test_bench_checks_then_times_every_contender(cli, data, job):
    result = cli("bench", job, "nano", *BENCH, "--data", data.folder, "--tokens=4", "--json")
    rows = {row["name"]: row for row in result["results"]}
    plain = "plain PyTorch, gather" if job == "decode" else "plain PyTorch, grouped_mm"
    assert {"moelm", plain, "transformers", "transformers, expert loop"} <= set(rows)
    for row in rows.values():
        assert row["speedup"] == pytest.approx(rows["moelm"]["tflops"] / row["tflops"])


@pytest.mark.parametrize("job", ["layer", "train"])
def test_bench_refuses_to_time_wrong_results(cli, data, job, monkeypatch):
    combine = portable._combine
    monkeypatch.setattr(portable, "_combine", lambda *inputs: 1.2 * combine(*inputs))
    assert "check failed" in cli("bench", job, *BENCH, "--data", data.folder, fails=True)
