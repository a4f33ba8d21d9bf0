"""The commands and Python of the README and the manual, run as they are written but on a tiny model."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from moelm.cli import main
from moelm.config import Settings
from tests.helpers import SMALL

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *(f"docs/{name}.md" for name in ("data", "generation", "analysis", "moe", "interop"))]
TINY = [*SMALL[4:], "model.max_seq_len=128", "train.steps=3"]


def test_every_snippet_runs(corpus, tmp_path, monkeypatch):
    """In order and in one folder, as a reader would: later pages use what earlier ones made."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("builtins.input", lambda prompt: (_ for _ in ()).throw(EOFError))
    (tmp_path / "notes").mkdir()
    shutil.copy(corpus, "notes")
    for name, text in {"my-text.txt": corpus.read_text(), "reviews.csv": "text\nFine.", "prompts.txt": "The"}.items():
        Path(name).write_text(text)
    n_run = 0
    for page in PAGES:
        if page == "docs/data.md":  # It starts afresh.
            shutil.rmtree("checkpoints")
        for language, code in re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL):
            if language == "python":
                exec(code, {})
                n_run += 1
            for line in re.findall(r"^moelm (.*)", code, re.MULTILINE):
                words = shlex.split(line, comments=True)
                if words[0] == "train":
                    words += TINY + list(SMALL[:3]) * ("--init" not in words)
                with pytest.raises(SystemExit) as stopped:
                    main(words)
                assert not stopped.value.code, line
                n_run += 1
    assert n_run >= 20


def test_the_settings_page_names_every_setting():
    page = (ROOT / "docs/settings.md").read_text("utf-8")
    assert [key for key in Settings().flat() if f"`{key.split('.')[1]}`" not in page] == []


def test_every_link_leads_to_a_file():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page.name, target)
