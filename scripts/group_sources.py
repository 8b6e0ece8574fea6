"""Picks C++ files that can be compiled as one, which parses the headers that they share only once.

Files are grouped only if none mentions a name that is private to another. So joining them changes
no file's meaning, and authors need not keep private names unique. Declarations are recognised by
starting a line, as clang-format has them do.

Run with files as arguments, it prints each group of two or more on a line, separated by tabs.
"""

import functools
import re
import sys
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MAX_GROUP_FILES = 16  # Bounds the compiler's memory.

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|/\*.*?\*/|R"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\])'""", re.DOTALL
)
# These would change the meaning of the files after them. Highway's kernels include themselves.
NEEDS_OWN_UNIT = re.compile(
    r"^(#(define|undef|pragma(?! GCC unroll))|using namespace) ", re.MULTILINE
)
UNNAMED_NAMESPACE = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.MULTILINE | re.DOTALL)
PRIVATE_ELSEWHERE = re.compile(r"^(?:static |const|using |namespace \w+ =).*", re.MULTILINE)
DECLARED_NAME = re.compile(
    r"^(?:class|struct|union|enum(?: class)?) (?:alignas\(\w+\) |\[\[\w+\]\] )?(\w+)"
    r"|^(?!template|static_assert|namespace [\w:]+ \{|[A-Z_]+\()(?=[\w\[])"
    r"(?:<[^<>\n]*>|[^\n])*?\b(\w+)(?:\[\w*\])*(?: =|[({;])",
    re.MULTILINE,
)
UNSCOPED_ENUM = re.compile(r"^enum (?!class)[^{;]*\{(.*?)\}", re.MULTILINE | re.DOTALL)
ALIAS = re.compile(r"^((?:using|namespace) (?:[\w:]*::)?(\w+)(?: = .*)?;)", re.MULTILINE)
NAME_IN_USE = re.compile(r"(?<![\w.])(?<!->)(?<!std::)\w+")


def code_of(text: str) -> str:
    return COMMENT_OR_LITERAL.sub("", text)


def declared_names(code: str) -> set[str]:
    """The names that `code` declares outside any class or function."""
    names = {type_name or other for type_name, other in DECLARED_NAME.findall(code)}
    return names.union(*(re.findall(r"\bk\w+", body) for body in UNSCOPED_ENUM.findall(code)))


@functools.cache
def names_from_includes(file: Path) -> set[str]:
    names: set[str] = set()
    for included in re.findall(r'^#include "(.*\.h)"', file.read_text("utf-8"), re.MULTILINE):
        if (header := ROOT / included).exists():
            names |= declared_names(code_of(header.read_text("utf-8")))
            names |= names_from_includes(header)
    return names


def meanings_of_names(file: Path) -> dict[str, str]:
    """Maps each name that the file sees to what it refers to: "" if that is shared by all files."""
    text = file.read_text("utf-8")
    code = code_of(text)
    meanings = dict.fromkeys([*NAME_IN_USE.findall(code), *names_from_includes(file)], "")
    private_code = "\n".join(UNNAMED_NAMESPACE.findall(text) + PRIVATE_ELSEWHERE.findall(code))
    meanings |= dict.fromkeys(declared_names(code_of(private_code)), str(file))
    # Files may repeat an alias. An unused one stays private, so that clang-tidy still finds it.
    for declaration, name in ALIAS.findall(code):
        if re.search(rf"(?<![:.])\b{name}\b", code.replace(declaration, "")):
            meanings[name] = declaration
    return meanings


def group_sources(files: Iterable[Path]) -> list[list[Path]]:
    """Puts each of one target's files in exactly one group."""
    alone: list[list[Path]] = []
    groups: list[tuple[list[Path], dict[str, str]]] = []
    for file in files:
        if NEEDS_OWN_UNIT.search(file.read_text("utf-8")):
            alone.append([file])
            continue
        meanings = meanings_of_names(file)
        for members, known in groups:
            agrees = all(known.get(name, meaning) == meaning for name, meaning in meanings.items())
            if agrees and len(members) < MAX_GROUP_FILES:
                members.append(file)
                known.update(meanings)
                break
        else:
            groups.append(([file], meanings))
    return [members for members, _ in groups] + alone


if __name__ == "__main__":
    for members in group_sources(map(Path, sys.argv[1:])):
        if len(members) > 1:
            print(*members, sep="\t")
