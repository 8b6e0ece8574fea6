"""ResolveModel against a mock hub, with huggingface_hub as the reference for the cache."""

import os
import pty
import ssl
import subprocess
import threading
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir, try_to_load_from_cache
from huggingface_hub.utils import WeakFileLock

from tests.conftest import REAL_MODEL
from tests.scheduler.hub.driver import (
    FILES,
    HASH,
    INDEX,
    NAME,
    SETTINGS,
    WEIGHTS,
    contents,
    index_of,
)
from tests.scheduler.hub.mock_hub import MODEL, Fault, MockHub, hash_of


def test_a_local_folder_is_returned_as_it_is(client, hub):
    (client.home / MODEL).mkdir(parents=True)
    assert client.resolve(MODEL) == Path(MODEL)
    assert not hub.requests


@pytest.mark.parametrize(
    "path", ["./tiny", "/no/such", "../tiny", "tiny", "a/b/c", "", "models/typo", "models/file"]
)
def test_a_mistyped_path_is_refused_without_asking_the_hub(client, hub, path):
    (client.home / "models").mkdir()
    (client.home / "models/file").touch()
    assert "folder" in client.error(path)
    assert not hub.requests


def test_only_the_needed_files_are_downloaded_and_only_once(client, hub):
    folder = client.resolve()
    assert contents(folder) == FILES
    hub.requests.clear()
    assert client.resolve() == folder
    assert {(r.method, r.name) for r in hub.requests} == {("HEAD", "config.json")}
    assert client.log == ""


def test_weights_are_left_alone_when_not_wanted(client, hub):
    assert contents(client.resolve(weights=False)) == SETTINGS
    assert not [r for r in hub.requests if "safetensors" in r.name]


def test_the_shards_in_the_index_are_downloaded(client, hub):
    index = index_of("a.safetensors", "b.safetensors", "a.safetensors")
    files = SETTINGS | {INDEX: index, "a.safetensors": b"A", "b.safetensors": b"B"}
    hub.publish(files | {"stray.safetensors": b"C"})
    assert contents(client.resolve()) == files


TORCH_FILE = {"pytorch_model.bin": b"T"}
TORCH_SHARDS = {"pytorch_model.bin.index.json": index_of("a.bin"), "a.bin": b"A"}
ADDED_TOKENS = {"added_tokens.json": b"{}"}
SENTENCEPIECE = {"tokenizer.model": b"S"} | ADDED_TOKENS
BYTE_PAIRS = {"vocab.json": b"{}", "merges.txt": b"M"}


@pytest.mark.parametrize("weights", [TORCH_FILE, TORCH_SHARDS], ids=["one_file", "shards"])
def test_a_model_may_have_only_the_older_formats(client, hub, weights):
    settings = {"config.json": b"{}"} | SENTENCEPIECE
    hub.publish(settings | weights | {"training_args.bin": b"C"})
    assert contents(client.resolve(weights=False)) == settings
    assert contents(client.resolve()) == settings | weights
    assert contents(client.resolve(env={"HF_HUB_OFFLINE": "1"})) == settings | weights


@pytest.mark.parametrize("weights", [{NAME: b"W"}, {INDEX: index_of("w"), "w": b"W"}])
def test_of_two_formats_only_one_is_downloaded(client, hub, weights):
    hub.publish(SETTINGS | weights | TORCH_FILE | TORCH_SHARDS | SENTENCEPIECE | BYTE_PAIRS)
    assert contents(client.resolve()) == SETTINGS | weights | ADDED_TOKENS


def test_one_file_of_weights_is_taken_before_shards(client, hub):
    hub.publish(FILES | {INDEX: index_of("a.safetensors"), "a.safetensors": b"A"})
    assert contents(client.resolve()) == FILES


def test_a_tokenizer_may_be_a_vocabulary_and_its_merges(client, hub):
    files = {"config.json": b"{}", NAME: b"W"} | BYTE_PAIRS | ADDED_TOKENS
    hub.publish(files)
    assert contents(client.resolve()) == files


def test_a_model_without_a_tokenizer_is_refused_before_its_weights_are_fetched(client, hub):
    hub.publish({"config.json": b"{}", NAME: WEIGHTS})
    assert "has no tokenizer.json or tokenizer.model" in client.error()
    assert not [r for r in hub.requests if r.name == NAME]


def test_all_files_come_from_one_commit_though_the_branch_moves(client, hub):
    newer = hub.publish(dict.fromkeys(FILES, b"newer"), "next")
    hub.after_lookup = lambda: hub.refs.update(main=newer)
    assert contents(client.resolve()) == FILES


def test_a_revision_may_have_slashes_or_be_a_commit(client, hub):
    commit = hub.publish(FILES | {NAME: b"proposed"}, "refs/pr/1")
    folder = client.resolve(revision="refs/pr/1")
    assert (folder / NAME).read_bytes() == b"proposed"
    hub.requests.clear()
    assert client.resolve(revision=commit) == folder
    assert client.resolve(revision="refs/pr/1", env={"HF_HUB_OFFLINE": "1"}) == folder
    assert not hub.requests


@pytest.mark.parametrize(
    ("variables", "cache"),
    [
        ({"XDG_CACHE_HOME": "~/x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/x", "HF_HOME": "~/h"}, "h/hub"),
        ({"HF_HOME": "~/h", "HF_HUB_CACHE": "~/c"}, "c"),
    ],
)
def test_the_most_specific_variable_places_the_cache(client, variables, cache):
    assert client.resolve(env=variables).parents[2] == client.home / cache


def test_huggingface_hub_reads_what_we_cached(client):
    folder = client.resolve()
    for name in FILES:
        path = hf_hub_download(MODEL, name, cache_dir=client.cache, local_files_only=True)
        assert Path(path) == folder / name
    known_missing = try_to_load_from_cache(MODEL, "generation_config.json", client.cache)
    assert known_missing is not None and not isinstance(known_missing, str)
    scan = scan_cache_dir(client.cache)
    assert not scan.warnings
    assert scan.size_on_disk == sum(map(len, FILES.values()))


def test_we_read_what_huggingface_hub_cached(client, hub):
    for name in FILES:
        path = hf_hub_download(MODEL, name, cache_dir=client.cache, endpoint=hub.url, token=False)
    hub.requests.clear()
    assert client.resolve(env={"HF_HUB_OFFLINE": "true"}) == Path(path).parent
    assert client.resolve() == Path(path).parent
    assert {r.method for r in hub.requests} == {"HEAD"}


def test_we_wait_for_a_lock_that_huggingface_hub_holds(client, hub):
    lock = client.cache / f".locks/models--acme--tiny/{HASH}.lock"
    lock.parent.mkdir(parents=True)
    with WeakFileLock(lock):
        process = client.start()
        assert any(line.startswith("Waiting") for line in process.stderr)
        assert hub.ranges_sent() == []
    assert contents(client.finish(process)) == FILES


def test_two_downloads_at_once_fetch_each_byte_once(client, hub):
    hold = threading.Event()
    hub.faults[NAME] = [Fault(cut_after=1000, hold=hold)]
    first = client.start()
    assert any(NAME in line for line in first.stderr)
    second = client.start()
    assert any(line.startswith("Waiting") for line in second.stderr)
    hold.set()
    assert contents(client.finish(first)) == contents(client.finish(second)) == FILES
    assert hub.ranges_sent() == [None, "bytes=1000-"]


def test_a_new_commit_reuses_unchanged_blobs(client, hub):
    client.resolve()
    commit = hub.publish(FILES | {"config.json": b"{ }"})
    assert client.resolve().name == commit
    assert hub.ranges_sent() == [None]


def test_a_transfer_resumes_as_often_as_it_advances(client, hub):
    hub.faults[NAME] = [Fault(cut_after=100)] * 8
    assert contents(client.resolve()) == FILES
    assert hub.ranges_sent() == [None] + [f"bytes={100 * i}-" for i in range(1, 9)]


def test_a_server_that_ignores_ranges_starts_the_file_again(client, hub):
    hub.faults[NAME] = [Fault(cut_after=100), Fault(ignore_range=True)]
    assert contents(client.resolve()) == FILES
    assert len(hub.ranges_sent()) == 2


def test_a_stalled_transfer_is_resumed(client, hub):
    hold = threading.Event()
    hub.faults[NAME] = [Fault(cut_after=100, hold=hold)]
    assert contents(client.resolve(env={"HF_HUB_DOWNLOAD_TIMEOUT": "1"})) == FILES
    hold.set()
    assert "sent nothing for 1 s" in client.log


def test_the_next_run_resumes_after_this_one_gives_up(client, hub):
    hub.faults[NAME] = [Fault(cut_after=100), Fault(status=429)] + [Fault(status=503)] * 3
    assert f"{NAME}: the hub answered HTTP 503" in client.error()
    assert contents(client.resolve()) == FILES
    assert hub.ranges_sent() == [None] + ["bytes=100-"] * 5


@pytest.mark.parametrize("leftover", [b"junk", WEIGHTS, WEIGHTS + b"!"], ids=len)
def test_any_partial_file_ends_as_the_right_blob(client, leftover):
    client.blobs.mkdir(parents=True)
    (client.blobs / f"{HASH}.incomplete").write_bytes(leftover)
    assert contents(client.resolve()) == FILES


@pytest.mark.parametrize("name", ["config.json", NAME])
@pytest.mark.parametrize(("extra", "cause"), [(b"", "corrupt"), (b"!", "sent more")])
def test_wrong_bytes_never_enter_the_cache(client, hub, name, extra, cause):
    hub.faults[name] = [Fault(body=FILES[name][::-1] + extra)] * 2
    error = client.error()
    assert name in error and cause in error
    assert not list(client.blobs.glob(hash_of(name, FILES[name]) + "*"))


def test_a_file_larger_than_the_disk_is_refused_before_it_starts(client, hub):
    hub.header_overrides[NAME] = {"X-Linked-Size": 1 << 60}
    assert "make room" in client.error()
    assert hub.ranges_sent() == []


def test_a_failed_write_is_reported_and_can_be_resumed(client, hub):
    # Python ignores SIGXFSZ; so will the child, whose write then fails as on a full disk.
    assert "File too large" in client.error(limit="--fsize=5000", restore_signals=False)
    assert contents(client.resolve()) == FILES
    assert hub.ranges_sent() == [None, "bytes=5000-"]


def test_a_download_needs_less_memory_than_the_file(client, hub):
    hub.publish(FILES | {NAME: WEIGHTS * 16})
    assert (client.resolve(limit=f"--data={16 << 20}") / NAME).stat().st_size == 32 << 20


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_goes_to_the_hub_and_not_to_the_store(client, hub, source):
    client.cache.mkdir(parents=True)
    (client.cache.parent / "token").write_text("file\r\n")
    client.resolve(env={"HF_TOKEN": "variable"} if source == "variable" else {})
    sent = {(r.at_store, r.authorization) for r in hub.requests}
    assert sent == {(False, f"Bearer {source}"), (True, None)}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_token_file_that_cannot_be_used_is_reported(client, hub, encoding):
    client.cache.mkdir(parents=True)
    path = client.cache.parent / "token"
    path.write_text("hf_secret\r\n", encoding)
    client.resolve()
    notice = client.log.splitlines()[0]
    assert f"without a token: {path}: " in notice and "save it as UTF-8" in notice
    assert {r.authorization for r in hub.requests} == {None}


def test_https_needs_a_trusted_certificate_and_stays_encrypted(client, tmp_path):
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=hub -addext subjectAltName=IP:127.0.0.1"
    pem = tmp_path / "hub.pem"
    subprocess.run(["openssl", *request.split(), "-keyout", pem, "-out", pem], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    hub = MockHub(tls)
    hub.publish(FILES)
    client.env["HF_ENDPOINT"] = hub.url

    assert "certificate" in client.error()
    client.env["CURL_CA_BUNDLE"] = str(pem)
    assert contents(client.resolve(weights=False)) == SETTINGS
    assert "unencrypted" in client.error()
    hub.close()


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ({"X-Linked-Etag": "../../../escaped"}, "no valid hash"),
        ({"X-Repo-Commit": "../../escaped"}, "names no commit"),
        ({"X-Repo-Commit": "f" * 40}, "answered with"),
        ({"X-Linked-Size": "-1"}, "no valid size"),
        ({"Location": "escaped://127.0.0.1/"}, "not an http"),
        ({"Location": f"/{MODEL}/resolve/main/{NAME}"}, "redirected more than"),
    ],
)
def test_a_bad_header_is_refused(client, hub, headers, cause):
    hub.header_overrides[NAME] = headers
    assert cause in client.error()
    assert not list(client.home.rglob("escaped*"))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, f"has no {NAME}, pytorch_model.bin or index of either"),
        ({INDEX: index_of("lost.safetensors")}, "has no lost.safetensors"),
        ({INDEX: index_of("../up.safetensors")}, "not a plain file name"),
        ({INDEX: index_of(7)}, "not a plain file name"),
        ({INDEX: b"{}"}, "no weight_map"),
        ({INDEX: b"{"}, "not valid JSON"),
    ],
)
def test_missing_weights_or_a_bad_index_are_named(client, hub, files, cause):
    hub.publish(SETTINGS | files)
    assert cause in client.error()


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [
        (401, "GatedRepo", "gated"),
        (401, "RepoNotFound", "set HF_TOKEN"),
        (403, "", "refused access (HTTP 403)"),
        (404, "RepoNotFound", "no such model"),
        (404, "RevisionNotFound", "no revision main"),
        (404, "", "no config.json"),
    ],
)
def test_a_refusal_is_one_line_and_is_not_retried(client, hub, status, code, cause):
    hub.forced_reply = (status, {"X-Error-Code": code} if code else {})
    assert cause in client.error()
    assert client.log.startswith(f"error: {MODEL} (not a folder, so taken for a hub id): ")
    assert len(hub.requests) == 1


@pytest.mark.parametrize("revision", ["../up", "a/../../b", "/root", ""])
def test_a_revision_cannot_leave_the_cache(client, revision):
    assert "is not a branch" in client.error(revision=revision)


def test_only_a_complete_snapshot_stands_in_for_an_unreachable_hub(client, hub):
    folder = client.resolve(weights=False)
    hub.forced_reply = (503, {})
    assert client.resolve(weights=False) == folder
    assert "Using the cached copy" in client.log
    assert "HTTP 503" in client.error()
    assert f"the cache has no {NAME}" in client.error(env={"HF_HUB_OFFLINE": "1"})


def test_a_newer_commit_without_its_weights_does_not_displace_the_old(client, hub):
    folder = client.resolve()
    newer = hub.publish(FILES | {NAME: b"newer"})
    assert client.resolve(weights=False).name == newer
    hub.faults[NAME] = [Fault(status=500)] * 5
    assert client.resolve() == folder
    hub.close()
    assert client.resolve() == folder


def test_progress_is_plain_lines_in_a_log(client):
    client.resolve()
    assert f"  {NAME}: 100% of 2.0 MiB" in client.log
    assert "\x1b" not in client.log


def test_progress_is_a_bar_on_a_terminal(client):
    screen, terminal = pty.openpty()
    client.resolve(stderr=terminal)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as reader, pytest.raises(OSError):  # EIO is its end.
        while True:
            shown += reader.read(4096)
    assert b"\r  [" + b"=" * 30 + b"] 100% of 2.0 MiB" in shown


def test_the_real_hub_gives_the_same_files_as_to_huggingface_hub(client, hub_file):
    expected = [hub_file(REAL_MODEL, name) for name in ("config.json", "tokenizer.json")]
    client.env = os.environ | {"HF_HUB_CACHE": str(client.cache)}
    process = client.start(REAL_MODEL, expected[0].parent.name, weights=False)
    output, log = process.communicate()
    unreachable = "Trying again" in log or "HF_HUB_OFFLINE" in log
    if process.returncode != 0 and unreachable and not os.environ.get("CI"):
        pytest.skip(f"the hub is unreachable: {log.splitlines()[-1]}")
    assert process.returncode == 0, log
    for path in expected:
        assert (Path(output.strip()) / path.name).read_bytes() == path.read_bytes()
