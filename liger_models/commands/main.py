"""The entry point: picks the subcommand, and prints a user's error without a traceback."""

import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType

from liger_models.commands import flags
from liger_models.options import suggest
from liger_models.training import out_of_memory

# Each is a module of this package with a `run(settings)`. None imports torch until it runs.
COMMANDS = {
    "train": "train a small model from scratch, or fine-tune a checkpoint",
    "eval": "score a model on your data, or on lm-evaluation-harness's tasks",
    "generate": "continue prompts, or chat",
    "export": "merge an adapter, and write safetensors, FP8, MXFP4 or GGUF for a server",
    "verify": "check that a checkpoint gives transformers' results",
}
USER_ERRORS = (ValueError, OSError, ImportError, MemoryError, FloatingPointError)  # any other is a bug, and is shown


def settings_class(command: ModuleType) -> type:
    return command.run.__annotations__["settings"]


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `liger-models ARGV` and returns its exit status."""
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        print("usage: liger-models COMMAND [flags]\n")
        print("\n".join(f"  {command:10}{summary}" for command, summary in COMMANDS.items()))
        return 0
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:  # the older name of the same variable
        # Batches differ in size, which would leave the GPU's memory in fragments.
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    if isinstance(sys.stdout, io.TextIOWrapper):  # data and samples may hold characters that the terminal lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if name not in COMMANDS:
            raise ValueError(f"{name} is not a command.{suggest(name.lower(), COMMANDS)} See liger-models --help.")
        command = importlib.import_module(f"liger_models.commands.{name}")
        prog = f"liger-models {name}"
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            if hasattr(command, "main"):  # it reads its own command line
                command.main(rest, prog)
            else:
                command.run(flags.parse(settings_class(command), rest, prog=prog, description=command.__doc__))
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        message = out_of_memory.explain(error, name)
        if os.environ.get("LIGER_MODELS_TRACEBACK") or not (message or isinstance(error, USER_ERRORS)):
            raise
        print(f"error: {message or str(error) or type(error).__name__}", file=sys.stderr)
        return 1
    return 0
