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

    @property
    def named(self) -> dict[str, str]:
        return dict(zip(self.keys, (self.start, self.image, self.end), strict=True))


IMAGE_TOKENS = {
    "gemma3": ImageTokens(
        start="<start_of_image>",
        image="<image_soft_token>",
        end="<end_of_image>",
        placeholder="<start_of_image>",
        after_placeholder="",
        margin="\n\n",
        keys=("boi_token", "image_token", "eoi_token"),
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
