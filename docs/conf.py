"""Sphinx's settings. The source folder is the repository, so links work there and on the site."""

import pathlib
import runpy
import shutil

import functrace

DOCS = pathlib.Path(__file__).parent
# A page under docs/ that is not listed here fails the build.
NAVIGATION = {
    "Getting started": "quickstart tutorial",
    "Guides": "transforms sizes control-flow optimizers catalogue attention sparse files"
    " debugging profiling",
    "Coming from JAX": "porting libraries coverage jaxprs",
    "Hardware and speed": "devices wgpu"
    " sharding partitioning distributed performance gpu-performance",
    "Reference": "reference settings limits ../CHANGELOG",
    "Development": "architecture ../CONTRIBUTING",
}

project, release, copyright = "functrace", functrace.__version__, "the functrace authors"
extensions = ["myst_nb"]
root_doc = "README"
include_patterns = ["*.md", "docs/*.md", "docs/*.ipynb", "docs/reference/*.md"]
exclude_patterns = ["build", ".*"]
myst_enable_extensions = ["colon_fence"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # the notebook is saved with its outputs, and a test runs it
smartquotes = False
toc_object_entries_show_parents = "hide"
python_maximum_signature_line_length = 120
html_theme = "furo"
html_title = "functrace"
html_use_index = html_domain_indices = False  # the search finds every name


def write_reference(app):
    pages, folder = runpy.run_path(str(DOCS / "api_pages.py"))["pages"](), DOCS / "reference"
    folder.mkdir(exist_ok=True)
    for stale in (path for path in folder.glob("*.md") if path.stem not in pages):
        stale.unlink()
    for name, text in pages.items():
        path = folder / f"{name}.md"
        if not path.exists() or path.read_text("utf-8") != text:  # else Sphinx need not read it
            path.write_text(text, "utf-8")


def add_navigation(app, name, source):
    """Here and not in the pages, which are also read as plain Markdown."""
    if name == root_doc:
        for caption, pages in NAVIGATION.items():
            entries = "".join(f"docs/{page}\n" for page in pages.split())
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}```\n"
    elif name == "docs/reference":
        source[0] += "\n```{toctree}\n:glob:\n:titlesonly:\n\nreference/*\n```\n"


def add_front_page(app, error):
    if not error:
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app):
    app.connect("builder-inited", write_reference)
    app.connect("source-read", add_navigation)
    app.connect("build-finished", add_front_page)
