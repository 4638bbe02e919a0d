"""Speed and memory beside the peers. Not part of the installed package."""
