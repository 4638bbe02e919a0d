"""AdamW, and sums of gradients."""
