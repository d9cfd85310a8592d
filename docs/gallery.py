"""The gallery: a page for each example, made from its docstring, its source and its picture.

python docs/gallery.py [NAME ...]

That runs the examples and keeps their pictures in docs/images/gallery. Building the site only reads
those. An example's docstring has a title, two sentences and its commands, as three paragraphs.

This script does not draw two of the pictures. The picture for `cli` is a plot that its `test`
command logs. The README's is cut from the report of `image_classifier` on Fashion-MNIST.
"""

import ast
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
PICTURES = ROOT / "docs" / "images" / "gallery"
FOLDERS = ("classification", "regression", "vision", "language", "serving")


class Example(NamedTuple):
    path: Path
    title: str
    summary: str
    commands: str
    #: What the docstring says after the commands.
    remarks: str

    @classmethod
    def read(cls, path: Path) -> "Example":
        title, summary, commands, *remarks = docstring(path).split("\n\n")
        return cls(path, title.rstrip("."), summary, commands, "\n\n".join(remarks))

    @property
    def name(self) -> str:
        return self.path.stem

    def page(self) -> str:
        """Give its page, which is to lie in docs/generated."""
        source = self.path.relative_to(ROOT).as_posix()
        configs = dict.fromkeys(re.findall(r"configs/\w+\.yaml", self.commands))
        listings = "\n".join(listing(name) for name in (source, *configs))
        return (
            f"# {self.title}\n\n{self.summary}\n\n"
            f"![A plot from the example: {self.title}](../images/gallery/{self.name}.png)\n\n"
            f"```sh\n{self.commands}\n```\n\n{listings}"
        )

    def card(self) -> str:
        """Give its picture and title as an item of a list, which links to its page."""
        picture = f"![](images/gallery/{self.name}.png)"
        return f"- [{picture} {self.title}](generated/example_{self.name}.md)"

    def draw(self) -> None:
        """Run its first command, and keep the picture that its docstring names, if it names one."""
        picture = re.search(r"It draws (\S+\.png)", self.remarks)
        if picture is None:
            return
        command = next(line for line in self.commands.splitlines() if line.startswith("python"))
        subprocess.run([sys.executable, *shlex.split(command)[1:]], cwd=ROOT, check=True)
        few_colours = Image.open(ROOT / picture[1]).convert("RGB").quantize()
        few_colours.save(PICTURES / f"{self.name}.png", optimize=True)


def listing(name: str) -> str:
    """Give the Markdown that shows a Python or YAML file of the repository."""
    language = Path(name).suffix.removeprefix(".")
    return f"```{{literalinclude}} /{name}\n:language: {language}\n:caption: {name}\n```\n"


def docstring(path: Path) -> str:
    return ast.get_docstring(ast.parse(path.read_text(encoding="utf-8"))) or ""


def sections() -> dict[str, list[Example]]:
    """Give the examples under the titles of their folders."""
    found = {}
    for folder in (ROOT / "examples" / name for name in FOLDERS):
        title = docstring(folder / "__init__.py").rstrip(".")
        found[title] = [Example.read(path) for path in sorted(folder.glob("[a-z]*.py"))]
    found["Config files"] = [Example.read(ROOT / "examples" / "cli.py")]
    return found


def write_pages(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for examples in sections().values():
        for example in examples:
            (folder / f"example_{example.name}.md").write_text(example.page(), encoding="utf-8")


def overview() -> str:
    """Give the cards of all the examples, for the end of docs/examples.md."""
    text = ""
    for title, examples in sections().items():
        cards = "\n".join(example.card() for example in examples)
        pages = "\n".join(f"generated/example_{example.name}" for example in examples)
        text += (
            f"\n## {title}\n\n{{.gallery}}\n{cards}\n\n```{{toctree}}\n:hidden:\n\n{pages}\n```\n"
        )
    return text


if __name__ == "__main__":
    PICTURES.mkdir(exist_ok=True)
    for examples in sections().values():
        for example in examples:
            if example.name in sys.argv[1:] or not sys.argv[1:]:
                example.draw()
