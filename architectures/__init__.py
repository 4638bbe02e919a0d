"""One model family a file, over a few shared layers."""
