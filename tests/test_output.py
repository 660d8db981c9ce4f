"""What `resilient run` shows of its workers' output: each thing once, and every difference."""

import contextlib
import os
import pty
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from resilient.cli import repeats

RUN = [sys.executable, "-m", "resilient", "run"]
HEADER = """
import json, logging, os, sys, warnings
rank = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
"""


def run(body, workers=2):
    Path("script.py").write_text(HEADER + textwrap.dedent(body))
    command = [*RUN, f"--workers={workers}", "script.py"]
    result = subprocess.run(command, capture_output=True, timeout=300)
    return result.stdout.decode(), result.stderr.decode()


def on_a_terminal(body):
    Path("script.py").write_text(HEADER + textwrap.dedent(body))
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "200"}
    command = [*RUN, "--workers=2", "script.py"]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=env) as launcher:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
    assert launcher.returncode == 0, shown
    return re.sub(r"\x1b\[[?\d;]*\w", "", shown.decode())


def test_each_kind_of_warning_is_shown_once():
    _, shown = run(
        """
        from absl import logging as absl_logging
        from resilient.log import log
        logging.warning("plain, about %r", object())
        stamped = logging.StreamHandler()
        stamped.setFormatter(logging.Formatter("%(asctime)s - %(name)s - %(levelname)s - %(msg)s"))
        stamped.handle(logging.makeLogRecord({"name": "a", "levelname": "WARNING", "msg": "dated"}))
        absl_logging.warning("from absl")
        log.warning("ours\\nremedy")
        log.warning("%s\\nending", "long " * 2000)
        text = "first\\nsecond"
        warnings.warn(text)
        for _ in range(2):
            log.warning("twice")
        """,
        workers=3,
    )
    once = ["plain", "dated", "from absl", "ours", "remedy", "ending", "first", "second", "(text)"]
    assert {word: shown.count(word) for word in once} == dict.fromkeys(once, 1), shown
    assert shown.count("twice") == 2


def test_differences_errors_and_the_scripts_own_lines_are_all_shown():
    printed, shown = run("""
        from resilient.log import info_only_here, log
        log.warning("heading\\n  detail %d", rank)
        log.warning("common")
        print("own", file=sys.stderr)
        print("own")
        log.error("logged error")
        log.info("news")
        if rank:
            log.warning("alone")
            info_only_here("local")
        try:
            raise ValueError("bad")
        except ValueError:
            log.warning("with a trace", exc_info=True)
            raise
    """)
    for rank in (0, 1):
        mine = "".join(re.findall(rf"^\[{rank}\] (.*\n)", shown, re.M))
        assert f"heading\n  detail {rank}\n" in mine and "own\n" in mine and "logged error" in mine
        assert mine.count("ValueError: bad") == 2 and f"[{rank}] own" in printed
    assert [shown.count(word) for word in ("common", "news", "alone", "local")] == [1] * 4


def test_a_warning_is_shown_again_after_a_restart():
    _, shown = run("""
        again = os.path.exists(f"started-{rank}")
        open(f"started-{rank}", "w").close()
        if rank == again:
            logging.warning("the same words")
        sys.exit(0 if again else 143)
    """)
    assert shown.count("the same words") == 2


def test_the_same_warning_much_later_is_news(monkeypatch):
    seen = repeats.Repeats([0, 1])
    for rank, now in [(0, 10), (1, 3600)]:
        monkeypatch.setattr(repeats.time, "monotonic", lambda now=now: now)
        assert list(seen.news(rank, "stderr", "WARNING:root:NaN")) == ["WARNING:root:NaN"]


@pytest.mark.parametrize(
    "line",
    [
        "\r1/2 ━━ 1:0{rank} {rank}s/step\b\b\r2/2 ━━ {rank}s {rank}ms/step - loss: {loss}  ",
        "\r1/2 [=>.] - ETA: {rank}s\b\b\r2/2 [===] - {rank}s {rank}us/step - loss: {loss}",
        "\r      2/Unknown {rank}s {rank}ms/step - loss: {loss}",
        "2/2 - {rank}s - {rank}ms/step - loss: {loss}",
        "2/2 - {rank}s - loss: {loss} - {rank}s/epoch - {rank}ms/step",
    ],
)
def test_progress_is_the_same_but_for_its_times(line):
    printed, _ = run(f"""
        for loss in ("0.5000", f"{{rank}}.2500e-04"):
            print({line!r}.format(rank=rank, loss=loss))
    """)
    assert sorted(re.findall(r"loss: (\S+)", printed)) == ["0.2500e-04", "0.5000", "1.2500e-04"]
    assert printed.count("\n") == 3 and not {"\r", "\b"} & set(printed)


def test_text_in_the_middle_of_a_bar_is_kept():
    printed, _ = run(r"""
        bar = "\r{}/9 ━━ 0s 1ms/step - loss: 0.5000".format
        print(bar(1) + "7 rows")
        print(bar(2) + "half" + bar(3 + rank))
    """)
    lines = sorted(line[4:] for line in printed.splitlines())
    assert lines[1:] == ["7 rows", "7 rows", "half", "half"] and "/9" in lines[0]


def test_a_terminal_gets_one_copy_beside_the_launchers_own_bar():
    """Keras prints the same in either case, since a worker always writes to a pipe."""
    shown = on_a_terminal(r"""
        from resilient import hooks
        hooks.observer.reached("step", 0)
        print("Epoch 1/1")
        print(f"\r\x1b[1m3/3\x1b[0m \x1b[32m━━\x1b[0m \x1b[1m{rank}s\x1b[0m 1s/step - loss: 0.5000")
        print(f"3/3 - {rank}s - 1s/step - loss: 0.2500")
        logging.warning("careful")
    """)
    for once in ["Epoch 1/1", r"3/3 ━━ .* 0\.5000", r"3/3 - .* 0\.2500", "WARNING:root:careful"]:
        assert len(re.findall(rf"\[\d\] {once}", shown)) == 1, shown
    assert "training" in shown


FITS = """
import keras, numpy as np, resilient
x = np.ones((24, 2), "float32")
with resilient.init().scope():
    model = keras.Sequential([keras.Input((2,)), keras.layers.BatchNormalization()])
    model.compile("sgd", "mse")
for verbose in (1, 2, "auto"):
    protection = resilient.keras.PreemptionCheckpoint(f"run-{verbose}")
    saving = keras.callbacks.ModelCheckpoint("model.weights.h5", verbose=1, save_weights_only=True)
    callbacks = [protection, saving] if verbose == 2 else [protection]
    model.fit(x, x, batch_size=8, epochs=2, verbose=verbose, callbacks=callbacks)
keras.utils.Progbar(5).update(5, [("rank", rank)])
"""


@pytest.mark.long
def test_a_fit_shows_its_progress_once():
    shown = "".join(run(FITS))
    assert len(re.findall(r"\[\d\] Epoch \d/2", shown)) == 6, shown
    assert len(re.findall(r"\[\d\] 3/3 .*/step - loss: ", shown)) == shown.count("loss: ") == 6
    assert len(re.findall(r"\[0\] 5/5 .* rank: 0\.0|\[1\] 5/5 .* rank: 1\.0", shown)) == 2
    assert shown.count(": saving model to") == 2
    assert shown.count("BatchNormalization sees") == 1 and "\b" not in shown
