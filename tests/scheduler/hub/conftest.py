import pytest

from tests.e2e.commands import run_cistern
from tests.scheduler.hub.driver import COMMANDS, FILES, Client
from tests.scheduler.hub.mock_hub import MODEL, MockHub


@pytest.fixture
def hub():
    hub = MockHub()
    hub.publish(FILES | {"README.md": b"Not needed."})
    yield hub
    hub.close()


@pytest.fixture
def client(build_dir, tmp_path, hub):
    return Client(build_dir / "test-bin/resolve_model_driver", tmp_path, hub)


@pytest.fixture
def run(build_dir, client):
    """run(command, flags...) runs `cistern` itself, with the client's cache."""
    (client.home / "in.txt").write_text("A prompt\n")

    def run(command, *flags, model=MODEL, status=0):
        words = [command, model, "--device", "cpu", "--threads", "1", *COMMANDS[command], *flags]
        return run_cistern(build_dir, *words, status=status, cwd=client.home, env=client.env)

    return run
