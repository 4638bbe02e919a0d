"""Continues prompts, or answers them through the chat template. With no prompt, it starts an interactive chat."""

from liger_models.commands.generate_settings import GenerateSettings


def run(settings: GenerateSettings) -> None:
    from liger_models.commands import conversation  # torch takes seconds to import, and --help needs none of it

    conversation.run(settings)
