"""How the programs are built."""

import subprocess

import pytest


@pytest.mark.parametrize("name", ["cistern", "cistern-worker", "cistern-worker-cuda"])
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
