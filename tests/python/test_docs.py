"""The docs' examples work, their signatures are the real ones, and their links lead somewhere."""

import inspect
import os
import re
import subprocess

import pytest
import torch

import mtier
import xmem
from tests.daemon.wire import run_mtierd
from tests.harness import PATIENCE, ROOT, on_fake_driver

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# What the first word of a signature stands for.
OWNERS = {
    "mtier": mtier,
    "xmem": xmem,
    "fence": mtier.Fence,
    "fitted": mtier.Fitted,
    "parked": mtier.Parked,
    "pool": mtier.PinnedMemoryPool,
    "remote": mtier.RemoteTensor,
    "weights": mtier.OffloadedWeights,
}


def blocks(language):
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, text in enumerate(
            re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())
        )
    ]


def signatures():
    """Each name with its parameters, from `pyi` blocks and from the tables of functions."""
    text = "".join(page.read_text() for page in PAGES)
    name = rf"((?:{'|'.join(OWNERS)})\.[\w.]+)"
    stubs = "".join(re.findall(r"(?ms)^```pyi\n(.*?)^```", text))
    found = re.findall(rf"(?ms)^{name}\((.*?)\)(?: -> [^\n]*)?$", stubs)
    found += re.findall(rf"`{name}\(([^`]*)\)` \|", text)
    return {name: " ".join(parameters.split()) for name, parameters in found}


def build_model():
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1))


def surroundings():
    """What the examples take for granted."""
    model = build_model()
    with torch.device("meta"):
        model_on_meta = build_model()
    return {
        "torch": torch,
        "mtier": mtier,
        "build_model": build_model,
        "model": model,
        "model_on_meta": model_on_meta,
        "batch": torch.randn(8),
        "optimizer": torch.optim.AdamW(model.parameters()),
        "activations": [torch.ones(3)],
        "tensor": torch.ones(3),
        "x": torch.randn(64).cuda(),
    }


@pytest.mark.parametrize(("name", "parameters"), signatures().items(), ids=list(signatures()))
def test_a_signature_is_the_real_one(name, parameters):
    shown = inspect.signature(eval(f"lambda {parameters}: 0")).parameters.values()
    real = inspect.signature(eval(name, dict(OWNERS))).parameters.values()
    assert [(p.name, p.kind, p.default) for p in shown] == [
        (p.name, p.kind, p.default) for p in real if p.name != "self"
    ]


@pytest.mark.parametrize("module", [mtier, mtier.memory, mtier.cuda, xmem.mtier_sdk])
def test_each_public_function_has_its_signature_shown(module):
    functions = [name for name in module.__all__ if inspect.isroutine(getattr(module, name))]
    assert {f"{module.__name__}.{name}" for name in functions} - set(signatures()) == set()


@pytest.mark.gpu
@pytest.mark.parametrize("text", blocks("python"))
def test_python(text, connect):
    connect("name=ram,kind=host,size=256MiB,reserve=0", "name=spare,kind=gpu,size=64MiB")
    names = surroundings()
    if "use_mem_pool" in text and torch.__version__ < "2.8":
        pytest.skip("needs PyTorch 2.8")
    if "transformers" in text:
        names["transformers"] = pytest.importorskip("transformers")
    if 'share="llama"' in text:
        mtier.publish("llama", build_model())
    if "mtier.fit(" in text:
        names["model"].cuda()
    text = text.replace("1_000_000", "100")
    exec(text, names)


@pytest.mark.parametrize("text", blocks("toml"))
def test_configuration(text, tmp_path):
    # The machine need not be as large as the example's.
    small = re.sub(r"\d+[GT]iB", "64MiB", text).replace("/mnt/nvme", str(tmp_path))
    (tmp_path / "c.toml").write_text(small)
    checked = run_mtierd("--check", "--config", tmp_path / "c.toml", env=on_fake_driver())
    assert checked.returncode == 0, checked.stderr


@pytest.mark.parametrize("text", blocks("cpp"))
def test_cpp(text):
    given = (
        "uint64_t bytes, uint64_t rows, int gpu, void* stream, void* device_pointer, float* table"
    )
    client = "" if "Client client" in text else "mtier::Client client;"
    fragment = f"#include <mtier/mtier.hpp>\nvoid Example({given}) {{ {client}\n{text} }}"
    program = text if "int main" in text else fragment
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{ROOT}/client/include", "-xc++", "-"]
    compiled = subprocess.run(command, input=program, text=True, capture_output=True, check=False)
    assert compiled.returncode == 0, compiled.stderr


def test_the_cpp_signatures_are_those_of_the_header():
    header = " ".join((ROOT / "client/include/mtier/mtier.hpp").read_text().split())
    [shown] = re.findall(r"(?ms)^```c\+\+\n(.*?)^```", (ROOT / "docs/c-and-cpp.md").read_text())
    for declaration in re.sub("//.*", "", shown).split(";")[:-1]:
        assert " ".join(declaration.split()) + " {" in header


@pytest.mark.parametrize(
    "line", re.findall(r"(?m)^mtierctl run (?!.*bench).*", (ROOT / "README.md").read_text())
)
def test_the_readmes_commands(line):
    variables = {**os.environ, "PYTHONPATH": "python_client"}
    command = line.replace(" python ", f" {ROOT}/.venv/bin/python ")
    ran = subprocess.run(
        command, shell=True, cwd=ROOT, env=variables, timeout=PATIENCE, check=False
    )
    assert ran.returncode == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()
