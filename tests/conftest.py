"""Fixtures for every Python test: where the binaries are, and files from the Hugging Face hub."""

import gc
import os
import signal
from pathlib import Path

import pytest

# Their helpers make checks, which should show their operands as those in a test do.
pytest.register_assert_rewrite("tests.e2e.answers", "tests.e2e.cuda")

REPOSITORY = Path(__file__).resolve().parent.parent
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]


def pytest_configure():
    # Tests run side by side, so the thread pools of torch, numpy and tokenizers would only spin.
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"):
        os.environ.setdefault(name, "1")
    # Under nohup, children would inherit an ignored SIGHUP. A handler is not inherited.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)
    # The same goes for SIGINT, in a script's background job.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    # With torch imported, a full collection can stop a test for longer than the timeouts that it
    # gave its server. So those run only between files.
    gc.set_threshold(*gc.get_threshold()[:2], 1 << 30)


def pytest_collection_modifyitems(items):
    """Starts the long files first, so that no process is left to run one alone at the end."""
    items.sort(key=lambda item: item.get_closest_marker("long") is None)


@pytest.fixture(scope="module", autouse=True)
def _collect_garbage():
    gc.collect()
    gc.freeze()  # Later collections pass over what has survived.


@pytest.fixture(scope="session")
def build_dir():
    """The CMake build folder, with `bin/` and `test-bin/` in it."""
    return Path(os.environ.get("CISTERN_BUILD_DIR", REPOSITORY / "build")).resolve()


@pytest.fixture(scope="session")
def hub_file():
    """hub_file(repo, filename) is the file's path in the hub cache, downloaded if need be.

    When the file cannot be had the test is skipped, except in CI, where it fails.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    def fetch(repo, filename):
        cached = try_to_load_from_cache(repo, filename)
        if isinstance(cached, str):
            return Path(cached)
        try:
            return Path(hf_hub_download(repo, filename))
        except Exception as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"the hub did not serve {repo}/{filename}: {type(error).__name__}")

    return fetch


@pytest.fixture(scope="session")
def real_model_dir(hub_file):
    """The folder of the default model, weights included."""
    (folder,) = {hub_file(REAL_MODEL, name).parent for name in REAL_MODEL_FILES}
    return folder
