"""The reference is generated from docstrings, so those must be whole and in the manual's words."""

import ast
import inspect
import re
import runpy
from pathlib import Path

import pytest

import torchcp_lite as cp

ROOT = Path(__file__).parent.parent
MODULES = [cp, cp.callbacks, cp.hf, cp.metrics, cp.plots, cp.report, cp.scores]
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SHOWN = runpy.run_path(str(ROOT / "docs" / "conf.py"))["shown"]
DOCUMENTED = PUBLIC | {
    f"{name}.{member}": getattr(item, member)
    for name, item in PUBLIC.items()
    for member in (dir(item) if inspect.isclass(item) else ())
    if SHOWN(item, member)
}


def arguments(item):
    is_error = inspect.isclass(item) and issubclass(item, Exception)
    if is_error or isinstance(item, property):
        return []
    return [name for name in inspect.signature(item).parameters if name != "self"]


def messages():
    """Give each text in the source but docstrings, with an ellipsis for what is filled in."""
    for path in (ROOT / "torchcp_lite").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                yield "".join(v.value if isinstance(v, ast.Constant) else "…" for v in node.values)
            elif isinstance(getattr(node, "value", None), str) and node not in docstrings:
                yield node.value


def dropped_words(text):
    prose = re.sub(r"```.*?```|`+[^`]*`+|>>> .*?\n| rows:", "", text, flags=re.S)
    return re.findall(
        r"\b(?:rows?|room|answers?|parts?|working unit|whatever learns)\b", prose, re.I
    )


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^   (\w+)$", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), re.M)
    assert sorted(listed) == sorted(PUBLIC)


def test_every_public_argument_is_described():
    missing = [
        (name, argument)
        for name, item in DOCUMENTED.items()
        for argument in arguments(item)
        if not re.search(rf"^ +{argument}: \S", inspect.getdoc(item), re.M)
    ]
    assert missing == []


@pytest.mark.parametrize(
    "texts",
    [
        lambda: (page.read_text(encoding="utf-8") for page in PAGES),
        lambda: map(inspect.getdoc, DOCUMENTED.values()),
        lambda: (text for text in messages() if " " in text),
    ],
    ids=["pages", "docstrings", "messages"],
)
def test_the_words_are_those_of_the_glossary(texts):
    assert [(found, text[:80]) for text in texts() if (found := dropped_words(text))] == []


def test_troubleshooting_quotes_messages_that_exist():
    page = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    quoted, source = re.findall(r"\*\*“(.*?)”\*\*", " ".join(page.split())), "\n".join(messages())
    assert len(quoted) > 50
    pieces = [piece.strip() for quote in quoted for piece in quote.split("…")]
    assert [piece for piece in pieces if piece not in source] == []
