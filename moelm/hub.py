"""Files from the Hugging Face hub."""

from pathlib import Path

from moelm.errors import MoelmError, first_line

ADVICE = "download its files elsewhere, and give their folder instead"


def download(name: str, patterns: list[str]) -> Path:
    """The folder, in the hub's cache, that holds a model's files of these patterns."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # The hub's client and the network each raise their own kinds.
        raise MoelmError(f"cannot fetch {name} ({first_line(error.__cause__ or error)[:150]}); {ADVICE}") from error


def require_reachable(what: str) -> None:
    """One quick request. `datasets` would retry for minutes."""
    from huggingface_hub import constants, get_session

    try:
        if not Path(what).exists():  # `datasets` also takes a local folder by that name.
            get_session().head(constants.ENDPOINT, timeout=5)
    except Exception as error:
        raise MoelmError(f"cannot reach the hub for {what} ({first_line(error)[:150]}); {ADVICE}") from error
