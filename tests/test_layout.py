"""The shape of the project: which way imports run, what starts without torch, and what a wheel installs."""

import ast
import graphlib
import json
import shutil

import pytest
from toy_data import QUICK, ROOT, finish, start

from data_utils.classes import VOC_CLASSES
from faster_rcnn.presets import PRESETS

MAY_IMPORT = {
    "backbone": set(),
    "network_files": {"backbone"},
    "data_utils": set(),
    "train_utils": {"network_files", "data_utils"},
    "faster_rcnn": {"backbone", "network_files", "data_utils", "train_utils"},
}
OURS = {*MAY_IMPORT, "benchmarks", "tests", *(path.stem for path in ROOT.glob("*.py"))}


def imports_of(package):
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_run_one_way(package):
    names = set(imports_of(package))
    tops = {name.partition(".")[0] for name in names}
    assert tops & OURS == MAY_IMPORT[package] | {package}
    assert all(name.endswith("_Weights") for name in names if name.startswith("torchvision.models"))
    assert ("torch" in tops) == (package != "data_utils")


def test_no_file_imports_itself_through_others():
    files = {
        ".".join(p.relative_to(ROOT).with_suffix("").parts): p for top in MAY_IMPORT for p in (ROOT / top).rglob("*.py")
    }

    def imported(path):
        for node in ast.walk(ast.parse(path.read_bytes())):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                yield next(
                    filter(files.get, (f"{node.module}.{alias.name}", node.module, f"{node.module}.__init__")), ""
                )

    order = list(graphlib.TopologicalSorter({name: set(imported(path)) for name, path in files.items()}).static_order())
    assert order.index("train_utils.loop") < order.index("faster_rcnn.training.run")


def test_no_code_tests_a_models_name():
    paths = [path for top in MAY_IMPORT for path in (ROOT / top).rglob("*.py") if path.name != "presets.py"]
    texts = {
        node.value
        for path in paths
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant)
    }
    assert texts.isdisjoint({*PRESETS, "mobilenet", "resnet"}) and "custom" in texts


def test_help_and_the_data_commands_start_without_torch(toy):
    program = f"""
import contextlib, sys
from faster_rcnn.cli import COMMANDS, main
for command in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert main(["check", "--data_path", {str(toy)!r}]) == 0
assert "torch" not in sys.modules
"""
    assert "--time-limit" in finish(start("-c", program))


def test_the_class_file_is_vocs():
    assert json.loads((ROOT / "pascal_voc_classes.json").read_text()) == {n: k for k, n in enumerate(VOC_CLASSES, 1)}


def test_the_wheel_trains_outside_the_checkout(toy, tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    for package in MAY_IMPORT:
        shutil.copytree(ROOT / package, source / package)
    for path in (
        *ROOT.glob("*.py"),
        *(ROOT / name for name in ("pyproject.toml", "requirements.txt", "README.md", "LICENSE")),
    ):
        shutil.copy(path, source)
    finish(
        start("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", installed, source)
    )
    names = {path.stem for path in installed.iterdir()} & OURS
    assert names == {*MAY_IMPORT, "my_dataset", "transforms", "draw_box_utils"}
    assert [path.stem for path in installed.glob("bin/*")] == ["faster-rcnn"]
    flags = ["train", "--data-path", toy, "--epochs", 1, *QUICK]
    finish(start("-m", "faster_rcnn", *flags, cwd=tmp_path, PYTHONPATH=str(installed)))
    assert len([*tmp_path.glob("save_weights/mobilenet_v2_fpn-*/report.html")]) == 1
