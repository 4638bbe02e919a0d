"""One module for each group of families. `tests/tiny.py` finds them all, and every shared test runs on what they hold.

- `TINY`: a name -> a tiny config, at awkward sizes. A variant's name has a dash, and its repeats are `slow`.
- `PUBLISHED`, optional: folders of published configs, which must build with transformers' parameter count.
- `randomize(oracle)`, optional: changes a random transformers model where its weights would hide a fault.
- `images(config, numbers)`, for vision models: the inputs for the images with these numbers, of 4 tokens each.
- `oracle_inputs(oracle, ids)`, optional: what else transformers needs beside one row of `ids` with images.
"""

IMAGE_TOKEN = 90


def decoder(model_type, **keys):
    sizes = dict(vocab_size=101, hidden_size=48, intermediate_size=70, num_hidden_layers=2, num_attention_heads=4)
    common = dict(num_key_value_heads=2, head_dim=20, max_position_embeddings=64, initializer_range=0.1)
    return dict(model_type=model_type) | sizes | common | dict(bos_token_id=1, eos_token_id=2, pad_token_id=0) | keys


def tower(**keys):
    return dict(hidden_size=24, intermediate_size=38, num_hidden_layers=2, num_attention_heads=2) | keys


YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=16)
MIXED = ["sliding_attention", "full_attention"]
LEAST = dict(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)  # for the interpreter's time
