"""Staged writes, and the rule about what a command may replace."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from reid_fast import ReidError
from reid_fast.core.files import staged
from reid_fast.core.overwrite import check_outputs, open_output
from tests.helpers import environment, python

# Replaces the folder `bundle`, and kills itself after the given number of renames.
KILLED_WRITER = """
import os, sys
from pathlib import Path
from reid_fast.core.files import staged

renames_left = int(sys.argv[1])

def count(event, arguments):
    global renames_left
    if event == "os.rename":
        if not renames_left:
            os.kill(os.getpid(), 9)
        renames_left -= 1

sys.addaudithook(count)
with staged(Path("bundle")) as draft:
    draft.mkdir()
    (draft / "weights").write_text("new")
"""


def write(target, text="new", **settings):
    with staged(target, **settings) as draft:
        draft.write_text(text)


@pytest.mark.parametrize(("renames", "survivor"), [(0, "old"), (1, "old"), (2, "new")])
def test_the_next_write_clears_up_after_a_killed_one(tmp_path, renames, survivor):
    write(tmp_path / "bundle" / "weights", "old")
    assert python("-c", KILLED_WRITER, renames, cwd=tmp_path).returncode == -signal.SIGKILL
    assert (len(list(tmp_path.glob(".*"))), (tmp_path / "bundle").exists()) == (1, renames != 1)
    write(tmp_path / "other")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bundle", "other"]
    assert (tmp_path / "bundle" / "weights").read_text() == survivor


def test_a_live_writers_draft_is_left_alone(tmp_path):
    with staged(tmp_path / "slow") as draft:
        draft.write_text("slow")
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(write, [tmp_path / ("ü" * 127)] * 100))
    assert {path.read_text() for path in tmp_path.iterdir()} == {"slow", "new"}


@pytest.mark.parametrize("inner", ["", "weights"])
def test_a_target_that_appears_meanwhile_is_kept(tmp_path, inner):
    with pytest.raises(ReidError, match="--overwrite"), staged(tmp_path / "out", overwrite=False) as draft:
        write(draft / inner, "ours")
        write(tmp_path / "out" / inner, "theirs")
    with pytest.raises(ReidError, match="--overwrite"):
        open_output(tmp_path / "out" / inner, overwrite=False)
    assert ((tmp_path / "out" / inner).read_text(), len(list(tmp_path.iterdir()))) == ("theirs", 1)


def test_an_input_is_known_under_any_name(tmp_path):
    write(weights := tmp_path / "model" / "inner" / "weights")
    write(blob := tmp_path / "blob")
    (tmp_path / "model" / "linked").symlink_to(blob)
    (tmp_path / "model" / "loop").symlink_to(tmp_path / "model")
    (tmp_path / "soft").symlink_to(weights)
    (tmp_path / "hard").hardlink_to(weights)
    for name in ("model/inner/../inner/weights", "blob", "soft", "hard", "model", "."):
        with pytest.raises(ReidError, match="an input of this command"):
            check_outputs([tmp_path / name], [None, tmp_path / "model"], overwrite=True)
    check_outputs([tmp_path / "model" / "new.txt", None], [tmp_path / "model"], overwrite=False)
    with pytest.raises(ReidError, match="two outputs"):
        check_outputs([tmp_path / "new", tmp_path / "model" / ".." / "new"], [], overwrite=True)


def test_a_pipe_is_written_to_and_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "sheet.png")
    check_outputs([pipe, Path(os.devnull), Path(os.devnull), Path("/dev/stdout")], [], overwrite=False)
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pipe.read_text)
        write(pipe, overwrite=False)
    assert (received.result(), pipe.is_fifo()) == ("new", True)


def test_redirected_standard_output_is_not_emptied(tmp_path):
    write(log := tmp_path / "log", "earlier ")
    code = "from reid_fast.core.overwrite import *; open_output(Path('/dev/stdout'), False).write(b'later')"
    with log.open("a") as stdout:
        subprocess.run([sys.executable, "-c", code], stdout=stdout, env=environment(), check=True)
    assert log.read_text() == "earlier later"
