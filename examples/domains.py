"""A language model on several domains, ending in the picture of which experts each domain uses.

python examples/domains.py                                       # the built-in code and prose
python examples/domains.py medical=abstracts.jsonl legal=cases/ code=src/
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import moelm
from moelm.data.prepare import prepare
from moelm.data.sources import Reader
from moelm.train import open_run

SHAPE = ["model.d_model=64", "model.n_layers=2", "train.seq_len=64", "train.batch_size=24"]
MODELS = {"dense": ["moe.n_experts=1", "moe.d_expert=128"], "MoE": ["moe.n_experts=8", "moe.d_expert=64"]}
SHADES = " ░▒▓█"


def main(sources: list[str], steps: int, html: str | None, scratch: Path) -> None:
    data = prepare(Reader(sources), scratch / "tokens", vocab_size=1024)
    for name, settings in MODELS.items():
        with open_run("nano", [data.folder], scratch / name, [*SHAPE, *settings, f"train.steps={steps}"]) as trainer:
            *_, last = (update.record for update in trainer)
        scores = ", ".join(f"{domain!r} {each['bits_per_byte']:.3f}" for domain, each in last["val_domains"].items())
        print(f"{name:<6} held-out bits per byte {last['val_bits_per_byte']:.3f}: {scores}")

    analysis = moelm.load(scratch / "MoE").analyze(data.folder)
    for layer, figures in enumerate(analysis.layers):
        print(f"\nlayer {layer}: the share of a domain's tokens that use each expert; chance is 25%")
        print(" " * 14 + "".join(f"{expert:>7}" for expert in range(8)))
        for domain, shares in figures["domain_specialisation"].items():
            print(f"{domain!r:<14.14}" + "".join(f" {SHADES[min(4, int(8 * s))] * 2}{s:4.0%}" for s in shares))
    if html:
        analysis.save_html(html)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sources", nargs="*", default=["python"], metavar="[LABEL=]SOURCE")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--html", metavar="FILE", help="also write the full report")
    args = parser.parse_args()
    try:
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            main(args.sources, args.steps, args.html, Path(folder))
    except moelm.MoelmError as error:
        raise SystemExit(f"error: {error}") from error
