"""`piste trail`, cleanup and damage."""

import json
import struct
import subprocess
import zlib
from datetime import UTC, datetime

import pytest

from harness.system import ROOT, wait_for


def files(pipe):
    return sorted(pipe.home.path("state/capture-1/trail").glob("*.trail"))


@pytest.fixture
def segmented(simple):
    simple.home.piste("alter process=capture id=1 segmentbytes=1024")
    for id in range(2, 7):
        simple.source.run(f"INSERT dbo.t VALUES ({id}, NEWID())")
        simple.home.once("capture")
    assert len(files(simple)) >= 4
    return simple


def test_dump_list_and_verify(simple):
    simple.source.run("UPDATE dbo.t SET v = N'ж'; DELETE dbo.t")
    simple.home.once("capture")
    update, delete = simple.home.dump("change")
    assert (update["op"], update["row"], delete["op"]) == ("update", {"id": 1, "v": "ж"}, "delete")
    assert abs(datetime.now(UTC) - datetime.fromisoformat(update["time"])).total_seconds() < 600
    assert json.loads(simple.home.piste(f"trail dump from={delete['seq']}").splitlines()[0]) == delete
    listed, verified = simple.home.json("trail list name=TEST"), simple.home.json("trail verify")
    assert [segment["file"] for segment in listed["segments"]] == list(map(str, files(simple)))
    assert verified == {"first_seq": 1, "last_seq": listed["last_seq"], "changes": 2, "load_rows": 1}


@pytest.mark.slow
@pytest.mark.parametrize(("days", "deleted"), [(0, True), (-1, False), (1, False)])
def test_cleanuptrail(segmented, days, deleted):
    before = files(segmented)
    segmented.home.piste(f"alter process=apply id=1 cleanuptrail={days}")
    segmented.home.once("apply")
    assert len(files(segmented)) <= 2 if deleted else files(segmented) == before
    segmented.home.piste("trail verify")
    segmented.assert_equal()


@pytest.mark.slow
def test_files_go_when_their_days_are_over(segmented):
    segmented.home.piste("alter process=apply id=1 cleanuptrail=1")
    _, *others = files(segmented)
    # A file's age counts from the creation of the next, which is in that one's header.
    content = others[0].read_bytes()
    header = content[:44] + struct.pack("<q", struct.unpack_from("<q", content, 44)[0] - 25 * 3600 * 10**6)
    others[0].write_bytes(header + struct.pack("<I", zlib.crc32(header)) + content[56:])
    segmented.home.once("apply")
    assert files(segmented) == others


@pytest.mark.slow
def test_an_apply_that_never_ran_holds_files_until_it_is_removed(segmented):
    before = files(segmented)
    segmented.add_apply(2, segmented.target, "map=1,rule=(dbo.%:other.%)")
    segmented.home.once("apply")
    assert files(segmented) == before
    segmented.home.piste("remove process=apply id=2")
    assert len(files(segmented)) <= 2


@pytest.mark.slow
def test_an_apply_that_needs_deleted_files_is_told_to_reload(segmented):
    segmented.home.once("apply")
    segmented.home.piste("remove process=apply id=1")
    assert [row[1] for row in segmented.target.run("SHOW TABLES IN SCHEMA piste")] == ["EXCEPTIONS"]
    segmented.home.piste("prepare process=apply id=1 capturename=test", **segmented.target.parameters)
    assert "piste reload process=capture id=1 table=%.%" in segmented.home.once("apply", code=65)
    segmented.source.run("DELETE dbo.t WHERE id = 3")
    segmented.home.piste("reload process=capture id=1 table=%.%")
    segmented.sync()
    segmented.assert_equal()


@pytest.mark.slow
def test_damage_names_file_and_offset(segmented):
    file = files(segmented)[2]
    whole = file.read_bytes()
    file.write_bytes(whole[:-5] + bytes([whole[-5] ^ 1]) + whole[-4:])
    for error in (segmented.home.piste("trail verify", code=65), segmented.home.once("apply", code=65)):
        assert file.name in error and "offset" in error
    file.write_bytes(whole)
    segmented.home.once("apply")
    segmented.assert_equal()


@pytest.mark.slow
def test_a_torn_tail_is_cut_off(simple):
    with files(simple)[-1].open("ab") as file:
        file.write(b"half a frame")
    simple.source.run("INSERT dbo.t VALUES (2, 'b')")
    simple.sync()
    simple.assert_equal()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "code", "message"),
    [
        (["end"], 75, "has not recovered the end of its trail"),
        (["end", "0000000001.trail"], 65, "restored from a copy"),
    ],
    ids=["a power loss", "an older copy"],
)
def test_a_trail_that_ends_before_the_checkpoint(simple, names, code, message):
    earlier = {
        path: path.read_bytes() for name in names for path in [simple.home.path(f"state/capture-1/trail/{name}")]
    }
    simple.source.run("INSERT dbo.t VALUES (2, 'b')")
    simple.sync()
    for path, content in earlier.items():
        path.write_bytes(content)
    assert message in simple.home.once("apply", code=code)
    if code == 75:
        simple.source.run("INSERT dbo.t VALUES (3, 'c')")
        simple.sync()
        simple.assert_equal("dbo.t")


def test_an_apply_wakes_without_waiting_for_pollingdelay(simple):
    simple.home.piste("alter process=apply id=1 pollingdelay=86400")
    simple.start()
    simple.source.run("INSERT dbo.t VALUES (2, 'b')")
    simple.wait_until_equal()


@pytest.mark.slow
def test_pollingdelay_finds_changes_that_no_notification_announces(simple):
    """As on a network file system, the watched folder never reports the new files."""
    simple.home.piste("alter process=apply id=1 pollingdelay=0.1")
    trail = simple.home.path("state/capture-1/trail")
    watched, written = trail.with_name("watched"), trail.with_name("written")
    trail.rename(watched)
    trail.symlink_to(watched)
    apply = simple.home.start("apply")
    wait_for(lambda: "applying after" in apply.log, "the apply to start")
    written.mkdir()
    for file in watched.iterdir():
        (written / file.name).hardlink_to(file)
    trail.with_name("link").symlink_to(written)
    trail.with_name("link").replace(trail)
    simple.source.run("INSERT dbo.t VALUES (2, 'b')")
    simple.home.once("capture")
    simple.wait_until_equal()


@pytest.mark.slow
def test_bytes_whose_sync_has_failed_are_written_again_before_they_count(simple, tmp_path):
    library, order, lost = (tmp_path / name for name in ("failing_sync.so", "order", "lost"))
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, ROOT / "tests/harness/failing_sync.c"], check=True)
    variables = {"LD_PRELOAD": library, "FAILING_SYNC_ORDER": order, "FAILING_SYNC_LOST": lost}
    simple.home.environment |= {name: str(path) for name, path in variables.items()}
    simple.source.run("INSERT dbo.t VALUES (2, 'b')")
    order.touch()
    assert "cannot sync" in simple.home.once("capture")
    if lost.exists():
        # The cache lets go of what it never wrote.
        start, end = map(int, lost.read_text().split())
        with files(simple)[-1].open("r+b") as segment:
            segment.seek(start)
            segment.write(bytes(end - start))
    simple.home.once("apply")
    simple.assert_equal()
