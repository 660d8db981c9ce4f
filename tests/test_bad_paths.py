"""Every command answers a bad path with its cause and a remedy."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

from resilient import cli
from resilient.cli import status
from resilient.store.objects import locate

RUN = str(ROOT / "tests/fixtures/interrupted/format-2-keras")
BAD = object()  # where the bad path goes
SCRIPTS = [("run", BAD), ("drill", BAD)]
FOLDERS = [("status", BAD), ("report", BAD), ("doctor", BAD), ("drill", "--keep", BAD, "file")]
MOVES = [("rollback", "--to", "1", BAD), ("copy", BAD, "new"), ("copy", RUN, BAD)]
OUTPUTS = [("report", "--output", BAD, RUN)]

# A path, and words of the cause and of the remedy.
ANYWHERE = [
    ("", "it is empty", "Give a path"),
    ("a\0b", "NUL", "without one"),
    ("\ud800", "can't be encoded", "plain text"),
    ("x" * 300, "File name too long", "shorter"),
    ("x/" * 3000, "File name too long", "shorter"),
    ("loop", "symbolic links", "remove that link"),
    ("file/inside", "Not a directory", "Move that file"),
]
URLS = [
    ("ftp://host/run", "unknown scheme", "Give s3://"),
    ("s3://", "must look like", "s3://bucket/"),
    ("s3://bucket/a\0b", "no bucket can hold", "no control characters"),
    ("gs://bucket/\udcff", "no bucket can hold", "UTF-8"),
    ("s3://bucket/" + "x" * 2000, "no bucket can hold", "at most"),
]
MISSING = ("missing/inside", "No such file", "spelling")
CASES = [
    *((command, *case) for command in SCRIPTS + FOLDERS + OUTPUTS for case in ANYWHERE),
    *((command, *case) for command in FOLDERS + OUTPUTS for case in URLS),
    *((command, "file", "Not a directory", "Move that file") for command in FOLDERS),
    *((command, *case) for command in MOVES for case in ANYWHERE + URLS),
    *((command, *MISSING) for command in SCRIPTS + OUTPUTS),
    *((command, "folder", "it is a folder", "-m") for command in SCRIPTS),
    *((command, "missing", "holds no run", "Give the directory") for command in FOLDERS[:2]),
    (SCRIPTS[0], os.devnull, "not a plain file", "Python file"),
    (FOLDERS[3], "s3://bucket/runs", "in a bucket", "local folder"),
    (OUTPUTS[0], "folder", "Is a directory", "file's name"),
    (OUTPUTS[0], "/dev/full", "No space left", "another disk"),
    (OUTPUTS[0], "s3://bucket", "must look like", "s3://bucket/file"),
]


@pytest.fixture(autouse=True)
def obstacles(isolated, monkeypatch):
    Path("file").touch()
    Path("folder").mkdir()
    Path("loop").symlink_to("loop")
    # Should a check let a URL through, it must reach no real bucket.
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    monkeypatch.setitem(sys.modules, "resilient.store.bucket", None)
    monkeypatch.delattr("resilient.store.bucket", raising=False)


@pytest.fixture
def refusal(monkeypatch, capsys):
    """Runs a command in this process, since no real command line can hold a NUL."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["resilient", *arguments])
        with pytest.raises(SystemExit) as end:
            cli.main()
        assert end.value.code
        return f"{capsys.readouterr().out}{end.value.code}"

    return run


def short(value):
    return (
        " ".join(w for w in value[:2] if w is not BAD) if isinstance(value, tuple) else value[:20]
    )


@pytest.mark.parametrize("command, path, cause, remedy", CASES, ids=lambda v: ascii(short(v)))
def test_the_cause_and_the_remedy(refusal, command, path, cause, remedy):
    message = refusal(*(path if word is BAD else word for word in command))
    assert cause in message and remedy in message and len(message) < 1000
    assert sorted(os.listdir()) == ["file", "folder", "loop"]


def test_a_path_that_a_command_does_not_check(refusal, monkeypatch):
    monkeypatch.setattr(status, "main", lambda values, arguments: Path(*arguments).read_text())
    assert "'folder': Is a directory.\nA file is needed" in refusal("status", "folder")


def test_a_folder_that_is_yet_to_be_made_is_no_bad_path(tmp_path):
    Path("link").symlink_to("later")
    assert locate("link/run") == str(tmp_path / "later/run")


def call(*arguments, **options):
    # Root may use any file, unless it gives up the capabilities for that.
    plain_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.getuid() == 0)
    command = [*plain_user, sys.executable, "-m", "resilient", *arguments]
    result = subprocess.run(command, capture_output=True, timeout=120, **options)
    return result.returncode, (result.stdout + result.stderr).decode(errors="replace")


@pytest.mark.parametrize(
    "arguments, mode",
    [
        (["run", "file"], 0),
        (["status", "folder"], 0),
        (["status", "folder"], 0o100),
        (["doctor", "folder/run"], 0o500),
        (["drill", "--keep=folder", "file"], 0o500),
        (["report", "--output=folder/page.html", RUN], 0o500),
    ],
)
def test_no_permission(arguments, mode):
    for name in ("file", "folder"):
        os.chmod(name, mode)
    code, text = call(*arguments)
    os.chmod("folder", 0o700)
    _, cause, remedy = text.partition("Permission denied.\n")
    assert code == 1 and cause and "Traceback" not in text, text
    assert remedy.strip().startswith(("Check", "Give"))


def test_a_name_that_is_not_text():
    strict = {**os.environ, "PYTHONIOENCODING": "utf-8:strict"}
    assert call("report", b"--output=\xff.html", RUN, env=strict) == (0, "\\udcff.html\n")


@pytest.mark.parametrize("command", ["run", "status"])
def test_a_working_directory_that_was_removed(command):
    code, text = call(command, "x", cwd="folder", preexec_fn=lambda: os.rmdir("../folder"))
    assert code == 1 and "working directory" in text and "Traceback" not in text
