"""Which of a repository's GGUF files a name picks, and how they are downloaded and cached."""

import json
import os

import huggingface_hub
import pytest

from tests.e2e.gguf_models import GgufModel, Stored, tiny_gguf
from tests.e2e.models import TinyModel
from tests.scheduler.hub.driver import FILES, NAME, contents
from tests.scheduler.hub.mock_hub import MODEL, Fault, hash_of

OFFLINE = {"HF_HUB_OFFLINE": "1"}
SPLIT = [f"Q8_0/tiny-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
NAMES = [
    *(f"tiny-{tag}.gguf" for tag in ["Q4_K_M", "Q4_K_S", "BF16", "IQ4_XS", "UD-IQ4_XS"]),
    *["tiny.f16.gguf", "tiny+_q4_0.gguf", "tiny-UD-Q5_K_XL.gguf", *SPLIT],
    *["mmproj-F16.gguf", "mmproj-tiny-F32.gguf", "imatrix.gguf", "../../out-Q2_K.gguf"],
]
TAGS = "BF16, F16, IQ4_XS, Q4_0, Q4_K_M, Q4_K_S, Q8_0, UD-IQ4_XS, UD-Q5_K_XL"
ONE = "tiny-Q4_K_M.gguf"
TAGGED = f"{MODEL}:Q4_K_M"


@pytest.fixture(scope="module")
def stubs(tmp_path_factory):
    """For each name, a well-formed file that holds no model."""
    path = tmp_path_factory.mktemp("stubs") / "stub.gguf"
    tensors = {"weight": Stored.random_bytes("Q8_0", 64, 64)}
    return {
        name: GgufModel("llama", {}, tensors, {"general.name": name}).write(path).read_bytes()
        for name in NAMES
    }


@pytest.fixture
def hub(hub, stubs):
    hub.lists_files = True
    hub.publish(stubs | {"README.md": b"Not needed."})
    return hub


def downloaded(hub):
    return set(hub.bytes_sent)


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (TAGGED, [ONE]),
        (f"{MODEL}:q4_k_m", [ONE]),
        (f"hf.co/{TAGGED}", [ONE]),
        (f"{MODEL}:{ONE}", [ONE]),
        (f"{MODEL}:F16", ["tiny.f16.gguf"]),
        (f"{MODEL}:Q4_0", ["tiny+_q4_0.gguf"]),
        (f"{MODEL}:IQ4_XS", ["tiny-IQ4_XS.gguf"]),
        (f"{MODEL}:UD-IQ4_XS", ["tiny-UD-IQ4_XS.gguf"]),
        (f"{MODEL}:Q5_K_XL", ["tiny-UD-Q5_K_XL.gguf"]),
        (f"{MODEL}:Q8_0", SPLIT),
        (f"{MODEL}:{SPLIT[0]}", SPLIT),
    ],
)
def test_a_tag_downloads_just_its_files_which_then_serve_offline(client, hub, stubs, model, names):
    first = client.resolve(model)
    snapshot = client.blobs.parent / "snapshots" / hub.refs["main"]
    assert first == snapshot / names[0]
    assert downloaded(hub) == set(names)
    assert [(snapshot / name).read_bytes() for name in names] == [stubs[name] for name in names]
    assert client.resolve(model, env=OFFLINE) == first


@pytest.mark.parametrize("tag", ["Q4_K", "K_M", "F32", "Q2_K"])
def test_an_unknown_tag_lists_those_that_exist(client, hub, tag):
    assert client.error(f"{MODEL}:{tag}").endswith(f"with the tag {tag} (its tags: {TAGS})")
    assert not downloaded(hub)


def test_a_tag_that_fits_two_models_lists_them(client, hub, stubs):
    hub.publish({f"tiny-{size}-Q8_0.gguf": stubs[ONE] for size in ("1B", "3B")})
    assert client.error(f"{MODEL}:Q8_0").endswith("tiny-1B-Q8_0.gguf, tiny-3B-Q8_0.gguf")
    assert client.resolve(f"{MODEL}:3b-q8_0").name == "tiny-3B-Q8_0.gguf"


def test_a_whole_file_is_taken_before_its_parts(client, hub, stubs):
    hub.publish(dict.fromkeys([*SPLIT, "tiny-Q8_0.gguf"], stubs[ONE]))
    assert client.resolve(f"{MODEL}:Q8_0").name == "tiny-Q8_0.gguf"


def test_a_missing_part_is_named(client, hub, stubs):
    hub.publish({SPLIT[0]: stubs[SPLIT[0]]})
    assert client.error(f"{MODEL}:Q8_0").endswith(f"the model has no {SPLIT[1]}")


@pytest.mark.parametrize("weights", [True, False])
@pytest.mark.parametrize("others", [{}, {"config.json": b'{"model_type": "llama"}'}])
def test_without_a_tag_the_one_model_is_taken_or_else_the_tags_are_listed(
    client, hub, stubs, others, weights
):
    hub.publish(stubs | others)
    assert client.error(weights=weights).endswith(f"after a colon: {TAGS}")
    hub.publish({name: stubs[name] for name in (ONE, "mmproj-F16.gguf")} | others)
    path = client.resolve(weights=weights)
    assert path.name == ONE
    assert client.resolve(f"{MODEL}:latest", weights=weights) == path
    assert client.resolve(weights=weights, env=OFFLINE) == path
    hub.list_faults = [(429, {})] * 2
    assert client.resolve(weights=weights) == path
    assert "Using the cached copy" in client.log


def test_a_cached_gguf_file_never_stands_in_for_other_weights(client, hub, stubs):
    hub.publish(FILES | stubs)
    client.resolve(TAGGED)
    assert "the cache has no config.json" in client.error(env=OFFLINE)
    assert not any(name.endswith(".gguf") for name in contents(client.resolve(weights=False)))
    assert (client.resolve() / NAME).read_bytes() == FILES[NAME]


def test_the_cache_is_shared_with_huggingface_hub(client, hub):
    ours = client.resolve(f"{MODEL}:Q8_0")
    client.resolve(TAGGED, weights=False)
    found = huggingface_hub.try_to_load_from_cache(MODEL, SPLIT[0], cache_dir=client.cache)
    assert found == str(ours)
    scan = huggingface_hub.scan_cache_dir(client.cache)
    assert ([repo.nb_files for repo in scan.repos], scan.warnings) == ([2], [])


def test_offline_names_the_tags_that_are_cached(client):
    client.resolve(TAGGED)
    assert client.error(f"{MODEL}:Q8_0", env=OFFLINE).endswith("(its tags: Q4_K_M)")


def test_a_hub_that_fails_is_retried_unless_the_file_is_cached(client, hub):
    hub.list_faults = [(503, {})] * 2
    path = client.resolve(TAGGED)
    hub.list_faults = [(503, {})] * 2
    assert client.resolve(TAGGED) == path
    assert "Using the cached copy of acme/tiny:Q4_K_M" in client.log
    assert len(hub.list_faults) == 1


def test_a_mirror_without_lists_needs_the_files_name(client, hub):
    hub.lists_files = False
    assert client.error(TAGGED).endswith("give the GGUF file's whole name as the tag")
    assert client.resolve(f"{MODEL}:{SPLIT[0]}").is_file()
    assert downloaded(hub) == set(SPLIT)


def test_a_sub_folder_works_without_links_or_hashes(client, hub, stubs):
    hub.header_overrides = {name: {"X-Linked-Etag": '"not-a-hash"'} for name in SPLIT}
    path = client.resolve(f"{MODEL}:Q8_0", env={"HF_HUB_DISABLE_SYMLINKS": "1"})
    assert not path.is_symlink() and path.read_bytes() == stubs[SPLIT[0]]


def test_a_corrupt_download_is_refused_and_a_cut_copy_is_replaced(client, hub, stubs):
    hub.faults[ONE] = [Fault(body=stubs["tiny-Q4_K_S.gguf"])] * 2
    assert "the download is corrupt" in client.error(TAGGED)
    path = client.resolve(TAGGED)
    os.truncate(client.blobs / hash_of(ONE, stubs[ONE]), len(stubs[ONE]) - 100)
    assert "the cached copy is damaged" in client.error(TAGGED, env=OFFLINE)
    assert client.resolve(TAGGED) == path and path.read_bytes() == stubs[ONE]


def test_a_file_that_is_not_there_is_not_looked_for_on_the_hub(client, hub):
    assert "owner/name:tiny.gguf" in client.error(f"{MODEL}/tiny.gguf")
    assert not hub.requests


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its header takes several ranges to fetch, and is under a tenth of the file."""
    folder = tmp_path_factory.mktemp("settings")
    converted, _ = tiny_gguf(folder, TinyModel(hidden_size=512), lambda _: "F16")
    return converted.changed(other_keys={"general.description": "x" * 150_000})


def publish(hub, model, folder, **options):
    model.write(folder / "repository" / "tiny-F16.gguf", **options)
    files = contents(folder / "repository")
    hub.publish(files)
    return files


def assert_only_headers_were_sent(hub, files):
    assert downloaded(hub) == set(files)
    assert hub.bytes_sent.total() < sum(map(len, files.values())) / 8


@pytest.mark.parametrize("options", [{}, {"split_max_tensors": 12}], ids=["whole", "split"])
def test_plan_is_exact_from_the_headers_alone(run, client, hub, model, tmp_path, options):
    files = publish(hub, model, tmp_path, **options)
    flags = ("--memory", "1GiB")
    plan = json.loads(run("plan", *flags, model=f"{MODEL}:F16").stdout)
    assert_only_headers_were_sent(hub, files)
    assert plan == json.loads(run("plan", *flags, model=tmp_path / "repository").stdout)
    client.env |= OFFLINE
    assert plan == json.loads(run("plan", *flags, model=f"{MODEL}:F16").stdout)
    assert "the cache has no GGUF file" in run("batch", model=f"{MODEL}:F16", status=1).stderr


@pytest.mark.parametrize(
    "faults",
    [[Fault(), Fault(cut_after=1000), Fault(status=503)], [Fault(ignore_range=True)] * 3],
    ids=["cut", "ranges ignored"],
)
def test_a_header_arrives_whole_from_a_poor_server(client, hub, model, tmp_path, faults):
    ((name, data),) = publish(hub, model, tmp_path).items()
    hub.faults[name] = list(faults)
    header = client.resolve(weights=False).read_bytes()
    assert not hub.faults[name]
    assert data.startswith(header) and b"output.weight" in header[-100:]


@pytest.mark.parametrize("size", [0, 100_000, 1_000_000])
def test_a_file_that_is_cut_on_the_hub_is_refused(client, hub, model, tmp_path, size):
    ((name, data),) = publish(hub, model, tmp_path).items()
    hub.publish({name: data[:size]})
    assert f": {name}: " in client.error(weights=False)
    assert not [path for path in client.cache.rglob("*") if name in path.name]


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({"other_keys": {"tokenizer.ggml.pre": "newer"}}, [], '"newer" is not supported'),
        ({"tensors": {"output.weight": Stored.random_bytes("Q2_K", 1024, 512)}}, [], "Q2_K"),
        ({}, ["--memory", "8MiB"], "The smallest budget that works"),
    ],
    ids=["tokenizer", "type", "budget"],
)
def test_a_refusal_comes_before_the_weights(run, hub, model, tmp_path, changes, flags, cause):
    files = publish(hub, model.changed(**changes), tmp_path)
    assert cause in run("serve", *flags, model=f"{MODEL}:F16", status=1).stderr.splitlines()[-1]
    assert_only_headers_were_sent(hub, files)


def test_a_split_model_runs_from_the_hub_and_then_offline(run, client, hub, model, tmp_path):
    files = publish(hub, model, tmp_path, split_max_tensors=12)
    hub.publish({f"F16/{name}": data for name, data in files.items()})
    output = client.home / "out.jsonl"

    def choices(model):
        output.unlink(missing_ok=True)
        run("batch", "--temperature", "0", model=model)
        return json.loads(output.read_text())["response"]["body"]["choices"]

    local = choices(tmp_path / "repository")
    assert choices(f"{MODEL}:f16") == local
    client.env |= OFFLINE
    assert choices(f"{MODEL}:f16") == local
