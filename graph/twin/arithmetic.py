"""How torch computes while it runs a twin."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the device has instructions for bfloat16. Emulating them is slower than FP32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return not emulated and torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """Turn off TF32 and use only cuDNN's deterministic kernels, then restore the caller's settings. Also a decorator.

    TF32 would put a twin further from its engine than the check between them allows. A twin's forward pass sees to this
    itself, but torch reads the settings again in the backward pass, so whoever takes gradients must enter it too.
    """
    try:
        restore = partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    except RuntimeError:  # Torch does not report the older setting to a program that has used the newer one.
        matmul = torch.backends.cuda.matmul
        restore = partial(setattr, matmul, "fp32_precision", matmul.fp32_precision)
    # cuDNN inherits TF32 from a setting for all backends unless it has a precision of its own.
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False, fp32_precision="ieee"):
        torch.set_float32_matmul_precision("highest")
        try:
            yield
        finally:
            restore()
