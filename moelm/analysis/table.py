"""Traces as a Parquet table with a row per assignment."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from pyarrow.parquet import ParquetWriter, read_schema

from moelm.analysis.trace import Trace
from moelm.data.documents import grouped
from moelm.errors import MoelmError
from moelm.storage import atomic

SCHEMA = pa.schema(
    {
        **{"document": pa.int64(), "domain": pa.string(), "position": pa.int32(), "token_id": pa.int32()},
        **{"token": pa.string(), "start": pa.int32(), "end": pa.int32(), "loss": pa.float32()},
        **{"layer": pa.int32(), "entropy": pa.float32(), "choice": pa.int32(), "expert": pa.int32()},
        "weight": pa.float32(),
    }
)
ROW_GROUP = 1 << 19


def tabulated(traces: Iterable[Trace], path: Path) -> Iterator[Trace]:
    """Passes the traces on while it writes them. The file appears after the last; it replaces only such a table."""
    if path.exists() and not _is_ours(path):
        raise MoelmError(f"{path} exists and is not a routing table; choose another name")
    with atomic(path) as partial, partial.open("wb") as file, ParquetWriter(file, SCHEMA) as writer:
        for group in grouped(traces, lambda trace: trace.experts.numel(), ROW_GROUP):
            writer.write_table(rows(group))
            yield from group


def rows(traces: Sequence[Trace]) -> pa.Table:
    def joined(name: str) -> np.ndarray:
        return torch.cat([getattr(trace, name) for trace in traces]).numpy()

    experts, lengths = joined("experts"), [len(trace.tokens) for trace in traces]
    token, layer, choice = np.indices(experts.shape).reshape(3, -1)
    owner = np.repeat(np.arange(len(traces)), lengths)[token]
    columns = [
        np.array([trace.document for trace in traces])[owner],
        pa.array([trace.domain for trace in traces]).take(owner),
        np.concatenate([np.arange(length) for length in lengths])[token],
        joined("tokens")[token],
        pa.array(chain.from_iterable(trace.pieces for trace in traces), pa.string()).take(token),
        *joined("offsets")[token].T,
        joined("loss")[token],
        layer,
        joined("entropy")[token, layer],
        choice,
        experts.ravel(),
        joined("weights").ravel(),
    ]
    return pa.table(columns, schema=SCHEMA)


def _is_ours(path: Path) -> bool:
    try:
        return bool(read_schema(path).equals(SCHEMA))
    except (pa.ArrowException, OSError):
        return False
