import errno
import os

import pytest

from torchtitan_mini.storage.atomic import atomic_file, atomic_folder, write_atomically


def test_a_file_is_old_or_new_and_never_in_between(tmp_path):
    path = tmp_path / "new" / ("n" * 250)
    write_atomically(path, "old é")
    with pytest.raises(KeyboardInterrupt), atomic_file(path) as file:
        file.write(b"half")
        file.flush()
        assert path.read_bytes() == "old é".encode()
        raise KeyboardInterrupt
    assert path.read_bytes() == "old é".encode()
    write_atomically(path, b"new")
    assert path.read_bytes() == b"new"
    assert os.listdir(path.parent) == [path.name]


def test_an_error_names_the_file_and_not_its_draft(tmp_path):
    path = tmp_path / "plot.png"
    with pytest.raises(OSError, match="No space") as caught, atomic_file(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert caught.value.filename == str(path)
    with pytest.raises(FileNotFoundError, match="input"), atomic_file(path):
        (tmp_path / "input").read_bytes()
    path.mkdir()
    with pytest.raises(IsADirectoryError) as caught:
        write_atomically(path, "")
    assert caught.value.filename == str(path)
    assert os.listdir(tmp_path) == [path.name]


def test_a_folder_appears_whole_and_replaces_nothing(tmp_path):
    path = tmp_path / "folder"
    with atomic_folder(path) as draft:
        (draft / "first").touch()
        assert not path.exists()
    with pytest.raises(OSError), atomic_folder(path) as draft:
        (draft / "second").touch()
    assert os.listdir(path) == ["first"]
    assert os.listdir(tmp_path) == ["folder"]


def test_a_chosen_draft_is_cleared_of_what_a_killed_writer_left(tmp_path):
    (tmp_path / "draft" / "left").mkdir(parents=True)
    with atomic_folder(tmp_path / "folder", draft=tmp_path / "draft"):
        pass
    assert os.listdir(tmp_path / "folder") == []


def test_other_users_can_read_the_result_as_the_umask_allows(tmp_path):
    write_atomically(tmp_path / "file", "")
    with atomic_folder(tmp_path / "folder"):
        pass
    (tmp_path / "plain file").touch()
    (tmp_path / "plain folder").mkdir()
    for name in ("file", "folder"):
        assert (tmp_path / name).stat().st_mode == (tmp_path / f"plain {name}").stat().st_mode
