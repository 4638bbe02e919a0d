"""Hub files in and out: downloads, shards, key layouts, quantised formats and adapters."""
