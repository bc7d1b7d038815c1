"""MkDocs hooks that generate the home page from the README, and an API page from each public module's `__all__`."""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
MODULES = ("jaxens", *(f"jaxens.{name}" for name in ("losses", "metrics", "sampling", "explain", "plot", "sklearn")))


def public_names():
    """Each module's `__all__` without its submodules."""
    package = griffe.load("jaxens", search_paths=[ROOT]).modules_collection
    return {
        module: [str(name) for name in package[module].exports if f"{module}.{name}" not in MODULES]
        for module in MODULES
    }


def api_page(module, names):
    overview = f"::: {module}\n    options: {{members: false, heading_level: 1}}"
    return "\n\n".join([overview, *(f"::: {module}.{name}" for name in names)])


def link_names(line, names):
    """Link each public name in a line of the index to its API entry. A table row may start with a module's name."""
    row = re.match(r"\| \[`(\w+)`\]", line)
    module = f"jaxens.{row[1]}" if row else "jaxens"

    def link(code):
        return f"[{code[0]}][{module}.{code[1]}]" if code[1] in names[module] else code[0]

    return re.sub(r"`(\w*)[^`]*`", link, line)


def on_files(files, config):
    readme = (ROOT / "README.md").read_text("utf-8")
    files.append(File.generated(config, "index.md", content=readme.replace("](docs/", "](")))
    for module, names in public_names().items():
        files.append(File.generated(config, f"api/{module}.md", content=api_page(module, names)))
    return files


def on_page_markdown(markdown, page, config, files):
    if page.file.src_uri != "reference.md":
        return markdown
    names = public_names()
    return "\n".join(link_names(line, names) for line in markdown.splitlines())


def on_post_page(output, page, config):
    """Drop the tooltips of type annotations, which name the private modules that define the types."""
    return re.sub(r' title="[^"]*\bjaxens\.[^"]*"', "", output)
