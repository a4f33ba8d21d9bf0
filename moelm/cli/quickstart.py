import shlex
import sys
from itertools import count
from pathlib import Path
from shutil import which
from typing import Annotated

from typer import Option

from moelm.cli.analyze import analyze
from moelm.cli.generate import generate
from moelm.cli.options import SOURCE_HELP, Device, Dtype, Encoding, Overrides, TextFields
from moelm.cli.output import printable
from moelm.cli.train import train

# Half-size batches learn more in so short a time, and compiling would take most of it.
ON_A_CPU = ("nano", "train.batch_size=8", "train.minutes=1.6")
ON_A_GPU = ("tiny", "train.batch_size=16", "train.minutes=0.75")
PROMPT = "def add(self, item):\n"


def quickstart(
    overrides: Overrides = None,
    data: Annotated[str, Option(metavar="SOURCE", help=SOURCE_HELP)] = "python",
    out: Annotated[Path | None, Option(metavar="DIR", help="By default a new one under checkpoints/.")] = None,
    text_fields: TextFields = None,
    encoding: Encoding = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
) -> None:
    """Train a small model in about two minutes, then show its text and its routing."""
    from moelm.api import load
    from moelm.data.store import TokenData
    from moelm.hardware import choose_device
    from moelm.train.folder import PREPARED

    names = (Path("checkpoints", "quickstart" + f"-{number}" * (number > 1)) for number in count(1))
    out = out or next(name for name in names if not name.exists())
    preset, *settings = ON_A_GPU if choose_device(device).type == "cuda" else ON_A_CPU
    settings += ["train.passes=4", "train.compile=false", "train.eval_every=1_000_000", *(overrides or ())]

    _heading("Training")
    train(preset, [data], out, settings, text_fields=text_fields, encoding=encoding, device=device, dtype=dtype)
    _heading("A sample")
    prompt = PROMPT if data == "python" else ""
    generate(out, [prompt], max_tokens=80, temperature=0.7, top_k=40, seed=0, device=device, dtype=dtype)
    _heading("Its routing")
    lm = load(out, device, dtype)
    text = prompt + lm.generate(prompt, max_tokens=20, temperature=0.7, top_k=40, seed=0) or "The end"
    analyze(out, text=text, device=device, dtype=dtype)
    tokens, report = str(out / PREPARED) if (out / PREPARED).exists() else data, out / "report.html"
    held_out = [tokens] if TokenData(Path(tokens)).n_tokens("val") else []
    analysis = lm.analyze(*held_out, text=text, max_bytes=600_000)
    analysis.ablate(2048)
    analysis.saturate()
    analysis.save_html(report)

    _heading("Next")
    print(printable(f"Open the routing report in a browser: {report.resolve().as_uri()}"))
    # Where the environment is not activated, as under scripts/quickstart.sh, `moelm` alone would not be found.
    program = "moelm" if which("moelm") else shlex.join([sys.executable, "-m", "moelm"])
    run = shlex.quote(str(out))
    for command in (
        f"generate {run} --prompt 'class ' --show-experts",
        f"analyze {run} --text 'Return the sum of two numbers.'",
        f"analyze {run} {shlex.quote(tokens)} --table routing.parquet",
        f"train {preset} --data YOUR_TEXT --out checkpoints/mine",
    ):
        print(printable(f"{program} {command}"))


def _heading(title: str) -> None:
    print(f"\n== {title} ==", flush=True)
