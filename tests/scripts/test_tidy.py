"""clang-tidy's cache never hides a finding, and it checks the annotations of locks."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.harness import ROOT

CONFIG = "Checks: '-*,modernize-use-nullptr'\nWarningsAsErrors: '*'\nHeaderFilterRegex: '.*'\n"
HEADER = "inline int* None() { return 0; }  // NOLINT\n"
SOURCE = '#include "a.h"\n#ifdef MORE\nint* more = 0;\n#endif\ntypedef int Number;\n'
COUNTER = """#include "common/mutex.h"

namespace {
class Counter {
 public:
  int Next() {
    const mtier::MutexLock lock(mutex_);
    // Slow work
    return Bump() + count_;
  }

 private:
  int Bump() REQUIRES(mutex_) { return ++count_; }

  mtier::Mutex mutex_;
  int count_ GUARDED_BY(mutex_) = 0;
};
}  // namespace
"""


def configure(project, *flags):
    source = str(project / "a.cc")
    command = shlex.join(["c++", f"-I{project}", *flags, "-o", "a.o", "-c", source])
    entry = {"directory": str(project / "build"), "command": command, "file": source}
    (project / "build/compile_commands.json").write_text(json.dumps([entry]))


def tidy(project, source="a.cc"):
    result = subprocess.run(
        [sys.executable, ROOT / "scripts/tidy.py", "build", source],
        cwd=project,
        env={**os.environ, "XDG_CACHE_HOME": str(project.parent / "cache")},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == ("0 with findings" not in result.stdout), result.stderr
    return result.stdout


@pytest.fixture
def project(tmp_path):
    """One file, which has passed once."""
    path = tmp_path / "a project"
    (path / "build").mkdir(parents=True)
    for name, text in {".clang-tidy": CONFIG, "a.h": HEADER, "a.cc": SOURCE}.items():
        (path / name).write_text(text)
    configure(path)
    assert "1 clean" in tidy(path)
    return path


def test_another_clone_reuses_a_pass(project):
    clone = shutil.copytree(project, project.with_name("clone"))
    configure(clone)
    assert "1 unchanged" in tidy(clone)


def test_comment_taken_from_a_header_brings_its_finding_back_every_time(project):
    (project / "a.h").write_text(HEADER.replace("NOLINT", ""))
    assert "modernize-use-nullptr" in tidy(project)
    assert "modernize-use-nullptr" in tidy(project)


def test_new_flag_is_checked(project):
    configure(project, "-DMORE")
    assert "modernize-use-nullptr" in tidy(project)


def test_new_rule_is_checked(project):
    (project / ".clang-tidy").write_text(CONFIG.replace("nullptr", "using"))
    assert "modernize-use-using" in tidy(project)


def test_file_that_the_build_leaves_out_is_checked(project):
    (project / "b.cc").write_text("#include <a.h>\nint* pointer = 0;\n")
    assert "modernize-use-nullptr" in tidy(project, "b.cc")


@pytest.mark.parametrize("program", ["clang-tidy", "clang-tidy-22"])
def test_unguarded_access_fails_under_the_projects_own_rules(project, monkeypatch, program):
    if not shutil.which(program):
        pytest.skip(f"apt does not offer {program}")
    # The script prefers this name.
    (project / "build/clang-tidy-22").symlink_to(shutil.which(program))
    monkeypatch.setenv("PATH", str(project / "build"), prepend=os.pathsep)
    shutil.copy(ROOT / ".clang-tidy", project)
    configure(project, "-std=c++20", f"-I{ROOT}")
    (project / "a.cc").write_text(COUNTER)
    assert "1 clean" in tidy(project)
    for planted in (
        COUNTER.replace("const mtier::MutexLock lock(mutex_);", ""),
        COUNTER.replace("// Slow work", "const mtier::MutexUnlock unlock(mutex_);"),
    ):
        (project / "a.cc").write_text(planted)
        findings = tidy(project)
        assert "reading variable 'count_' requires holding mutex" in findings
        assert "calling function 'Bump' requires holding mutex" in findings


def test_every_mutex_of_the_daemon_is_one_that_lint_can_check():
    plain = re.compile(r"std::\w*mutex\b|pthread_mutex|\.unlock\(\)")
    sources = [*ROOT.glob("daemon/**/*.cc"), *ROOT.glob("daemon/**/*.h")]
    assert sources
    assert [path for path in sources if plain.search(path.read_text())] == []
