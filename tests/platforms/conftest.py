import os
import sys
from functools import cache

import pytest
from machines import CPUINFO, ROOT, Machine


@pytest.fixture(scope="session")
def tools():
    """The folder that `install.sh` fills."""
    folder = ROOT / "build/platforms"
    if not (folder / "installed").exists():
        pytest.exit("these checks need emulators and servers: run them with `make platforms`", returncode=2)
    return folder


@pytest.fixture(scope="session")
def emulate(tools, tmp_path_factory):
    @cache
    def emulate(processor):
        root = tmp_path_factory.mktemp(processor)  # The emulator looks here first for each file.
        (root / "proc").mkdir()
        cores = (f"processor\t: {core}\n{CPUINFO[processor]}\n\n" for core in range(os.cpu_count()))
        (root / "proc/cpuinfo").write_text("".join(cores))
        options = "-L", root, "-cpu", processor
        if processor == "Haswell":
            return Machine((tools / "qemu/usr/bin/qemu-x86_64-static", *options, sys.executable))
        for name in ("lib", "usr"):
            (root / name).symlink_to(tools / "arm" / (name if (tools / "arm" / name).exists() else f"usr/{name}"))
        (root / "edgeproof").symlink_to(ROOT)
        python = tools / "qemu/usr/bin/qemu-aarch64-static", *options, tools / "arm/usr/bin/python3", "-S"
        return Machine(python, f"{root}:{tools / 'arm/wheels'}")

    return emulate
