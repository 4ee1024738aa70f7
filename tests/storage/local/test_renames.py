"""File systems whose renames are missing, or report a failure that was none."""

import errno
import os

import pytest

import zckpt
from tests.support.disk import Disk, state_at, version_at, versions_in, without_exchange


class BucketMount(Disk):
    """Refuses renames as mountpoint-s3 does or, with EMFILE, as gcsfuse does. Counts the bytes that are written."""

    def __init__(self, root, code):
        super().__init__(root)
        self._code = code
        self.written = 0

    def _refuses(self, source):
        if self._code == errno.EMFILE:
            return os.path.isdir(source) and bool(os.listdir(source))
        return self._code == errno.ENOTSUP or os.path.isdir(source)

    def handle(self, call, perform):
        if call.name in ("rename", "replace", "exchange") and self._refuses(call.path):
            raise OSError(self._code, os.strerror(self._code))
        if call.name == "write" and not call.path.endswith("/lock"):
            self.written += len(call.args[1])
        return perform()


each_mount = pytest.mark.parametrize("code", [errno.EPERM, errno.ENOTSUP, errno.EMFILE], ids=errno.errorcode.get)
REMEDY = r"cannot rename folders.*s3:// or gs://"


@each_mount
def test_a_mounted_bucket_is_refused_before_anything_is_written_or_rotated(tmp_path, code):
    with zckpt.CheckpointManager(tmp_path, keep=1) as run:
        run.save(1, state_at(1))
    step = tmp_path / "step_00000001"

    def save_in_the_run():
        with zckpt.CheckpointManager(tmp_path, keep=1) as run:
            run.save(2, state_at(2))

    writes = [
        save_in_the_run,
        lambda: zckpt.save(tmp_path / "new", state_at(2)),
        lambda: zckpt.save(step, state_at(2), overwrite=True),
        lambda: zckpt.copy(step, tmp_path / "copy"),
        lambda: zckpt.convert(step, tmp_path / "model", to="hf", subtree="model"),
    ]
    with BucketMount(tmp_path, code).watching() as mount:
        for write in writes:
            with pytest.raises(zckpt.CheckpointError, match=REMEDY):
                write()
        assert version_at(step) == 1
    assert mount.written == 0
    assert versions_in(tmp_path) == [1]
    assert os.listdir(tmp_path) == [step.name]


def test_a_single_file_needs_only_that_files_can_be_renamed(tmp_path):
    zckpt.save(tmp_path / "ckpt", state_at(1))
    with BucketMount(tmp_path, errno.ENOTSUP).watching(), pytest.raises(zckpt.CheckpointError, match="rename files"):
        zckpt.convert(tmp_path / "ckpt", tmp_path / "out.npz")
    assert os.listdir(tmp_path) == ["ckpt"]
    with BucketMount(tmp_path, errno.EMFILE).watching():
        zckpt.convert(tmp_path / "ckpt", tmp_path / "out.npz")
    assert zckpt.open(tmp_path / "out.npz")["bias"][...].tolist() == [1, 1, 1]


class RestartingServer(Disk):
    """Gets each rename and link twice, and answers the second, as rename(2) and link(2) say that NFS may."""

    def handle(self, call, perform):
        if call.name in ("rename", "replace") or (call.name == "link" and "/data" not in call.args[1]):
            perform()
        return perform()


def test_a_rename_that_was_done_and_reported_as_failed_counts_as_done(tmp_path, monkeypatch):
    without_exchange(monkeypatch)
    with RestartingServer(tmp_path).watching():
        zckpt.save(tmp_path / "ckpt", state_at(1))
        zckpt.save(tmp_path / "ckpt", state_at(2), overwrite=True)
    assert version_at(tmp_path / "ckpt") == 2
    assert os.listdir(tmp_path) == ["ckpt"]


@pytest.mark.parametrize(("name", "to"), [("out.safetensors", None), ("out", "hf")])
def test_a_conversion_too_counts_such_a_rename_as_done(tmp_path, monkeypatch, name, to):
    without_exchange(monkeypatch)
    for version in (1, 2):
        zckpt.save(tmp_path / "ckpt", state_at(version), overwrite=True)
        with RestartingServer(tmp_path).watching():
            zckpt.convert(tmp_path / "ckpt", tmp_path / name, to=to, subtree="model", overwrite=True)
        assert zckpt.open(tmp_path / name)["w"][0] == version
    assert sorted(os.listdir(tmp_path)) == ["ckpt", name]
