"""The HTTP library under huggingface_hub, which changed with its version 2."""

from importlib import import_module

import huggingface_hub

httpx = import_module("httpx" if huggingface_hub.__version__.startswith("1.") else "httpx2")
