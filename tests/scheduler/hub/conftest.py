import pytest

from tests.scheduler.hub.driver import FILES, Client
from tests.scheduler.hub.mock_hub import MockHub


@pytest.fixture
def hub():
    hub = MockHub()
    hub.publish(FILES | {"README.md": b"Not needed."})
    yield hub
    hub.close()


@pytest.fixture
def client(build_dir, tmp_path, hub):
    return Client(build_dir / "test-bin/resolve_model_driver", tmp_path, hub)
