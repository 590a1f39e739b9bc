"""The shape of the package: no circles, and names kept in place."""

import ast
import graphlib

import grimp
import pytest

from tests.harness import ROOT


@pytest.mark.quick
def test_no_file_lies_in_an_import_circle():
    # grimp also sees imports inside functions and under TYPE_CHECKING.
    graph = grimp.build_graph("hvdp", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100


def test_only_compat_uses_private_names_of_torch():
    found = []
    for path in set((ROOT / "hvdp" / "torch").rglob("*.py")) - {ROOT / "hvdp/torch/compat.py"}:
        for node in ast.walk(ast.parse(path.read_text())):
            names = []
            if isinstance(node, ast.Attribute) and ast.unparse(node).startswith("torch."):
                names = [node.attr]
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
            private = [name for name in names if name[0] == "_" and name[1] != "_"]
            found += [f"{path.name}: {name}" for name in private]
    assert found == []


@pytest.mark.parametrize("loss", ["a function", "a convention"])
def test_a_missing_private_name_of_torch_is_named_with_its_feature_and_the_versions(loss):
    import runpy

    import torch

    with pytest.MonkeyPatch.context() as patch:
        if loss == "a function":
            patch.delattr(torch._C, "_current_graph_task_id")
            words = "_current_graph_task_id.*the end of backward"
        else:
            patch.setattr(torch.optim.Optimizer, "_patch_step_function", lambda self: None)
            words = "hooked.*wrapping an optimizer"
        with pytest.raises(ImportError, match=rf"PyTorch 2\.\d+.*{words}.*install PyTorch 2\."):
            runpy.run_path(str(ROOT / "hvdp/torch/compat.py"))
