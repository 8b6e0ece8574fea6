"""What Cistern finds in the files that torch.save writes is what was saved."""

import json
import os
import pickle
import subprocess
import zipfile
from typing import NamedTuple

import pytest
import torch

NAME = "pytorch_model.bin"
MIB = 1 << 20
STORAGES = {
    torch.bfloat16: "torch.BFloat16Storage",
    torch.float16: "torch.HalfStorage",
    torch.float32: "torch.FloatStorage",
}


class Listed(NamedTuple):
    file: str
    type: str
    shape: list[int]
    offset: int
    size: int

    def read(self):
        with open(self.file, "rb") as file:
            return os.pread(file.fileno(), self.size, self.offset)


class Folder:
    def __init__(self, driver, path):
        self.driver = driver
        self.path = path
        self.file = path / NAME

    def run(self, status):
        result = subprocess.run([self.driver, self.path], capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        peak, *self.lines = result.stdout.splitlines()
        self.peak_bytes = int(peak)
        return result.stderr

    def list(self):
        self.run(0)
        return {
            name: Listed(file, kind, *map(json.loads, numbers))
            for name, file, kind, *numbers in (line.split("\t") for line in self.lines)
        }

    def assert_holds(self, tensors):
        listed = self.list()
        assert listed.keys() == tensors.keys()
        for name, tensor in tensors.items():
            assert listed[name].type == STORAGES[tensor.dtype], name
            assert listed[name].shape == list(tensor.shape), name
            assert listed[name].read() == bytes_of(tensor), name

    def refusal(self, file=NAME):
        (line,) = self.run(1).splitlines()
        assert line.startswith(f"{self.path / file}: ")
        return line

    def rezip(self, changes=None, **options):
        """Writes the file again with Python's zipfile. An entry changed to None is left out."""
        with zipfile.ZipFile(self.file) as archive:
            entries = {name.split("/", 1)[1]: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(self.file, "w", **options) as archive:
            archive.comment = b"A comment."
            for name, data in (entries | (changes or {})).items():
                if data is not None:
                    archive.writestr(f"archive/{name}", data)


@pytest.fixture
def folder(build_dir, tmp_path):
    torch.manual_seed(0)
    return Folder(build_dir / "test-bin/list_tensors_driver", tmp_path)


def bytes_of(tensor):
    return bytes(tensor.detach().flatten().clone().untyped_storage())


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_modules_state_dict(folder, protocol):
    layers = [torch.nn.Linear(3, 300, dtype=dtype) for dtype in [*STORAGES] * 20]
    tensors = torch.nn.Sequential(*layers).state_dict()
    torch.save(tensors, folder.file, pickle_protocol=protocol)
    folder.assert_holds(tensors)


def test_views_that_share_a_storage(folder):
    base = torch.randn(9, 8, dtype=torch.float16)
    tensors = {
        "whole": base,
        "tied": base,
        "rows": base[2:5],
        "part_of_a_row": base[8, 3:],
        "scalar": base[4, 4],
        "extent_of_one": base[6:7].t(),
        "empty": base[9:],
        "parameter": torch.nn.Parameter(base[1:].view(2, 4, 8)),
        "名前": base[0],
    }
    torch.save(tensors, folder.file)
    folder.assert_holds(tensors)


def test_other_types_are_listed_by_name(folder):
    types = {"mask": torch.bool, "ids": torch.int64, "small": torch.float8_e4m3fn}
    torch.save({name: torch.zeros(2, 3, dtype=dtype) for name, dtype in types.items()}, folder.file)
    assert {name: tensor.type for name, tensor in folder.list().items()} == {
        "mask": "torch.BoolStorage",
        "ids": "torch.LongStorage",
        "small": "torch.float8_e4m3fn",
    }


def test_a_file_of_over_4_gib(folder):
    """It is sparse: torch leaves room for the data, and only the views are filled in."""
    storage = torch.empty(2**31 + 100, dtype=torch.bfloat16)
    with torch.serialization.skip_data():
        torch.save({"far": storage[-12:].view(3, 4), "next": torch.empty(5)}, folder.file)
    tensors = {"far": torch.randn(3, 4, dtype=torch.bfloat16), "next": torch.randn(5)}
    reader = torch._C.PyTorchFileReader(str(folder.file))
    offsets = {
        "far": reader.get_record_offset("data/0") + storage.nbytes - tensors["far"].nbytes,
        "next": reader.get_record_offset("data/1"),
    }
    assert min(offsets.values()) > 2**32
    with folder.file.open("r+b") as file:
        for name, tensor in tensors.items():
            os.pwrite(file.fileno(), bytes_of(tensor), offsets[name])
    try:
        folder.assert_holds(tensors)
        assert folder.peak_bytes < MIB
    finally:
        folder.file.unlink()


def test_a_plain_zip_without_a_byte_order_as_older_versions_wrote(folder):
    tensors = {"a": torch.randn(3), "b": torch.randn(2, 2)}
    torch.save(tensors, folder.file)
    folder.rezip({"byteorder": None})
    folder.assert_holds(tensors)


def test_shards_count_unless_there_is_a_whole_file(folder):
    tensors = {"a": torch.randn(3), "b": torch.randn(4)}
    index = {"weight_map": {name: f"{name}.bin" for name in tensors}}
    (folder.path / f"{NAME}.index.json").write_text(json.dumps(index))
    for name, tensor in tensors.items():
        torch.save({name: tensor}, folder.path / f"{name}.bin")
    folder.assert_holds(tensors)

    whole = {"c": torch.randn(5)}
    torch.save(whole, folder.file)
    folder.assert_holds(whole)
    folder.file.unlink()

    torch.save({"c": tensors["b"]}, folder.path / "b.bin")
    assert "tensor b is missing" in folder.refusal("b.bin")
    (folder.path / "b.bin").unlink()
    assert "No such file" in folder.refusal("b.bin")


def test_safetensors_come_first(folder):
    from safetensors.torch import save_file

    torch.save({"old": torch.zeros(1)}, folder.file)
    save_file({"new": torch.zeros(1)}, folder.path / "model.safetensors")
    assert list(folder.list()) == ["new"]


def test_a_file_cut_anywhere_says_so(folder):
    torch.save({"a": torch.randn(100)}, folder.file)
    whole = folder.file.read_bytes()
    for size in [0, 3, *range(4, len(whole), 97), *range(len(whole) - 23, len(whole))]:
        folder.file.write_bytes(whole[:size])
        assert f"cut short at {size} bytes" in folder.refusal()


def test_a_call_in_the_pickle_is_named_and_not_made(folder):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder.path / "made"),)

    torch.save({"a": MakesAFolder()}, folder.file)
    assert "a: is made by calling posix.mkdir" in folder.refusal()
    assert not (folder.path / "made").exists()


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ({"a": torch.zeros(2, 3).t()}, "a: is not contiguous"),
        ({"a": torch.zeros(6)[::2]}, "a: is not contiguous"),
        ({"a": torch.zeros(1).expand(4)}, "a: is not contiguous"),
        ({"a": torch.zeros(2)._neg_view()}, "a: is a negated or conjugated view"),
        ({"a": torch.zeros(2).to_sparse()}, "calling torch._utils._rebuild_sparse_tensor"),
        ({"model": {"a": torch.zeros(2)}}, "model: is not a tensor"),
        ({1: torch.zeros(2)}, "key that is not a tensor's name"),
        ([torch.zeros(2)], "does not hold a state dict"),
        (torch.nn.Identity(), "opcode 0x81 has no place among tensors"),
    ],
)
def test_what_is_not_a_state_dict_of_plain_tensors_is_refused(folder, saved, cause):
    torch.save(saved, folder.file)
    assert cause in folder.refusal()


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({}, {"compression": zipfile.ZIP_DEFLATED}, "is compressed"),
        ({"byteorder": b"big"}, {}, "not little-endian"),
        ({"data/0": None}, {}, "a: zip entry archive/data/0 is missing"),
        ({"data/0": bytes(15)}, {}, "a: reaches outside its storage"),
        ({"data.pkl": None}, {}, "data.pkl is missing"),
        ({"data.pkl": pickle.dumps({}, 2)[:-1]}, {}, "the pickle is cut short"),
        ({"data.pkl": bytes(MIB + 1)}, {}, "over the limit"),
    ],
)
def test_an_altered_archive_is_refused(folder, changes, options, cause):
    torch.save({"a": torch.zeros(4)}, folder.file)
    folder.rezip(changes, **options)
    assert cause in folder.refusal()


def test_other_formats_are_refused_by_name(folder):
    torch.save({"a": torch.zeros(4)}, folder.file, _use_new_zipfile_serialization=False)
    assert "format of PyTorch before 1.6" in folder.refusal()
    folder.file.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in folder.refusal()
    folder.file.write_text("<html>Not found</html>")
    assert "not a file that torch.save wrote" in folder.refusal()


@pytest.mark.parametrize("opcodes", [b"N", b"(", b"\x85", b"\x94", b"h\x00", b"h\x00h\x00\x87\x94"])
def test_no_pickle_takes_much_memory(folder, opcodes):
    torch.save({}, folder.file)
    folder.rezip({"data.pkl": b"]q\x00" + opcodes * ((MIB - 3) // len(opcodes))})
    folder.refusal()
    assert folder.peak_bytes < 24 * MIB
