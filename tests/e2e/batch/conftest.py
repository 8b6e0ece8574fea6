import pytest

from tests.e2e.batch.jobs import Job


@pytest.fixture
def make_job(build_dir, tiny_model_dir, tmp_path):
    """make_job(*flags, model=..., server=..., name=...) has the input `name` in a fresh folder."""

    def make(*flags, model=tiny_model_dir, server=None, name="in.jsonl"):
        where = [model, "--served-model-name", "tiny", "--device", "cpu", "--threads", 1]
        if "--memory" not in flags:
            where += ["--kv-cache-tokens", 4096]
        if server:
            where = ["--server", server.grpc_address]
        binary = build_dir / "bin" / "cistern"
        return Job(binary, [*where, *flags], tmp_path / name, tmp_path / f"{name}.out")

    return make


@pytest.fixture
def job(make_job):
    """With a model of its own."""
    return make_job()


@pytest.fixture
def served_job(make_job, tiny_server):
    """On the shared server, which is quicker."""
    return make_job(server=tiny_server)


@pytest.fixture(params=["job", "served_job"])
def either_job(request):
    return request.getfixturevalue(request.param)
