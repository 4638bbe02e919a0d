"""The model that a task keeps beside the trained one: a teacher, or a reference."""

from dataclasses import dataclass, field, replace

from liger_models.architectures.config import TOKEN_IDS
from liger_models.architectures.registry import Config
from liger_models.images.processor import Processor, load_processor
from liger_models.loading import from_config, from_hub
from liger_models.lora.vocabulary import renew_rows
from liger_models.model import Model
from liger_models.training import small_models
from liger_models.training.parallel import Ranks
from liger_models.training.settings import TrainSettings
from liger_models.weights.resizing import NewRows


@dataclass(frozen=True)
class Frozen:
    """Where it comes from. Without a `source`, it is the random weights that the run starts from."""

    source: str | None
    revision: str | None = None
    load_in_4bit: bool = False
    adapter_only: bool = False  # it shares the trained model's base, so only its adapter's weights are kept
    base_model: str | None = None
    new_rows: NewRows = field(default_factory=dict)  # it starts the run's new tokens as the trained model does

    def empty(self, config: Config, dtype: str | None) -> Model | None:
        """On the meta device; None if it needs no model of its own. `config` is the trained model's."""
        if self.adapter_only:
            return None
        if self.source is None:
            return from_config(config, dtype=dtype, device="meta").requires_grad_(False).eval()
        model = from_hub(
            self.source, revision=self.revision, dtype=dtype, device="meta", load_in_4bit=self.load_in_4bit
        )
        renew_rows(model, _size_with(self.new_rows, model.config), self.new_rows)
        return model.requires_grad_(False)


def _size_with(new_rows: NewRows, config: Config) -> int:
    return max(config.text.vocab_size, max(new_rows, default=0) + 1)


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
        return Frozen(settings.model, settings.model_revision, adapter_only=True, base_model=settings.base_model)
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
    size = from_hub(teacher.source, revision=teacher.revision, device="meta").config.text.vocab_size
    return small_models.config(family, keys | {"vocab_size": size}), Processor(tokenizer, None)


def with_tokens(frozen: Frozen, new_rows: NewRows, settings: TrainSettings) -> Frozen:
    """A --ref-model that lacks the run's new tokens gains them. A teacher could not teach them."""
    assert frozen.source is not None
    if not new_rows or len(load_processor(frozen.source, frozen.revision).tokenizer) > min(new_rows):
        return frozen
    if settings.teacher:
        raise ValueError(f"The teacher {frozen.source} lacks the tokens that this run adds. Use its chat template.")
    return replace(frozen, new_rows=new_rows)


def check_fit(frozen: Frozen, config: Config, processor: Processor, has_images: bool, ranks: Ranks) -> None:
    """Raises unless it reads the trained model's tokens, and its images, as that model does."""
    assert frozen.source is not None
    theirs, ours = load_processor(frozen.source, frozen.revision), processor.tokenizer
    problem = f"{frozen.source} must have the tokenizer of --model, since their outputs are compared token by token"
    needed = min(len(ours), config.text.vocab_size)
    stored = from_hub(frozen.source, revision=frozen.revision, device="meta").config  # an adapter may resize its base
    if (size := _size_with(frozen.new_rows, stored)) < needed:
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
