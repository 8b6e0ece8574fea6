"""The machine changes around a server, and its workers still come back or stay."""

import shutil
import signal
import subprocess
import time

import pytest

from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.client import GREEDY, collect
from tests.e2e.models import TinyModel
from tests.e2e.server import suspend, wait_for
from tests.e2e.workers.answer import answer

pytestmark = pytest.mark.long


def point(link, target):
    link.unlink(missing_ok=True)
    link.symlink_to(target)
    return link


def test_link_that_moves_to_another_model_is_not_followed(serve, tmp_path):
    old, current = TinyModel().write(tmp_path / "v1"), tmp_path / "current"
    server = serve("--recovery-timeout", 5, model=point(current, old))
    before = answer(server)
    point(current, TinyModel(seed=1).write(tmp_path / "v2"))
    server.workers()[0].kill()
    assert answer(server) == before

    # Unless the old folder has gone, and the link leads to the same model.
    point(current, old.rename(tmp_path / "v3"))
    server.workers()[0].kill()
    assert answer(server) == before


def test_volume_that_is_away_is_waited_for(serve, tmp_path):
    folder = TinyModel().write(tmp_path / "volume")
    server = serve(model=folder)
    before = answer(server)
    away = folder.rename(tmp_path / "away")
    server.workers()[0].kill()
    call = server.client.start("abc", max_tokens=20, **GREEDY)
    with pytest.raises(subprocess.TimeoutExpired):
        server.process.wait(12)  # Longer than the attempts that another model gets.
    away.rename(folder)
    assert collect(call) == [before]


def test_volume_that_stays_away_ends_the_server_after_the_timeout(serve, tmp_path):
    server = serve("--recovery-timeout", 0.5, model=TinyModel().write(tmp_path / "volume"))
    shutil.rmtree(tmp_path / "volume")
    server.expected_exit = 1
    server.workers()[0].kill()
    server.process.wait(DEADLINE_SECONDS)
    assert "config.json: No such file" in server.log().splitlines()[-1]


def test_worker_restarts_when_tmpdir_cannot_be_written_to(serve, tmp_path):
    link = point(tmp_path / "tmp", tmp_path)
    server = serve("--recovery-timeout", 5, env={"TMPDIR": str(link)})
    before = answer(server)
    point(link, "/proc")  # Not even root can make a folder there.
    server.workers()[0].kill()
    assert answer(server) == before


def test_workers_ignore_sighup(serve, attach, start_worker):
    remote = start_worker()
    servers = [serve(), attach([remote])]
    for process in (*servers[0].workers(), remote.process):
        process.send_signal(signal.SIGHUP)
    for server in servers:
        assert len(server.client.generate("abc", timeout=30, max_tokens=4, **GREEDY).tokens) == 4
        assert server.status()["epoch"] == 1


def test_timeouts_do_not_count_a_suspension(serve, tmp_path):
    folder = TinyModel().write(tmp_path / "volume")
    stepping = serve("--step-timeout", 4)  # The first ping is sent after 2 seconds.
    recovering = serve("--recovery-timeout", 4, model=folder)
    away = folder.rename(tmp_path / "away")
    recovering.workers()[0].kill()
    wait_for(lambda: "config.json: No such file" in recovering.log(), "an attempt to fail")
    with recovering.unresponsive(), stepping.frozen():
        # Ready for the next attempt, so that few are needed in the time that is left.
        folder.mkdir()
        (folder / "config.json").write_text("[]")
        call = stepping.client.start("abc", max_tokens=4, **GREEDY)
        stepping.wait_for_requests(1)
        with stepping.unresponsive():
            time.sleep(4.5)
        stepping.wait_for_requests(1)

    wait_for(lambda: "expected a JSON object" in recovering.log(), "another attempt to fail")
    shutil.rmtree(folder)
    away.rename(folder)
    recovering.wait_for_epoch(after=1)
    assert len(collect(call)[0].tokens) == 4
    assert stepping.status()["epoch"] == 1


def test_ping_fails_for_a_frozen_worker(build_dir, start_worker):
    workers = [start_worker(), start_worker()]
    command = [build_dir / "bin" / "cistern-worker"]
    command += [f"--ping={worker.address.split(':')[1]}" for worker in workers]
    assert subprocess.run(command).returncode == 0
    suspend(workers[1].process.pid)
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert f"port {workers[1].address.split(':')[1]} did not react" in result.stderr


def test_remote_worker_exits_when_its_step_never_ends(start_worker, attach):
    worker, context = start_worker("--scheduler-timeout", 2), 1 << 17
    sizes = ("--kv-cache-tokens", context, "--max-num-batched-tokens", context)
    server = attach(
        [worker], *sizes, "--step-timeout", 2, model=TinyModel(context=context, layers=8)
    )
    call = server.client.start([5] * (context - 2), max_tokens=1)  # Minutes for one thread.
    assert worker.process.wait(30) == 1
    assert "a step is still running" in worker.log()
    call.cancel()
