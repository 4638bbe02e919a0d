"""Open language models written from scratch on Triton kernels."""
