"""How each vision family writes an image into a prompt."""

from typing import NamedTuple


class ImageTokens(NamedTuple):
    start: str
    image: str  # repeated; the model puts one image feature in the place of each
    end: str
    placeholder: str  # what a chat template writes for an image
    after_placeholder: str
    margin: str  # on both sides of the block that replaces the placeholder
    keys: tuple[str, str, str]  # tokenizer_config.json's names for the first three, which transformers' processors need
    row_end: str = ""  # between the rows of an image

    @property
    def named(self) -> dict[str, str]:
        pairs = zip(self.keys, (self.start, self.image, self.end), strict=True)
        return {key: token for key, token in pairs if key and token}

    @property
    def special(self) -> list[str]:
        return [token for token in (self.start, self.image, self.end, self.row_end) if token]


_GEMMA4 = ImageTokens(
    start="<|image>",
    image="<|image|>",
    end="<image|>",
    placeholder="<|image|>",
    after_placeholder="",
    margin="",
    keys=("boi_token", "image_token", "eoi_token"),
)
IMAGE_TOKENS = {
    "qwen3_vl": ImageTokens(
        start="<|vision_start|>",
        image="<|image_pad|>",
        end="<|vision_end|>",
        placeholder="<|vision_start|><|image_pad|><|vision_end|>",
        after_placeholder="",
        margin="",
        keys=("vision_start_token", "image_token", "vision_end_token"),
    ),
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4,
    "gemma3": ImageTokens(
        start="<start_of_image>",
        image="<image_soft_token>",
        end="<end_of_image>",
        placeholder="<start_of_image>",
        after_placeholder="",
        margin="\n\n",
        keys=("boi_token", "image_token", "eoi_token"),
    ),
    "mistral3": ImageTokens(
        start="",
        image="[IMG]",
        end="[IMG_END]",
        placeholder="[IMG]",
        after_placeholder="",
        margin="",
        keys=("", "", ""),
        row_end="[IMG_BREAK]",
    ),
    "internvl": ImageTokens(
        start="<img>",
        image="<IMG_CONTEXT>",
        end="</img>",
        placeholder="<IMG_CONTEXT>",
        after_placeholder="\n",
        margin="",
        keys=("start_image_token", "context_image_token", "end_image_token"),
    ),
}
