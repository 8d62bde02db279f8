"""A device for `--on`: a worker in a process of its own, which runs some Python first."""

import shlex
import sys
from pathlib import Path

ANOTHER_PROCESSOR = """
from edgeproof.runtime.engines import cpu, openvino
cpu.processor_name = openvino.processor_name = lambda: 'a device'
"""
# A call takes 3 ms an image in INT8, and otherwise 7.
STEADY_CLOCK = """
from edgeproof.runtime.engines import BACKENDS
def timed(start):
    def init(self, model, **options):
        start(self, model, **options)
        self.latency_ms = lambda images, path=None: len(images) * COST(model)
    return init
for backend in ("cpu", "tensorrt"):
    BACKENDS[backend].__init__ = timed(BACKENDS[backend].__init__)
COST = lambda model: 3.0 if b"QuantizeLinear" in model else 7.0
"""
JETSON = """
import os, sys, stand_in
os.environ["EDGEPROOF_BACKEND"] = ""
stand_in.install(setattr)
from edgeproof.runtime.engines import cpu
sys.modules["openvino"] = sys.modules["onnxruntime"] = None
"""


def program(*setup):
    """It has neither torch nor onnx, and takes `edgeproof` as its first argument."""
    start = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); sys.modules.update(torch=None, onnx=None)"
    return "\n".join([start, *setup, "from edgeproof.cli import main; sys.exit(main(sys.argv[2:]))"])


def device(*setup):
    return shlex.join([sys.executable, "-c", program(*setup)])


def before_each(request, action, *, after=0):
    """Setup that does `action` in the engines' process at each request of that kind, after the first so many."""
    return f"""
import os, signal, time
from edgeproof.runtime.device.channel import unpack
from edgeproof.runtime.device.host import Host
def answer(self, message, real=Host.answer, seen=[]):
    fields, arrays = unpack(message)
    if fields["request"] == {request!r} and (seen.append(1) or len(seen) > {after}):
        {action}
    return real(self, message)
Host.answer = answer
"""
