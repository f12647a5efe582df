"""The examples, the manual's code, and the layers."""

import ast
import re
import runpy
import subprocess
import sys
import tomllib

import matplotlib.pyplot as plt
import pytest
from support import ROOT

PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]
LAYERS = [
    "errors",
    "overlap",
    "data",
    "terms",
    "progress",
    "table",
    "result",
    "compiler",
    "certificate",
    "solvers",
    "reductions",
    "engine",
    "subsets",
    "families",
    "calls",
    "model",
    "combinatorial",
    "study",
    "plot",
    "sklearn",
]


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.stem)
def test_an_example_runs_and_draws_its_picture(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    plt.close("all")
    if script.stem == "quickstart":
        assert "optimal" in capsys.readouterr().out
    else:
        assert (tmp_path / f"{script.stem}.png").exists() and (ROOT / f"docs/pictures/{script.stem}.png").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": __name__}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(block, str(page), "exec"), scope)
    plt.close("all")
    assert "lf" in scope


def test_imports_point_down_the_layers():
    for file in (ROOT / "lossform").rglob("*.py"):
        layer = file.relative_to(ROOT / "lossform").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if layer != "__init__" and isinstance(node, ast.ImportFrom) and node.module.startswith("lossform."):
                assert LAYERS.index(node.module.split(".")[1]) <= LAYERS.index(layer), f"{file}: {node.module}"


def test_every_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    listed = project["dependencies"] + [name for extra in project["optional-dependencies"].values() for name in extra]
    declared = {re.match(r"[\w-]+", name)[0] for name in listed} | {"sklearn", "mpl_toolkits"} | sys.stdlib_module_names
    for file in (ROOT / "lossform").rglob("*.py"):
        assert set(re.findall(r"^ *(?:from (?=\S+ import)|import )(\w+)", file.read_text("utf-8"), re.M)) <= declared, (
            file
        )


def test_a_fit_loads_no_extra():
    code = "import sys, lossform; lossform.fit([1, 2, 4], [1, 3, 4]); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"dask", "formulaic", "loky", "matplotlib", "pandas", "sklearn"} & set(loaded)
