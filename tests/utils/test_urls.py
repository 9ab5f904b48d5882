import subprocess
import sys

import pytest
from support.ranks import ROOT
from support.s3 import SECRET

from torchtitan_mini.config.load import load_config
from torchtitan_mini.utils import urls
from torchtitan_mini.utils.errors import UserError
from torchtitan_mini.utils.paths import user_location
from torchtitan_mini.utils.urls import Url


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(urls, "PAUSES_SECONDS", (0.01, 0.01))


@pytest.mark.parametrize("protocol", ["s3", "memory", "local"])
def test_a_url_behaves_as_a_folder_does(s3, tmp_path, protocol):
    top = Url(s3.new_bucket() if protocol == "s3" else f"{protocol}://{tmp_path}") / "a run [1]*"
    assert not top.exists() and top.files() == {}
    (top / "deep" / "one").write_bytes(b"0123456789")
    assert (top / "two").write_with(lambda file: file.write(b"abc")) == 3
    (top / "two").copy_to(top / "shelf" / "three")
    assert [each.name for each in top.iterdir()] == ["deep", "shelf", "two"]
    assert {name: entry.size for name, entry in top.files().items()} == {"deep/one": 10, "shelf/three": 3, "two": 3}
    assert (top / "deep").is_dir() and not (top / "two").is_dir()
    assert (top / "deep/one").read_range(2, 3) == b"234" and (top / "shelf/three").read_bytes() == b"abc"
    with pytest.raises(OSError):
        (top / "two").write_bytes(b"other", exclusive=True)
    assert (top / "two").read_bytes() == b"abc"
    (top / "two").unlink()
    with pytest.raises(FileNotFoundError):
        (top / "two").read_bytes()


def test_a_failure_is_retried_and_then_named(s3):
    file, statuses = Url(s3.new_bucket()) / "file", [500, 403]
    file.write_bytes(b"old")
    with s3.failing(lambda *_: statuses and statuses.pop()):
        file.write_bytes(b"new")
    with s3.failing(lambda *_: 503), pytest.raises(OSError, match="ServiceUnavailable on purpose"):
        file.write_with(lambda opened: opened.write(b"lost"))
    assert s3.objects(file.root) == {"file": b"new"}


def test_a_missing_bucket_is_not_made(s3):
    with pytest.raises(FileNotFoundError, match="bucket does not exist"):
        Url("s3://no-such-bucket/file").write_bytes(b"")
    assert "no-such-bucket" not in str(s3.client.list_buckets()["Buckets"])


def test_a_missing_package_or_an_unknown_protocol_is_named():
    without_s3fs = "import sys; sys.modules['s3fs'] = None; from torchtitan_mini.cli import main; main()"
    command = [
        sys.executable,
        "-c",
        without_s3fs,
        "train",
        "--checkpoint.enable",
        "--checkpoint.folder=s3://bucket/run",
    ]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.stderr.strip().endswith("needs a package that is not installed. Install it with `pip install s3fs`")
    with pytest.raises(UserError, match="s4://bucket cannot be opened: Protocol not known"):
        Url("s4://bucket/file").exists()


@pytest.mark.parametrize(
    "url", [f"s3://id:{SECRET}@b/run", f"s3://id:a/{SECRET}@b", f"s3://b/r?sig={SECRET}", f"https://{SECRET}@host/r"]
)
def test_credentials_in_a_url_are_refused_and_not_repeated(url):
    keys = ["checkpoint.folder", "checkpoint.initial_load_path", "training.dataset_path"]
    config, problems = load_config([f"--{key}={url}" for key in keys])
    assert [problem.split(": a URL must not hold credentials")[0] for problem in problems] == keys
    with pytest.raises(UserError, match="credentials") as refusal:
        user_location(url)
    with pytest.raises(UserError, match=r"job\.config_file: .* not a URL") as of_the_file:
        load_config([f"--job.config_file={url}"])
    assert SECRET not in f"{problems} {config} {refusal.value} {of_the_file.value}"


def test_a_plain_name_before_the_host_is_no_credential():
    assert not any(map(urls.url_problem, ["sftp://user@host/run", "abfs://container@account/run", "https://host/a@b"]))


def test_keys_that_take_no_url_refuse_one():
    keys = ["job.dump_folder", "metrics.save_tb_folder", "model.tokenizer_path"]
    _, problems = load_config([f"--{key}=s3://bucket/run" for key in keys])
    assert [problem.split(": should be on this machine")[0] for problem in problems] == keys
