"""The gated delta rule, with the convolution before it and the norm after it."""
