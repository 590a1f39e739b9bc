"""The shape of the package: no circles, a short path for a gradient, and names kept in place."""

import ast
import graphlib
import sys
import threading
from pathlib import Path

import grimp
import pytest

import hvdp
from tests.harness import ROOT, on_ranks


def test_no_file_lies_in_an_import_circle():
    # grimp also sees imports inside functions and under TYPE_CHECKING.
    graph = grimp.build_graph("hvdp", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100


def files_in_a_steady_step():
    import torch

    import hvdp.torch as hvd

    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(6)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), groups=3)
    hvd.broadcast_parameters(model, 0)
    package, files = Path(hvdp.__file__).parent, set()

    def record(frame, event, _):
        path = Path(frame.f_code.co_filename)
        thread = threading.current_thread()
        is_on_the_path = thread is threading.main_thread() or thread.name.startswith("hvdp-set")
        if event == "call" and is_on_the_path and is_steady and path.is_relative_to(package):
            files.add(str(path.relative_to(package)))

    is_steady = False
    threading.setprofile(record)
    sys.setprofile(record)
    try:
        for step in range(14):
            is_steady = step > 9  # the replicas are compared after steps 8 and 16
            optimizer.zero_grad()
            model(torch.randn(4, 64)).sum().backward()
            optimizer.step()
    finally:
        is_steady = False
        sys.setprofile(None)
        threading.setprofile(None)
    return sorted(files)


def test_a_steady_training_step_runs_code_in_few_files():
    for files in on_ranks(2, files_in_a_steady_step):
        assert "transport/shm.py" in files and len(files) <= 14, files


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
