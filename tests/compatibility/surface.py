"""All that a program written against a release can depend on, a line for each thing.

`python -m tests.compatibility.surface` adds what is new to released.txt.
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
    protos = ROOT.glob("proto/mtier/v1/*.proto")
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


def _python(name, thing):
    yield f"python {name}"
    if inspect.isfunction(thing):
        for place, parameter in enumerate(inspect.signature(thing).parameters.values()):
            by_place = f" at {place}" * (parameter.kind != parameter.KEYWORD_ONLY)
            yield f"python {name}({parameter.replace(annotation=parameter.empty)}){by_place}"
    elif inspect.isclass(thing):
        yield from (f"python {name} is a {base.__name__}" for base in thing.__mro__[1:-1])
        built = ["__init__"] * (thing in (mtier.OffloadOptimizer, mtier.PinnedMemoryPool))
        members = {*vars(thing), *getattr(thing, "__dataclass_fields__", ())}
        for member in [*built, *(each for each in members if not each.startswith("_"))]:
            yield from _python(f"{name}.{member}", vars(thing).get(member))


def python():
    for module in (mtier, mtier.memory, mtier.cuda, xmem.mtier_sdk):
        for name in module.__all__:
            yield from _python(f"{module.__name__}.{name}", getattr(module, name))
    yield from (f"python xmem.{name}" for name in xmem.__all__)


def flags():
    yield from (f"flag mtierd {flag}" for flag in usage(MTIERD)[1])
    for verb in usage(MTIERCTL)[0]:
        yield from (f"flag mtierctl {verb} {flag}" for flag in usage(MTIERCTL, verb)[1])


def present():
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        return {*symbols(), *c_declarations(scratch), *protocol(scratch), *python(), *flags()}


def released():
    return set(RELEASED.read_text().splitlines())


if __name__ == "__main__":
    RELEASED.write_text("".join(f"{line}\n" for line in sorted(released() | present())))
