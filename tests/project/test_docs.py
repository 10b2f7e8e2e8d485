"""The code in the manual and in docstrings runs, and the manual is complete."""

import doctest
import functools
import importlib.util
import os
import re
import runpy
import sys
import types

import numpy as np
import pytest

import functrace as ft
from functrace.core.settings import SETTINGS
from functrace.kernels.backends.cuda.probe import why_cuda_is_unusable
from tests.support.processes import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
API = runpy.run_path(str(ROOT / "docs" / "api_pages.py"))


@pytest.fixture
def restored_settings():
    before = {name: getattr(ft.config, name) for name in SETTINGS}
    yield
    for name, value in before.items():
        ft.config.update(name, value)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch, restored_settings):
    """Its blocks share one namespace. One marked `gpu` needs that, and `mpi` is only parsed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "manual", module := types.ModuleType("manual"))
    text = page.read_text("utf-8")
    for block in re.finditer(r"^```python *(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        needs, source = block.groups()
        assert needs in ("", "gpu", "mpi")
        code = compile("\n" * text.count("\n", 0, block.start(2)) + source, str(page), "exec")
        if not needs or needs == "gpu" and not why_cuda_is_unusable():
            exec(code, vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\(([^):#]+)(?:#[^)]*)?\)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readme_shows_what_its_example_prints(capsys):
    text = (ROOT / "README.md").read_text("utf-8")
    source, printed = re.search(r"```python\n(.*?)```\s*```text\n(.*?)```", text, re.S).groups()
    exec(source, {})
    assert capsys.readouterr().out == printed


def test_the_tutorial_finds_its_mistakes_and_resumes(tmp_path, monkeypatch):
    nbclient, nbformat = map(pytest.importorskip, ["nbclient", "nbformat"])
    if not importlib.util.find_spec("flax"):  # importing it here would bring in JAX
        pytest.skip("needs Flax")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), *sys.path]))
    saved, fresh = (nbformat.read(ROOT / "docs" / "tutorial.ipynb", 4) for _ in range(2))
    # Which steps the tutorial's three rows show depends on their times.
    fresh.cells.append(nbformat.v4.new_code_cell("print(before.as_text(None))"))
    nbclient.execute(fresh, cwd=tmp_path)
    for notebook in saved, fresh:
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        text = "".join(output.get("text", "") for output in outputs)
        assert "div made a NaN.\n  at In[3]:3: return (x - centre)" in text
        assert "In[5]:2: centre = jnp.median" in text and "backward: h = nnx.relu" in text
        assert re.search(r"the same losses: True\ntest accuracy: 9\d%", text)


def test_the_reference_shows_signatures_prose_and_examples():
    pages = API["pages"]()
    entry = pages["functrace.numpy"].split("{py:function} pad")[1].split("::::")[0]
    assert entry.startswith("(array, pad_width, mode='constant'") and "```pycon\n>>> " in entry
    assert "{py:method} reshape(" in pages["functrace"]
    assert "## scipy.stats.norm" in pages["functrace.scipy.stats"]
    assert API["_prose"]("a*b <i> `c*d<`") == [r"a\*b &lt;i> `c*d<`"]


def test_every_public_function_has_a_docstring_of_its_own():
    inherited = None, "", functools.partial.__doc__
    values = {
        f"{m.__name__}.{n}": getattr(m, n) for m in API["public_modules"]() for n in m.__all__
    }
    ours = {name: x for name, x in values.items() if callable(x) and API["is_ours"](x)}
    assert [name for name, x in ours.items() if x.__doc__ in inherited] == []


def test_every_setting_is_documented():
    text = (ROOT / "docs" / "settings.md").read_text("utf-8")
    assert [name for name in SETTINGS if f"`{name}`" not in text] == []


def docstring_examples():
    """Each docstring once. doctest alone misses ufuncs, and functions that a factory made."""
    owners = [*API["public_modules"](), ft.Array, type(ft.numpy.zeros(1).at[0])]
    names = {"ft": ft, "jnp": ft.numpy}
    modules = [module for name, module in sys.modules.items() if name.startswith("functrace")]
    found = [test for m in modules for test in doctest.DocTestFinder().find(m, extraglobs=names)]
    tests = {test.docstring: test for test in found if test.examples}
    for owner in owners:
        for name in getattr(owner, "__all__", None) or dir(owner):
            doc = getattr(owner, name).__doc__
            is_foreign = name in vars(np) and doc == getattr(np, name).__doc__
            if isinstance(doc, str) and ">>>" in doc and doc not in tests and not is_foreign:
                label = f"{owner.__name__}.{name}"
                tests[doc] = doctest.DocTestParser().get_doctest(doc, names, label, None, 0)
    return tests


def test_the_examples_in_docstrings_hold(restored_settings):
    tests = docstring_examples()
    made = [ft.numpy.pad, ft.numpy.sqrt, ft.numpy.maximum, ft.Array.reshape, ft.lax.scatter]
    assert [function for function in made if function.__doc__ not in tests] == []
    runner = doctest.DocTestRunner()
    for test in tests.values():
        runner.run(test)
    assert runner.failures == 0
