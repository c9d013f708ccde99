"""The manual pages keep step with the programs, and are installed with the completions."""

import os
import re
import subprocess

import pytest

from tests.ctl.support import output, usage
from tests.harness import BUILD, MTIERCTL, MTIERD, PATIENCE, ROOT

PAGES = ROOT / "docs" / "man"


def run(*command, **options):
    return subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE, check=False, **options
    )


def sections(page, macro=".SH"):
    """The source under each heading, by the heading's first word."""
    text = re.sub(r"\\f[BIR]", " ", (PAGES / page).read_text()).replace("\\-", "-")
    parts = re.findall(rf"^{macro} (\w+)(.*?)(?=^\.SH|^{macro}|\Z)", text, re.MULTILINE | re.DOTALL)
    return dict(parts)


def options_in(text):
    return set(re.findall(r"--\w[\w-]*", text))


@pytest.mark.parametrize("page", sorted(os.listdir(PAGES)))
def test_a_page_renders_in_80_columns_with_no_warning(page):
    result = run("groff", "-man", "-ww", "-Tutf8", "-P-cbou", "-rLL=78n", PAGES / page)
    assert (result.returncode, result.stderr) == (0, "")
    assert "SEE ALSO" in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80


def test_help_fits_in_80_columns():
    for verb in [[], *([verb] for verb in usage(MTIERCTL)[0])]:
        assert max(map(len, output(*verb, "--help").splitlines())) <= 80, verb


def test_the_page_of_mtierctl_has_each_command_with_its_options():
    verbs, options = usage(MTIERCTL)
    assert options_in(sections("mtierctl.1")["OPTIONS"]) == options
    described = sections("mtierctl.1", ".SS")
    assert set(described) == set(verbs)
    for verb in verbs:
        assert options_in(described[verb]) == usage(MTIERCTL, verb)[1] - {"--help", "--socket"}


def test_the_page_of_mtierd_has_each_option():
    assert options_in(sections("mtierd.8")["OPTIONS"]) == usage(MTIERD)[1]


@pytest.mark.parametrize(
    ("table", "headings"),
    [
        ("", ["TOP"]),
        ("[agent]", ["AGENT"]),
        ("[metrics]", ["METRICS"]),
        *(
            (f'[[bank]]\nkind = "{kind}"', ["BANKS", kind])
            for kind in ("host", "gpu", "disk", "dpu")
        ),
    ],
)
def test_the_page_of_the_configuration_has_each_key(tmp_path, table, headings):
    (tmp_path / "c.toml").write_text(f"{table}\nzzzzzzzzzzzzzzzzzzzz = 1\n")
    complaint = run(MTIERD, "--check", "--config", tmp_path / "c.toml").stderr
    known = set(complaint.rpartition(": ")[2].strip().split(", ")) - {"bank", "agent", "metrics"}
    text = "".join(sections("mtierd.toml.5", ".S[HS]")[heading] for heading in headings)
    assert set(re.findall(r"^\.TP\n\.B (\w+)", text, re.MULTILINE)) == known, complaint


@pytest.mark.parametrize("prefix", ["/usr", "/usr/local"])
def test_pages_and_completions_are_installed_where_they_are_looked_for(tmp_path, prefix):
    command = ["cmake", "--install", BUILD / "client" / "ctl", "--prefix", prefix]
    assert run(*command, env={**os.environ, "DESTDIR": str(tmp_path)}).returncode == 0
    share = tmp_path / prefix[1:] / "share"
    debian = prefix == "/usr" and os.path.exists("/etc/debian_version")
    assert {str(path.relative_to(share)) for path in share.rglob("*") if path.is_file()} == {
        "bash-completion/completions/mtierctl",
        "fish/vendor_completions.d/mtierctl.fish",
        f"zsh/{'vendor-completions' if debian else 'site-functions'}/_mtierctl",
        "man/man1/mtierctl.1",
        "man/man5/mtierd.toml.5",
        "man/man8/mtierd.8",
    }
