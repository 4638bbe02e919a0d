"""The model that a task keeps beside the trained one: a teacher, or a reference."""

from dataclasses import dataclass

from liger_models.architectures.config import TOKEN_IDS
from liger_models.architectures.registry import Config
from liger_models.images.processor import Processor, load_processor
from liger_models.loading import from_config, from_hub, load_config
from liger_models.model import Model
from liger_models.training import small_models
from liger_models.training.parallel import Ranks
from liger_models.training.settings import TrainSettings


@dataclass(frozen=True)
class Frozen:
    """Where it comes from. Without a `source`, it is the random weights that the run starts from."""

    source: str | None
    revision: str | None = None
    load_in_4bit: bool = False
    adapter_only: bool = False  # it shares the trained model's base, so only its adapter's weights are kept

    def empty(self, config: Config, dtype: str | None) -> Model | None:
        """On the meta device; None if it needs no model of its own. `config` is the trained model's."""
        if self.adapter_only:
            return None
        if self.source is None:
            return from_config(config, dtype=dtype, device="meta").requires_grad_(False).eval()
        model = from_hub(
            self.source, revision=self.revision, dtype=dtype, device="meta", load_in_4bit=self.load_in_4bit
        )
        return model.requires_grad_(False)


def choose(settings: TrainSettings, is_adapter: bool, ranks: Ranks) -> Frozen | None:
    """Says what the trained model is compared with. `is_adapter`: whether --model is one."""
    if settings.teacher is not None:
        ranks.say(f"The teacher is {settings.teacher}.")
        return Frozen(settings.teacher, settings.teacher_model_revision)
    if not settings.has_reference:
        return None
    if settings.ref_model is not None:
        ranks.say(f"The reference is {settings.ref_model}.")
        return Frozen(settings.ref_model, None, settings.load_in_4bit)
    if is_adapter:
        ranks.say("The reference is a frozen copy of the adapter's first weights.")
        return Frozen(settings.model, settings.model_revision, adapter_only=True)
    if settings.lora:
        ranks.say("The reference is the same model with its adapters off.")
        return None
    ranks.say("The reference is a frozen copy of the first weights.")
    return Frozen(None) if settings.from_scratch else Frozen(settings.model, settings.model_revision)


def student_of(family: str, teacher: Frozen) -> tuple[Config, Processor]:
    """A family's small model, with the teacher's tokenizer."""
    assert teacher.source is not None
    if small_models.families()[family].outer:
        raise ValueError(f"A new {family} cannot take a teacher's tokenizer. Give --model a checkpoint.")
    tokenizer = load_processor(teacher.source, teacher.revision).tokenizer
    keys = {name: getattr(tokenizer, name) for name in TOKEN_IDS}
    size = load_config(teacher.source, revision=teacher.revision).text.vocab_size
    return small_models.config(family, keys | {"vocab_size": size}), Processor(tokenizer, None)


def check_fit(frozen: Frozen, config: Config, processor: Processor, has_images: bool, ranks: Ranks) -> None:
    """Raises unless it reads the trained model's tokens, and its images, as that model does."""
    assert frozen.source is not None
    theirs, ours = load_processor(frozen.source, frozen.revision), processor.tokenizer
    problem = f"{frozen.source} must have the tokenizer of --model, since their outputs are compared token by token"
    needed = min(len(ours), config.text.vocab_size)
    if (size := load_config(frozen.source, revision=frozen.revision).text.vocab_size) < needed:
        raise ValueError(f"{problem}. It has {size:,} tokens, not {needed:,}.")
    special, renamed = {*ours.special_tokens, *theirs.tokenizer.special_tokens}, []
    for token in range(min(len(ours), len(theirs.tokenizer))):
        mine, other = ours.decode(token), theirs.tokenizer.decode(token)
        if mine != other:
            renamed.append(f"token {token} is {other!r} there and {mine!r} here")
            if not {mine, other} & special:
                raise ValueError(f"{problem}: {renamed[-1]}.")
    if renamed:
        ranks.say(f"Note: {len(renamed)} special tokens differ in {frozen.source}: {renamed[0]}.")
    if has_images and theirs.image_processor != processor.image_processor:
        raise ValueError(f"The data has images, which {frozen.source} does not take in the way that --model does.")
