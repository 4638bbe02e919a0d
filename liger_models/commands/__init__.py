"""The `liger-models` command."""
