import pytest
from support.corpora import prose


@pytest.fixture(autouse=True)
def in_a_folder_with_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(prose(20_000), encoding="utf-8")
