"""What a program that follows the user docs can depend on, a line for each thing.

At a release, `python -m tests.compatibility.surface` writes released.txt anew.
"""

import inspect
import re
import subprocess
import tempfile
from pathlib import Path

from google.protobuf import descriptor_pb2

import mtier
import xmem
from tests.ctl.support import usage
from tests.harness import BUILD, MTIERCTL, MTIERD, ROOT

RELEASED = Path(__file__).with_name("released.txt")
INCLUDE = ROOT / "client/include"
NOT_FOR_USERS = {"architecture.md", "development.md", "performance.md", "simulated-gpu.md"}


def run(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def symbols():
    for name in ("libmtier.so.0", "libmtier_kernels.so.0"):
        for symbol in re.findall(r" T (\S+)", run("nm", "-D", BUILD / "lib" / name)):
            yield f"symbol {name} {symbol}"


def c_declarations(scratch):
    headers = sorted((INCLUDE / "mtier").glob("*.h"))
    text = re.sub(r"(?s)/\*.*?\*/", "", "".join(header.read_text() for header in headers))
    numbers = re.findall(r"(?m)^  (MTIER_\w+)\b", text)
    numbers += re.findall(r"(?m)^#define (MTIER_\w+) +[(\d]", text)
    lines = [f'printf("constant {name} %lld\\n", (long long){name});' for name in numbers]
    for name, body in re.findall(r"(?s)typedef struct (\w+) \{(.*?)\}", text):
        for declaration in (" ".join(each.split()) for each in body.split(";")[:-1]):
            field = re.search(r"\(\*(\w+)\)|(\w+)(?:\[\w+\])?$", declaration)
            offset = f"offsetof({name}, {field[1] or field[2]})"
            if field[2] != "reserved":  # which may come to mean something
                lines.append(f'printf("field {name} at %zu: {declaration}\\n", {offset});')
    includes = "".join(f"#include <{header}>\n" for header in ["stdio.h", *headers])
    (scratch / "a.c").write_text(f"{includes}int main(void) {{{''.join(lines)}}}")
    run("cc", f"-I{INCLUDE}", "-aux-info", "functions", "a.c", cwd=scratch)
    yield from run(scratch / "a.out").splitlines()
    for function in re.findall(
        r"extern (.*\bmtier_\w+ \(.*);", (scratch / "functions").read_text()
    ):
        yield f"function {function}"


def protocol(scratch):
    """With the stored formats. Only mtier's own programs speak agent.proto, which has a version."""
    protos = [each for each in ROOT.glob("proto/mtier/v1/*.proto") if each.stem != "agent"]
    run("protoc", f"-I{ROOT}/proto", f"-o{scratch}/set", *protos)
    for file in descriptor_pb2.FileDescriptorSet.FromString((scratch / "set").read_bytes()).file:
        for service in file.service:
            for call in service.method:
                yield f"rpc {service.name}.{call.name} {call.input_type} {call.output_type}"
        for enum in file.enum_type:
            yield from (f"enum {value.name} = {value.number}" for value in enum.value)
        for message in file.message_type:
            for field in message.field:
                kind = field.type_name or field.Type.Name(field.type)
                repeated = " repeated" * (field.label == field.LABEL_REPEATED)
                yield f"proto {message.name}.{field.name} = {field.number} {kind}{repeated}"


def _parameters(name, function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in that does not say
        return
    for place, each in enumerate(each for each in parameters if each.name != "self"):
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            by_place = f" at {place}" * (each.kind != each.KEYWORD_ONLY)
            yield f"python {name}({each.replace(annotation=each.empty)}){by_place}"


def _python(name, thing):
    yield f"python {name}"
    if inspect.isroutine(thing) or thing in (mtier.OffloadOptimizer, mtier.PinnedMemoryPool):
        yield from _parameters(name, thing)
    if inspect.isclass(thing):
        for base in thing.__mro__[:-1]:
            if base is not thing and not base.__name__.startswith("_"):
                yield f"python {name} is a {base.__name__}"
            if base.__module__.startswith(("mtier", "xmem")):
                for member in {*vars(base), *inspect.get_annotations(base)}:
                    if not member.startswith("_"):
                        yield from _python(f"{name}.{member}", getattr(thing, member, None))


def python():
    for module in (mtier, mtier.memory, mtier.cuda, xmem.mtier_sdk):
        for name in module.__all__:
            yield from _python(f"{module.__name__}.{name}", getattr(module, name))
    yield from (f"python xmem.{name}" for name in xmem.__all__)


def flags():
    yield from (f"flag mtierd {flag}" for flag in usage(MTIERD)[1])
    for verb in usage(MTIERCTL)[0]:
        yield from (f"flag mtierctl {verb} {flag}" for flag in usage(MTIERCTL, verb)[1])


def settings():
    """The keys come from the manual page, which test_manual.py checks against the daemon."""
    page = (ROOT / "docs/man/mtierd.toml.5").read_text()
    for section, text in re.findall(r"(?ms)^\.S[HS] (\w+)(.*?)(?=^\.S[HS]|\Z)", page):
        for key in re.findall(r"(?m)^\.TP\n\.B (\w+)", text):
            yield f"key {section.lower()} {key}"
    sources = [ROOT / each for each in ("client", "common", "daemon", "python_client")]
    for quoted in run("grep", "-rIoh", '"MTIER_[A-Z_]*"', *sources).split():
        yield f"variable {quoted[1:-1]}"


def present():
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        compiled = {*symbols(), *c_declarations(scratch), *protocol(scratch)}
    return {*compiled, *python(), *flags(), *settings()}


def documented(lines):
    """Drops each variable, and each member, argument and base in Python, that no user doc shows."""
    pages = [each for each in ROOT.glob("docs/*.md") if each.name not in NOT_FOR_USERS]
    text = "".join(page.read_text() for page in [ROOT / "README.md", *pages])
    shown = set(re.findall(r"\w+", " ".join(re.findall(r"(?s)```.*?```|`.*?`", text))))
    shown |= {*mtier.__all__, *mtier.memory.__all__, *mtier.cuda.__all__}
    shown |= {*xmem.__all__, *xmem.mtier_sdk.__all__}
    for line in lines:
        kind, _, name = line.partition(" ")
        words = re.findall(r"\w+", re.sub(r"=.*| at \d+| is a", "", name))
        if kind not in ("python", "variable") or shown.issuperset(words):
            yield line


if __name__ == "__main__":
    RELEASED.write_text("".join(f"{line}\n" for line in sorted(documented(present()))))
