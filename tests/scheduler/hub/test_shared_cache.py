"""Caches that are shared, damaged, or on file systems that lack locks or links."""

import os
import subprocess
import threading

import pytest
from huggingface_hub import hf_hub_download

from tests.e2e.models import TinyModel
from tests.e2e.server import wait_for
from tests.scheduler.hub.driver import FILES, HASH, NAME, WEIGHTS, contents
from tests.scheduler.hub.mock_hub import MODEL, Fault, hash_of

OFFLINE = {"HF_HUB_OFFLINE": "1"}

# Preloaded, it makes these calls answer as the macros say.
IMITATION = """
#include <errno.h>
#include <sys/statvfs.h>
#ifdef FLOCK
int flock(int file, int operation) { errno = FLOCK; return errno ? -1 : 0; }
#endif
#ifdef SYMLINK
int symlink(const char* target, const char* link) { errno = SYMLINK; return -1; }
#endif
#ifdef FREE_BYTES
int statvfs(const char* path, struct statvfs* disk) {
  *disk = (struct statvfs){.f_frsize = 1, .f_blocks = 1 << 30, .f_bavail = FREE_BYTES};
  return 0;
}
int fstatvfs(int file, struct statvfs* disk) { return statvfs("", disk); }
#endif
"""


@pytest.fixture
def imitate(client, tmp_path):
    """imitate("FLOCK=ENOSYS") gives the client a file system that behaves so."""

    def preload(macro):
        library = tmp_path / "imitation.so"
        command = ["cc", "-shared", "-fPIC", f"-D{macro}", "-x", "c", "-", "-o", library]
        subprocess.run(command, input=IMITATION, text=True, check=True)
        client.env["LD_PRELOAD"] = str(library)

    return preload


def partial_files(client):
    return list(client.blobs.glob("*.incomplete"))


def start_and_pause(client, hub, sent_bytes, total_bytes=None):
    """A download that has been sent `sent_bytes` of the weights, and the event that lets it go."""
    hold = threading.Event()
    hub.faults[NAME] = [Fault(cut_after=sent_bytes, hold=hold, goes_on=True)]
    process = client.start()

    def has_paused():
        try:
            sizes = [path.stat().st_size for path in client.blobs.glob(f"{HASH}*.incomplete")]
        except FileNotFoundError:  # It has just removed the file that it resumed from.
            return False
        return (total_bytes or sent_bytes) in sizes

    wait_for(has_paused, "the first bytes of the weights")
    return process, hold


def kill(process, hold):
    process.kill()
    process.communicate()
    hold.set()


@pytest.mark.parametrize("winner", [0, 1])
def test_two_downloads_give_the_right_file_though_locks_do_nothing(client, hub, imitate, winner):
    imitate("FLOCK=0")
    downloads = [start_and_pause(client, hub, 1000), start_and_pause(client, hub, 500, 1500)]
    for process, hold in (downloads[winner], downloads[1 - winner]):
        hold.set()
        assert contents(client.finish(process)) == FILES
    assert not partial_files(client)


def test_the_bytes_on_disk_are_what_is_checked(client, hub):
    process, hold = start_and_pause(client, hub, 1000)
    (partial,) = partial_files(client)
    with partial.open("r+b") as file:
        file.write(b"Not the hub's.")
    hold.set()
    assert contents(client.finish(process)) == FILES


def test_a_download_whose_file_is_removed_starts_again(client, hub):
    process, hold = start_and_pause(client, hub, 1000)
    partial_files(client)[0].unlink()
    hold.set()
    assert contents(client.finish(process)) == FILES


def test_killed_downloads_are_resumed_and_leave_nothing(client, hub):
    for count in (1, 2, 3):
        for path in partial_files(client):
            os.utime(path, (0, 0))
        kill(*start_and_pause(client, hub, 1000, count * 1000))
        assert len(partial_files(client)) == 1
    assert contents(client.resolve()) == FILES
    assert hub.ranges_sent() == [None, "bytes=1000-", "bytes=2000-", "bytes=3000-"]
    assert not partial_files(client)


def test_resuming_needs_room_only_for_the_rest(client, hub, imitate):
    kill(*start_and_pause(client, hub, len(WEIGHTS) - 1000))
    (left,) = partial_files(client)
    inode = left.stat().st_ino
    imitate("FREE_BYTES=1000")
    folder = client.resolve()
    assert contents(folder) == FILES
    assert (folder / NAME).stat().st_ino == inode


def test_the_partial_file_of_a_superseded_commit_is_removed_after_a_day(client, hub):
    kill(*start_and_pause(client, hub, 1000))
    hub.publish(FILES | {NAME: b"newer"})
    client.resolve()
    (left,) = partial_files(client)
    os.utime(left, (0, 0))
    client.resolve()
    assert not partial_files(client)


def test_shards_that_together_exceed_the_disk_are_refused_before_the_first(client, hub, imitate):
    shards = {"a.safetensors": b"A" * 600, "b.safetensors": b"B" * 600}
    index = b'{"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}'
    hub.publish(
        {"config.json": b"{}", "tokenizer.json": b"{}", f"{NAME}.index.json": index} | shards
    )
    imitate("FREE_BYTES=1000")
    assert "make room" in client.error()
    assert hub.ranges_sent() == []


@pytest.mark.parametrize("error", ["ENOSYS", "ENOLCK", "EOPNOTSUPP"])
def test_a_file_system_without_locks_serves(client, imitate, error):
    imitate(f"FLOCK={error}")
    assert contents(client.resolve()) == FILES


def test_a_folder_of_locks_that_cannot_be_used_is_no_obstacle(client):
    client.cache.mkdir(parents=True)
    (client.cache / ".locks").touch()
    assert contents(client.resolve()) == FILES


@pytest.mark.parametrize("cause", ["file system", "variable"])
def test_without_links_the_snapshot_holds_the_files(client, imitate, cause):
    if cause == "variable":
        client.env["HF_HUB_DISABLE_SYMLINKS"] = "1"
    else:
        imitate("SYMLINK=EOPNOTSUPP")
    folder = client.resolve()
    assert contents(folder) == FILES
    assert not any(path.is_symlink() for path in folder.iterdir())
    assert not list(client.blobs.iterdir())
    found = hf_hub_download(MODEL, NAME, cache_dir=client.cache, local_files_only=True)
    assert found == str(folder / NAME)


def test_without_links_a_blob_that_an_older_snapshot_needs_stays(client, hub):
    older = client.resolve()
    hub.publish(FILES | {"config.json": b"{ }"})
    newer = client.resolve(env={"HF_HUB_DISABLE_SYMLINKS": "1"})
    assert not (newer / NAME).is_symlink()
    assert (newer / NAME).read_bytes() == WEIGHTS and contents(older) == FILES
    assert hub.ranges_sent() == [None]


@pytest.mark.parametrize("name", [NAME, "tokenizer.json", "chat_template.jinja"])
def test_a_blob_that_two_writers_appended_to_is_replaced(client, hub, tmp_path, name):
    weights = (TinyModel().write(tmp_path / "tiny") / NAME).read_bytes()
    files = FILES | {NAME: weights, "chat_template.jinja": b"{{ messages }}"}
    hub.publish(files)
    folder = client.resolve()
    with (client.blobs / hash_of(name, files[name])).open("ab") as blob:
        blob.write(files[name][-1000:])
    assert f"{name}: the cached copy is damaged" in client.error(env=OFFLINE)
    assert client.resolve() == folder
    assert f"damaged copy of {name}" in client.log
    assert contents(folder) == files


def test_an_edited_config_is_kept_with_a_notice(client):
    config = client.resolve() / "config.json"
    config.write_text('{"model_type": "llama", "rope_theta": 1}')
    client.resolve()
    assert "rope_theta" in config.read_text()
    assert "config.json, which differs from the hub's" in client.log


@pytest.mark.parametrize("value", ["$HOME/x", "${HOME}/x"])
def test_variables_in_the_caches_path_are_expanded(client, value):
    assert client.resolve(env={"HF_HUB_CACHE": value}).parents[2] == client.home / "x"
