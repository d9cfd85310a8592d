"""The docs' Python blocks run, and the reference is whole and in the manual's words."""

import ast
import inspect
import re
import runpy
from pathlib import Path

import pytest

import torchcp_lite as cp
from tests.support.paths import ROOT

MODULES = [cp, cp.callbacks, cp.hf, cp.metrics, cp.plots, cp.report, cp.scores]
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
WITHOUT_CODE = (
    "api",
    "benchmarks",
    "development",
    "examples",
    "integrations",
    "methods",
    "troubleshooting",
)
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
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    parameters = inspect.signature(item).parameters.values()
    return [stars.get(each.kind, "") + each.name for each in parameters if each.name != "self"]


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
        if not re.search(rf"^ +{re.escape(argument)}: \S", inspect.getdoc(item), re.M)
    ]
    assert missing == []


def test_no_property_begins_with_what_sphinx_would_take_for_its_type():
    properties = {name: item for name, item in DOCUMENTED.items() if isinstance(item, property)}
    first_lines = {name: inspect.getdoc(item).splitlines()[0] for name, item in properties.items()}
    assert [name for name, line in first_lines.items() if ":" in re.sub("``.*?``", "", line)] == []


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


def test_the_sidebar_has_every_page_once():
    manual = (ROOT / "README.md").read_text(encoding="utf-8").split("## Manual")[1]
    listed = [ROOT / name for name in re.findall(r"\]\((.*?)\)", manual)]
    assert sorted(listed) == sorted(PAGES[1:])


def test_each_example_has_a_picture_two_sentences_and_its_command():
    sections = runpy.run_path(str(ROOT / "docs" / "gallery.py"))["sections"]()
    examples = [example for section in sections.values() for example in section]
    files = set((ROOT / "examples").rglob("[a-z]*.py"))
    shared = {path for path in files if path.parent.name in ("common", "integrations")}
    assert {example.path for example in examples} == files - shared
    pictures = {path.stem for path in (ROOT / "docs" / "images" / "gallery").iterdir()}
    assert pictures == {example.name for example in examples}
    for example in examples:
        module = ".".join(example.path.relative_to(ROOT).with_suffix("").parts)
        assert f"python -m {module}" in example.commands
        assert len(re.findall(r"\.(?:\s|$)", example.summary)) == 2, example.name


def test_the_config_in_the_lightning_guide_is_the_file_that_it_names():
    page = (ROOT / "docs" / "lightning.md").read_text(encoding="utf-8")
    (shown,) = re.findall(r"^```yaml\n(.*?)^```", page, re.S | re.M)
    assert shown == (ROOT / "configs" / "lac.yaml").read_text(encoding="utf-8")


def test_the_changelog_begins_with_this_version():
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert re.search(r"^## (.*)", changelog, re.M)[1] == cp.__version__


def test_the_recipes_are_lines_of_the_scripts_at_the_pinned_versions():
    page = (ROOT / "docs" / "integrations.md").read_text(encoding="utf-8")
    scripts = [
        set(map(str.strip, path.read_text(encoding="utf-8").splitlines()))
        for path in (ROOT / "examples" / "integrations").glob("with_*.py")
    ]
    blocks = re.findall(r"^```py\n(.*?)^```", page, re.S | re.M)
    assert len(blocks) == len(scripts)
    for block in blocks:
        assert any(set(map(str.strip, block.splitlines())) <= script for script in scripts), block
    tried = re.findall(r"^\| \[([\w-]+)\]\S+ \| ([\d.]+) \|", page, re.M)
    pinned = re.findall(r'"([\w-]+)==([\d.]+)"', (ROOT / "pyproject.toml").read_text("utf-8"))
    assert sorted(tried) == pinned


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda p: p.name
)
def test_the_python_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.S | re.M)
    Path("page.py").write_text("\n".join(blocks), encoding="utf-8")
    runpy.run_path("page.py", run_name="__main__")
    assert blocks or page.stem in WITHOUT_CODE
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
