"""Other processors, as the emulator runs them."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from devices import program

ROOT = Path(__file__).parents[2]
# As each one's Linux describes it. The emulator would otherwise show this machine's /proc/cpuinfo.
ARM = "Features\t: fp asimd cpuid {}\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: {}"
CPUINFO = {
    "cortex-a72": ARM.format("crc32", "0xd08"),
    "cortex-a76": ARM.format("crc32 atomics fphp asimdhp asimdrdm asimddp", "0xd0b"),
    "Haswell": "vendor_id\t: GenuineIntel\nmodel name\t: Haswell\nflags\t: sse2 ssse3 sse4_1 sse4_2 fma f16c avx avx2",
}


@dataclass(frozen=True)
class Machine:
    python: tuple
    path: str | None = None

    @property
    def environment(self):
        return {"EDGEPROOF_BACKEND": "", "CUDA_VISIBLE_DEVICES": ""} | ({"PYTHONPATH": self.path} if self.path else {})

    def as_device(self, *setup):
        """The command for `--on`."""
        variables = (f"{name}={value}" for name, value in self.environment.items())
        return shlex.join(["env", *variables, *map(str, self.python), "-c", program(*setup)])

    def run(self, *arguments):
        command = [*self.python, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | self.environment, timeout=1200)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


NATIVE = Machine((sys.executable,))
