"""A resharded directory lets in nobody whom the old one kept out."""

import os
import stat

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_server import Local, reshard

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def modes_in(root):
    inner = list(root.rglob("*"))
    folders = {mode_of(path) for path in inner if path.is_dir()}
    return mode_of(root), folders, {mode_of(path) for path in inner if path.is_file()}


def stored(root, root_mode, folder_mode, file_mode):
    with Local(data_dir=root) as replay:
        ar.Client(replay).insert({"x": np.arange(100)})
    for path in root.rglob("*"):
        path.chmod(folder_mode if path.is_dir() else file_mode)
    root.chmod(root_mode)
    return root


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    "modes",
    [(0o700, 0o755, 0o644), (0o755, 0o700, 0o600), (0o750, 0o750, 0o640), (0o775, 0o775, 0o664)],
    ids=lambda modes: "-".join(map(oct, modes)),
)
def test_it_has_the_old_modes_and_is_private_until_then(tmp_path, modes, exists):
    old, new, meanwhile = stored(tmp_path / "old", *modes), tmp_path / "new", set()
    if exists:
        new.mkdir()

    def look(*_):
        meanwhile.update((mode_of(new), mode_of(shard)) for shard in new.iterdir())

    assert reshard(old, new, 2, progress=look).items == {"replay": 100}
    assert meanwhile == {(modes[0], 0o700)}
    assert modes_in(new) == (modes[0], {modes[1]}, {modes[2]})


def test_a_groups_rights_do_not_pass_to_another_group(tmp_path, monkeypatch):
    old = stored(tmp_path / "old", 0o750, 0o750, 0o640)
    others = {1} if os.geteuid() == 0 else set(os.getgroups()) - {old.stat().st_gid}
    if not others:
        pytest.skip("this user is in only one group")
    for path in [old, *old.rglob("*")]:
        os.chown(path, -1, min(others))
    reshard(old, tmp_path / "member", 2)
    assert {path.stat().st_gid for path in (tmp_path / "member").rglob("*")} == {min(others)}
    assert modes_in(tmp_path / "member") == (0o750, {0o750}, {0o640})

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "chown", refuse)
    reshard(old, tmp_path / "outsider", 2)
    assert modes_in(tmp_path / "outsider") == (0o700, {0o700}, {0o600})
