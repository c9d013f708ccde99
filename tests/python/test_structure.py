"""Who may import what, and where PyTorch's private names may stand."""

import ast
import graphlib
import re

import torch

import mtier
from tests.harness import ROOT

SOURCE = ROOT / "python_client"
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in (*SOURCE.rglob("*.py"), *SOURCE.rglob("*.pyi"))
}

# What the helpers use of these works on tensors and modules, or runs mtierctl, and reaches no bank.
UTILITIES = {
    f"mtier._{name}"
    for name in (
        *("aliases", "assign", "ctl_process", "cuda", "dtypes", "dynamo"),
        *("graphs", "layout", "lazy", "replace", "torch", "weak"),
    )
}
PRIVATE = re.compile(r"_(?!_)\w+")


def imports(tree):
    """Pairs of a module and a name in it, which is None for the whole module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield (whole, None) if whole in MODULES else (node.module, alias.name)


def defined(trees):
    """The names of functions and variables, and of the attributes that classes give themselves."""
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name):
                yield node.id
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                yield node.attr


def private_names(tree):
    """Its attributes and strings that are private names."""
    for node in ast.walk(tree):
        name = node.attr if isinstance(node, ast.Attribute) else getattr(node, "value", None)
        if isinstance(name, str) and PRIVATE.fullmatch(name):
            yield name


def test_no_imports_form_a_cycle():
    graph = {name: {module for module, _ in imports(tree)} for name, tree in MODULES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= MODULES.keys()


def test_the_helpers_reach_banks_only_through_the_public_api():
    helpers = {name: tree for name, tree in MODULES.items() if name.startswith("mtier.training")}
    public = {*mtier.__all__, "BankRef"}
    own = {*defined(helpers.values()), "_getframe", "_replace"}
    for helper, tree in helpers.items():
        for module, name in imports(tree):
            if module.partition(".")[0] == "mtier" and module not in {*helpers, *UTILITIES}:
                assert name in public, (helper, module, name)
        assert set(private_names(tree)) <= own, helper


def test_pytorchs_private_names_are_in_one_module():
    others = {name: tree for name, tree in MODULES.items() if name != "mtier._torch"}
    owners = (torch._C, torch.Tensor, torch.UntypedStorage, torch.nn.Module(), torch.cuda)
    theirs = {name for owner in owners for name in dir(owner)}
    theirs |= set(private_names(MODULES["mtier._torch"]))
    theirs -= set(defined(others.values()))
    for name, tree in others.items():
        paths = [f"{module}.{member}" for module, member in imports(tree)]
        paths += [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        assert not [path for path in paths if re.match(r"(torch|nn)[\w.]*\._(?!_)", path)], name
        assert not theirs.intersection(private_names(tree)), name
