"""Reading what doctor finds, and making files for it to find."""

import json

from tests.ctl.support import ctl


def doctor(daemon=None, *, status=0, **options):
    """Returns the findings of each check."""
    result = ctl("doctor", "--json", *(["--socket", daemon.socket] if daemon else []), **options)
    assert result.returncode == status, result
    checks = {}
    for finding in json.loads(result.stdout):
        checks.setdefault(finding["check"], []).append(finding)
    return checks


def found(findings, status, *words):
    """Whether one has that status and all those words."""
    texts = [
        f"{f['message']} {f['remedy']} {f['lines']}" for f in findings if f["status"] == status
    ]
    return any(all(word in text for word in words) for text in texts)


def tree(root, files):
    root.mkdir()
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root
