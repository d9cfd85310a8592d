"""Sphinx's settings. The source is the whole repository, so that links work as in Markdown."""

import ast
import functools
import importlib
import inspect
import re
import sys
import textwrap
from pathlib import Path

from docutils import nodes
from sphinx.addnodes import literal_emphasis, pending_xref

import torchcp_lite

DOCS = Path(__file__).parent
sys.path.insert(0, str(DOCS))
gallery = importlib.import_module("gallery")

project = "torchcp_lite"
release = torchcp_lite.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/generated/*"]
myst_heading_anchors = 3
myst_enable_extensions = ["attrs_block"]
templates_path = [str(DOCS / "templates")]
html_theme, html_title = "furo", f"{project} {release}"
html_static_path, html_css_files = ["static"], ["site.css"]
html_copy_source = html_show_copyright = False
autodoc_typehints, autodoc_member_order = "description", "bysource"
autodoc_typehints_description_target = "documented_params"
python_use_unqualified_type_names = True

#: The methods that users call or define. Hooks of torch and Lightning are left out.
METHODS = re.findall(
    r"\w+",
    "fit forward __call__ update compute evaluate postprocess convert to_names distribution "
    "p_values predict predict_proba bounds reset wrap save_calibration load_calibration "
    "from_checkpoint to_onnx to_records plot save to_dict region",
)
#: What only these classes show, for those who write their own.
HOOKS = {
    "Calibrator": ["learn", "transform", "store"],
    "ClassScore": ["all_scores"],
    "PredictiveDistribution": ["cdf", "icdf", "sample"],
}
#: Only the library builds these, so the reference leaves their constructors out.
PRIVATE_CONSTRUCTORS = ("CalibrationReport", "Comparison", "ModelReport", "PredictiveDistribution")
#: The methods that the guides name without their class.
WRAPPER_METHODS = re.findall(
    r"\w+",
    "evaluate postprocess convert to_names to_records to_onnx save_calibration load_calibration "
    "from_checkpoint",
)
ATTRIBUTES = re.findall(
    r"\w+",
    "threshold temperature choice losses tuned_penalty current_alpha groups margin alarm reason "
    "evidence history stale info class_names rule calibrator head drift recommended code "
    "holds metrics weak_slices mean variance",
)


def shown(kind: type, name: str) -> bool:
    """Tell whether the reference has this member of a class."""
    member = getattr(kind, name, None)
    if isinstance(member, property):
        return name in ATTRIBUTES
    ours = str(getattr(member, "__module__", "")).startswith("torchcp_lite")
    return ours and name in METHODS + HOOKS.get(kind.__name__, [])


def members(module: str, name: str) -> list[str]:
    kind = getattr(__import__(module, fromlist=[name]), name)
    return [m for m in (*METHODS, *HOOKS.get(name, []), *ATTRIBUTES) if shown(kind, m)]


autosummary_context = {"shown_members": members}
suppress_warnings = ["config.cache"]  # it holds a function, and the build needs no cache


def add_navigation(app, name: str, source: list[str]) -> None:
    """Make the README's table of pages the sidebar, and give the gallery its pictures."""
    if name == root_doc:
        manual = source[0].split("## Manual")[1]
        for caption, links in re.findall(r"^\| (.*?) \| (\[.*)", manual, re.MULTILINE):
            pages = re.findall(r"\[(.*?)\]\((.*?)\.md\)", links)
            entries = "\n".join(f"{title} <{page}>" for title, page in pages)
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}\n```\n"
    elif name == "docs/examples":
        source[0] += gallery.overview()


def keep_numbers_whole(app, name: str, source: list[str]) -> None:
    """Keep a narrow column from breaking a number from its unit, or a shape in two."""
    if name == "docs/benchmarks":
        source[0] = re.sub(r"(?<=\d) (?=(µs|ms|s|MB)\b|×)|(?<= ×) ", "\N{NBSP}", source[0])


@functools.cache
def reference_targets() -> dict[str, str]:
    """Give the full name for each way in which the guides write a public name."""
    targets = {name: f"{project}.ConformalModel.{name}" for name in WRAPPER_METHODS}
    targets |= {f"wrapped.{name}": target for name, target in targets.items()}
    targets |= {
        f"{kind}.fit": f"{project}.{kind}.fit" for kind in ("ConformalModel", "SplitConformal")
    }
    for module in ("metrics", "hf", "plots", "report", "callbacks", ""):
        prefix = f"{module}." if module else ""
        for name in importlib.import_module(f"{project}.{prefix}".rstrip(".")).__all__:
            target = f"{project}.{prefix}{name}"
            targets[f"{prefix}{name}"] = targets[f"cp.{prefix}{name}"] = target
            # A bare "coverage" or "pipeline" is more often a key or another library's name.
            is_unambiguous = name[0].isupper() or name.endswith("_curve")
            if is_unambiguous or module not in ("metrics", "hf"):
                targets[name] = target
    return targets


def link_names(app, page: nodes.document) -> None:
    """Link the public names on a page to the reference, and the examples to the gallery."""
    targets = reference_targets()
    for code in list(page.findall(nodes.literal)):
        if isinstance(code.parent, (nodes.reference, nodes.title, pending_xref)):
            continue
        text = code.astext()
        example = re.match(r"(?:python -m )?examples[./](?:\w+[./])?(\w+?)(?:\.py| |$)", text)
        name = text.partition("(")[0]
        if example and (DOCS / "generated" / f"example_{example[1]}.md").exists():
            target = f"/docs/generated/example_{example[1]}"
            link = pending_xref(refdomain="std", reftype="doc", reftarget=target, refexplicit=True)
        elif name in targets:
            link = pending_xref(refdomain="py", reftype="obj", reftarget=targets[name])
        else:
            continue
        link["refdoc"] = app.env.docname
        # A link to a page keeps only the text within it, so the code's font must stay outside.
        link += nodes.inline(text=text)
        code[:] = [link]


def remove_brackets_around_dots(app, doctree: nodes.document, name: str) -> None:
    """Remove the brackets that Sphinx puts around the dots of ``Callable[..., Any]``."""
    for dots in list(doctree.findall(literal_emphasis)):
        if dots.astext() != "...":
            continue
        before, after = dots.previous_sibling(), dots.next_node(descend=False, siblings=True)
        if (before.astext(), after.astext()) == ("[", "]"):
            dots.parent.remove(before)
            dots.parent.remove(after)


ARRAY_LIKE = type("ArrayLike", (), {"__module__": "builtins"})


def keep_alias(app, function, is_bound: bool) -> None:
    """Show ``ArrayLike`` by its name. Python has put ``Any`` in its place, so read the source."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not (inspect.isfunction(function) and "ArrayLike" in function.__globals__):
        return
    if function.__code__.co_filename.startswith("<"):  # a dataclass has made it
        return
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    for argument in (*definition.args.args, *definition.args.kwonlyargs):
        if argument.annotation and "ArrayLike" in ast.unparse(argument.annotation):
            names = {**function.__globals__, "ArrayLike": ARRAY_LIKE}
            function.__annotations__[argument.arg] = eval(ast.unparse(argument.annotation), names)


def hide_constructor_signature(app, kind: str, name: str, *others) -> tuple[str, None] | None:
    """Show no signature for a class that users never construct."""
    if name.endswith(PRIVATE_CONSTRUCTORS):
        return "", None
    return None


def hide_constructor_arguments(app, kind: str, name: str, item, options, lines: list[str]) -> None:
    """Cut the arguments from the docstring of a class that users never construct."""
    if name.endswith(PRIVATE_CONSTRUCTORS):
        del lines[lines.index("Args:") :]


def setup(app) -> None:
    gallery.write_pages(DOCS / "generated")
    app.connect("source-read", add_navigation)
    app.connect("source-read", keep_numbers_whole)
    app.connect("doctree-read", link_names)
    app.connect("doctree-resolved", remove_brackets_around_dots)
    app.connect("autodoc-before-process-signature", keep_alias)
    app.connect("autodoc-process-signature", hide_constructor_signature, priority=0)
    app.connect("autodoc-process-docstring", hide_constructor_arguments, priority=0)
