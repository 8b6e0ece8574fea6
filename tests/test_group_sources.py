"""scripts/group_sources.py joins two files only if that changes the meaning of neither."""

import pytest

from scripts.group_sources import group_sources


def private(code):
    return f"namespace {{\n{code}\n}}  // namespace\n"


def are_joined(tmp_path, *texts):
    files = [tmp_path / f"{number}.cc" for number in range(len(texts))]
    for file, text in zip(files, texts):
        file.write_text(text)
    groups = group_sources(files)
    assert sorted(file for group in groups for file in group) == files
    return len(groups) == 1


@pytest.mark.parametrize(
    "declaration",
    [
        private("int Name(int x) { return x; }"),
        private("template <typename T>\nstd::function<void(T)> Name() {}"),
        private("constexpr char Name[] = {1};"),
        private("struct Name : Base {};"),
        private("enum class Name : uint8_t { kA };"),
        "static int Name() {}\n",
        "using other::Name;\n",
        "namespace Name = std::filesystem;\n",
    ],
)
def test_a_private_name_is_hidden_from_other_files(tmp_path, declaration):
    user = "void Use() { Name(); }\n"
    assert not are_joined(tmp_path, declaration, user)
    assert not are_joined(tmp_path, user, declaration)
    assert not are_joined(tmp_path, declaration, declaration)
    assert are_joined(tmp_path, declaration, 'void Use() { x.Name("Name"); }  // Name\n')


def test_a_private_name_is_kept_from_one_that_a_header_declares(tmp_path):
    includer = '#include "common/dtype.h"\n'
    assert not are_joined(tmp_path, private("struct DType {};"), includer)
    assert are_joined(tmp_path, private("struct Unheard {};"), includer)


def test_files_share_an_alias_only_if_it_is_the_same_and_both_use_it(tmp_path):
    alias, use = "using a::Name;\n", "void Use() { Name(); }\n"
    assert are_joined(tmp_path, alias + use, alias + use)
    assert not are_joined(tmp_path, alias, alias + use)
    assert not are_joined(tmp_path, "using b::Name;\n" + use, alias + use)


@pytest.mark.parametrize("text", ["#define A 1\n", "using namespace std;\n"])
def test_a_file_that_would_affect_the_next_stays_alone(tmp_path, text):
    assert not are_joined(tmp_path, text, "int x;\n")
