"""Files from the Hugging Face hub."""

from pathlib import Path

from moelm.errors import MoelmError, first_line

ADVICE = "download its files elsewhere, and give their folder instead"


def download(name: str, patterns: list[str]) -> Path:
    """The folder, in the hub's cache, that holds a model's files of these patterns, or its one file of this name."""
    from huggingface_hub import hf_hub_download, snapshot_download

    fault = network_fault()
    try:
        if len(patterns) == 1:
            return Path(hf_hub_download(name, patterns[0], local_files_only=bool(fault))).parent
        return Path(snapshot_download(name, allow_patterns=patterns, local_files_only=bool(fault)))
    except Exception as error:  # The hub's client and the network each raise their own kinds.
        raise MoelmError(f"cannot fetch {name} ({fault or first_line(error)[:150]}); {ADVICE}") from error


def network_fault() -> str:
    """Why the hub cannot be reached; empty if it can. One quick request, where its clients retry at length."""
    from huggingface_hub import constants, get_session

    try:
        get_session().head(constants.ENDPOINT, timeout=5)
    except Exception as error:
        return f"the hub cannot be reached: {first_line(error)[:150]}"
    return ""
