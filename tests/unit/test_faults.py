"""The kills and full disks of the other tests strike where they should, and the plain writers survive them."""

import errno
import os
import shutil

import pytest

from retain_grpo import PromptMemoryBank
from retain_grpo.core.kept import KeptResponse
from retain_grpo.store import right_responses
from retain_grpo.util.files import write_text
from support.kills import after_each_kill, at_each_full_disk, full_at, killed_at, on_a_full_disk


@pytest.fixture
def folder(tmp_path):
    write_text(tmp_path / "folder" / "file", "old")
    return tmp_path / "folder"


def test_a_kill_strikes_before_a_write_half_way_through_it_and_at_its_sync(folder):
    def work():
        write_text(folder / "file", "abcdefgh")
        (folder / "file").unlink()

    left = [[path.read_text() for path in sorted(folder.iterdir())] for _ in after_each_kill(folder, work)]
    drafts = ["", "abcd", "abcdefgh", "abcdefgh"]  # the last two at the sync, and at the rename
    assert left == [["old"], *([draft, "old"] for draft in drafts), ["abcdefgh"]]


@pytest.mark.parametrize(("operation", "left"), [(1, None), (2, b""), (3, b"abcd"), (4, b"abcdefgh")])
def test_a_full_disk_strikes_at_a_new_file_a_write_its_second_half_and_its_sync(folder, operation, left):
    def work():
        with (folder / "new").open("wb") as stream:
            stream.write(b"abcdefgh")
            stream.flush()
            os.fsync(stream.fileno())

    def afterwards(error):
        assert error.errno == errno.ENOSPC

    assert full_at(operation, work, afterwards)
    assert ((folder / "new").read_bytes() if (folder / "new").exists() else None) == left


def test_a_full_disk_can_rename_and_remove_and_then_has_that_much_room(folder):
    def work():
        (folder / "file").rename(folder / "moved").unlink()
        (folder / "fits").write_bytes(b"ab")
        (folder / "too_long").write_bytes(b"cd")

    assert on_a_full_disk(folder, work, lambda error: None)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {"fits": b"ab", "too_long": b"c"}


def test_each_kill_meets_the_hard_links_that_the_folder_had(folder):
    os.link(folder / "file", folder / "link")
    for _ in after_each_kill(folder, lambda: write_text(folder / "new" / "file", "text")):
        assert (folder / "link").samefile(folder / "file")


def test_a_write_that_no_fault_could_strike_fails_the_test(folder):
    with pytest.raises(AssertionError, match="the child failed"):
        killed_at(100, lambda: shutil.copyfile(folder / "file", folder / "copy"))


def test_a_full_disk_under_pyarrow_names_the_file_and_leaves_no_draft(folder):
    def work():
        responses = [KeptResponse.of([1], range(3000))]
        right_responses.write(folder / "bank.json", PromptMemoryBank(), right_responses.Source("", {}), responses)

    def afterwards(error):
        if not (folder / "bank.right.parquet").exists():
            assert (error.errno, error.filename) == (errno.ENOSPC, str(folder / "bank.right.parquet"))
            assert os.listdir(folder) == ["file"]

    assert at_each_full_disk(folder, work, afterwards) >= 4
