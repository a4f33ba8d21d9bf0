"""The `python` corpus: the running interpreter's standard library, as code and as prose."""

import ast
import sysconfig
import tokenize
import warnings
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from moelm.data.documents import Document

# Tests, generated tables and other people's packages.
LEFT_OUT = ("test", "idle_test", "site-packages", "dist-packages", "encodings", "pydoc_data", "_sysconfig", "config-")
Documented = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef


def python_documents() -> Iterator[Document]:
    """Each module gives its code and its docstrings apart, so that held-out prose is not also training code."""
    from pydoc_data.topics import topics

    for topic in dict.fromkeys(topics.values()):
        yield Document(topic, "prose")
    for path in _modules(Path(sysconfig.get_path("stdlib"))):
        with tokenize.open(path) as stream, warnings.catch_warnings(action="ignore"):
            source = stream.read()
            module = ast.parse(source)
        lines, docstrings = source.split("\n"), []
        docstring_lines: set[int] = set()
        for node in _definitions(module):
            if docstring := ast.get_docstring(node):
                docstrings.append(docstring)
                if len(node.body) > 1:
                    docstring_lines.update(range(node.body[0].lineno - 1, node.body[0].end_lineno or 0))
        code = "\n".join(line for number, line in enumerate(lines) if number not in docstring_lines)
        documents = Document(code.lstrip("\n"), "code"), Document("\n\n".join(docstrings), "prose")
        yield from (document for document in documents if document.text.strip())


def _modules(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if not path.name.startswith(LEFT_OUT):
            yield from _modules(path) if path.is_dir() else [path] * (path.suffix == ".py")


def _definitions(node: Documented) -> Iterator[Documented]:
    return chain([node], *(_definitions(child) for child in node.body if isinstance(child, Documented)))
