"""How the programs are built."""

import struct
import subprocess

import pytest


@pytest.mark.parametrize(
    "name", ["cistern", "cistern-grammar", "cistern-worker", "cistern-worker-cuda"]
)
def test_no_unoptimised_file_is_linked_in(build_dir, name):
    """One is enough to give the whole program its slow copies of the standard library."""
    program = build_dir / "bin" / name
    if "CMAKE_BUILD_TYPE:STRING=Release" not in (build_dir / "CMakeCache.txt").read_text():
        pytest.skip("this is not a release build")
    if name.endswith("cuda") and not program.exists():
        pytest.skip("this build has no CUDA")
    symbols = subprocess.check_output(["nm", "--demangle", program], text=True).splitlines()
    assert any("cistern::" in symbol for symbol in symbols)
    # Any level of optimisation inlines this.
    assert [symbol for symbol in symbols if "&& std::forward<" in symbol][:3] == []


def test_cuda_worker_has_machine_code_for_every_listed_gpu(build_dir, cuda_model_dir, tmp_path):
    """A driver that is older than the toolkit cannot compile its PTX."""
    section = tmp_path / "fatbin"
    worker = build_dir / "bin" / "cistern-worker-cuda"
    subprocess.check_call(["objcopy", "-O", "binary", "-j", ".nv_fatbin", worker, section])
    data, cubin = section.read_bytes(), 2
    found = []
    for module in data.split(struct.pack("<I", 0xBA55ED50))[1:]:
        (size,) = struct.unpack_from("<Q", module, 4)
        entries, capabilities = module[12 : 12 + size], set()
        while entries:
            kind, header_size, payload_size, capability = struct.unpack_from("<HxxIQ12xI", entries)
            capabilities |= {capability} if kind == cubin else set()
            entries = entries[header_size + payload_size :]
        found.append(capabilities)
    for _ in ("attention", "matmul"):  # Hopper's own kernels.
        found.remove({90})
    assert found and all(each == {80, 89, 90, 100, 120} for each in found)
