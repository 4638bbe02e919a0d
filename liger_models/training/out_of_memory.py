"""Recognises a failed allocation, and says which of a command's flags help."""

import re

_GPU_ADVICE = {
    "train": """\
  a smaller --max-tokens-per-micro-batch, or --per-device-train-batch-size with more --gradient-accumulation-steps
  --cuda-graphs false
  --gradient-checkpointing true
  --low-memory
  a smaller --max-length
  --lora-r 16, and then --load-in-4bit
  more GPUs, with torchrun
--dry-run predicts what a choice needs.""",
    "eval": "  a smaller --batch-size\n  a smaller --max-length\n  --dtype bfloat16\n  --load-in-4bit",
    "generate": "  a smaller --batch-size\n  a smaller --max-new-tokens\n  --dtype bfloat16\n  --load-in-4bit",
    "verify": "  a smaller --max-length\n  --dtype bfloat16\n  --device cpu",
    "export": "  a smaller --max-length\n  --device cpu\n  no --dataset, which loads each model whole",
}
_HOST_ADVICE = _GPU_ADVICE | {
    "export": "  a smaller --max-length\n  no --dataset, which loads each model whole",
    "train": "  a smaller --max-tokens-per-micro-batch\n  a smaller --max-length\n  --lora-r 16\n  --dtype bfloat16",
    "verify": "  a smaller --max-length\n  --dtype bfloat16",
}
# Only torch's own allocator raises OutOfMemoryError. The driver, cuBLAS, cuDNN and Triton raise RuntimeErrors.
_ON_GPU = re.compile(r"out of memory|_ALLOC_FAILED|DEVICE_ALLOCATION_FAILED")
_ON_HOST = re.compile(r"DefaultCPUAllocator|Cannot allocate memory")


def explain(error: BaseException | None, command: str) -> str | None:
    """The message for `error`, if a lack of memory is among its causes."""
    while error is not None:
        text = str(error)
        on_host = isinstance(error, RuntimeError) and _ON_HOST.search(text)
        if on_host or (isinstance(error, RuntimeError) and _ON_GPU.search(text)):
            what, advice = ("host", _HOST_ADVICE) if on_host else ("GPU", _GPU_ADVICE)
            detail = ". ".join(text.partition("\n")[0].split(". ")[:3])
            return f"The {what} ran out of memory. These help, the cheapest first:\n{advice[command]}\n{detail}"
        error = error.__cause__
    return None
