"""Traces as a Parquet table with a row per assignment."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow.parquet import ParquetWriter, read_schema

from moelm.analysis.trace import Trace
from moelm.errors import MoelmError
from moelm.storage import atomic

SCHEMA = pa.schema(
    {
        "document": pa.int64(),
        "domain": pa.string(),
        "position": pa.int32(),
        "token_id": pa.int32(),
        "token": pa.string(),
        "layer": pa.int32(),
        "choice": pa.int32(),
        "expert": pa.int32(),
        "weight": pa.float32(),
    }
)
ROW_GROUP = 1 << 20


def tabulated(traces: Iterable[Trace], path: Path) -> Iterator[Trace]:
    """Passes the traces on while it writes them. The file appears after the last; it replaces only such a table."""
    if path.exists() and not _is_ours(path):
        raise MoelmError(f"{path} exists and is not a routing table; choose another name")
    with atomic(path) as partial, partial.open("wb") as file, ParquetWriter(file, SCHEMA) as writer:
        pending, n_rows = [], 0
        for number, trace in enumerate(traces):
            pending.append(_rows(trace, number))
            n_rows += len(pending[-1])
            if n_rows >= ROW_GROUP:
                writer.write_table(pa.Table.from_batches(pending))
                pending, n_rows = [], 0
            yield trace
        writer.write_table(pa.Table.from_batches(pending, SCHEMA))


def _rows(trace: Trace, number: int) -> pa.RecordBatch:
    position, layer, choice = np.indices(trace.experts.shape).reshape(3, -1)
    columns = [
        np.full(len(position), number),
        pa.repeat(trace.domain, len(position)),
        position,
        trace.tokens.numpy()[position],
        pa.array(trace.pieces, pa.string()).take(position),
        layer,
        choice,
        trace.experts.flatten().numpy(),
        trace.weights.flatten().numpy(),
    ]
    return pa.record_batch(columns, SCHEMA)


def _is_ours(path: Path) -> bool:
    try:
        return {"layer", "choice", "expert"} <= set(read_schema(path).names)
    except (pa.ArrowException, OSError):
        return False
