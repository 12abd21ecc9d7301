"""Copy a library so that it loads beside GCC 8's libstdc++.

The copy asks for no newer version of that library. The functions that had such versions go into a
second library, from the compiler's static libstdc++. Each library is named as its file is.

usage: older_libstdcxx.py COMPILER LIBRARY COPY SECOND
"""

import subprocess
import sys
from pathlib import Path

import lief

_NEWEST = {"GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11)}  # that manylinux_2_28 allows


def too_new(version: str) -> bool:
    family, _, number = version.partition("_")
    return family in _NEWEST and tuple(map(int, number.split("."))) > _NEWEST[family]


def main(compiler: str, source: str, copy: str, second: str) -> None:
    library, names = lief.ELF.parse(source), []
    for symbol in library.dynamic_symbols:
        version = symbol.symbol_version
        if version.has_auxiliary_version and too_new(version.symbol_version_auxiliary.name):
            names.append(symbol.name)
            version.as_global()
    needs = library.find_version_requirement("libstdc++.so.6")
    for version in [need.name for need in needs.get_auxiliary_symbols() if too_new(need.name)]:
        needs.remove_aux_requirement(version)
    library.add_library(Path(second).name)
    library[lief.ELF.DynamicEntry.TAG.SONAME].name = Path(copy).name
    library.write(copy)

    exports = Path(second).with_suffix(".exports")
    exports.write_text(f"{{ global: {'; '.join(names)}; local: *; }};")
    flags = [f"-Wl,--require-defined={name}" for name in names]
    flags += [f"-Wl,--version-script={exports},-soname={Path(second).name},--gc-sections,-s"]
    link = [compiler, "-shared", "-static-libstdc++", *flags, "-x", "c++", "/dev/null"]
    subprocess.run([*link, "-o", second], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
