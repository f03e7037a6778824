"""Which files are kept."""

from exporter.model.snapshots import Incident
from exporter.outputs import files


def test_old_dumps_make_way_and_incidents_do_not(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MOST_DUMPS", 3)
    files.save(tmp_path / "r" / "incident-old.json", Incident())
    paths = [files.save_dump(str(tmp_path), Incident(run="r", detected_at=n)) for n in range(6)]
    assert sorted((tmp_path / "r").iterdir()) == [*paths[3:], tmp_path / "r" / "incident-old.json"]
    monkeypatch.setattr(files, "MOST_DUMP_BYTES", 1)
    last = files.save_dump(str(tmp_path), Incident(run="r", detected_at=9))
    assert list((tmp_path / "r").glob("dump-*")) == [last]
