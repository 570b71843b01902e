import os

import pytest

from snaffle.kernel.atomic import write_atomically


def test_a_reader_of_the_old_file_keeps_it_whole_and_the_new_one_is_private(tmp_path):
    path = tmp_path / "keys"
    path.write_bytes(b"old")
    with path.open("rb") as reader:
        write_atomically(path, b"new")
        assert reader.read() == b"old"
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)
    assert os.listdir(tmp_path) == ["keys"]


def test_a_refusal_leaves_the_old_file_and_no_draft(tmp_path):
    def refuse(descriptor):
        assert os.fstat(descriptor).st_size == 5
        raise FileExistsError

    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(FileExistsError):
        write_atomically(tmp_path / "a", b"newer", before_replace=refuse)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"old"}


def test_it_follows_an_open_folder_that_has_moved_and_takes_the_longest_name(tmp_path):
    (tmp_path / "here").mkdir()
    folder, name = os.open(tmp_path / "here", os.O_RDONLY), "n" * 255
    (tmp_path / "here").rename(tmp_path / "there")
    write_atomically(name, b"new", mode=0o700, dir_fd=folder)
    os.close(folder)
    saved = tmp_path / "there" / name
    assert (saved.read_bytes(), saved.stat().st_mode & 0o777) == (b"new", 0o700)
