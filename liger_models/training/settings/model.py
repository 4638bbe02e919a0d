"""The flags that say which model a run trains, and with which adapter."""

from dataclasses import MISSING, dataclass

from liger_models.options import Options, option


@dataclass(frozen=True)
class TrainedModelSettings(Options):
    model: str = option(
        MISSING,
        "a Hub id or a folder; or a family, such as gemma3, to train a small one from scratch",
        alias="model_name_or_path",
        group="model",
    )
    model_revision: str | None = option(None, "a branch, tag or commit on the Hub")
    base_model: str | None = option(None, "the base of an adapter in --model, in place of the one that it names")
    from_scratch: bool = option(False, "take only the config and the tokenizer from --model", resume="error")
    dtype: str | None = option(
        None, "default: bfloat16 on a GPU, float32 on a CPU", choices=("bfloat16", "float32"), resume="error"
    )
    device: str | None = option(None, "cpu, cuda, cuda:1, ...; default: the GPU if there is one", resume="free")
    freeze_vision_tower: bool = option(False, "leave the vision tower as it is", resume="error")
    output_router_logits: bool | None = option(None, "add the routers' balance loss; default: as the config says")
    chat_template: str | None = option(None, "a chat template, as Jinja text", verbatim=True, resume="free")
    chat_template_path: str | None = option(None, "a Jinja file, or a model whose template to take", resume="free")
    chat_template_kwargs: str | None = option(None, """the template's variables, as '{"enable_thinking": false}'""")
    eos_token: str | None = option(None, "the token that ends texts and replies; a new one is added")
    add_tokens: bool = option(
        True, "add and train a given template's delimiters, if the vocabulary lacks them", resume="error"
    )
    pad_token: str | None = option(None, "a token of the vocabulary, saved as the one that pads", resume="free")
    fp8: bool = option(False, "multiply in FP8, and hold a large LoRA base in it; on Hopper and later GPUs")
    seed: int = option(42, "for new weights, data order, dropout and rounding", least=0, below=2**32, resume="error")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.chat_template and self.chat_template_path:
            raise ValueError("--chat-template and --chat-template-path both give the template. Leave out one.")


@dataclass(frozen=True)
class PeftSettings(Options):
    use_peft: bool = option(False, "train an adapter; implied by --lora-r, --load-in-4bit", group="LoRA", resume="free")
    lora_r: int | None = option(None, "the adapter's rank; default: 16", least=1, most=2**17, resume="error")
    lora_alpha: float | None = option(None, "the update is scaled by alpha / rank", least=0, resume="error")
    lora_dropout: float = option(0.0, "dropout on the adapter's input", least=0, below=1)
    lora_target_modules: tuple[str, ...] = option(
        (), "names, or all-linear; default: the decoder's projections and experts", resume="error"
    )
    lora_modules_to_save: tuple[str, ...] = option((), "modules to train whole, such as lm_head", resume="error")
    use_rslora: bool = option(False, "scale the update by alpha / sqrt(rank)", resume="error")
    use_dora: bool = option(False, "DoRA: also train the length of each row of an adapted matrix", resume="error")
    train_special_tokens: bool = option(
        True, "also train the rows of special tokens that the head cannot tell apart", resume="error"
    )
    load_in_4bit: bool = option(False, "QLoRA: hold the frozen weights in 4 bits", resume="error")
    merge_lora: bool = option(False, "also write the merged model, to OUTPUT_DIR/merged", resume="free")

    def require_adapter_for_its_flags(self) -> None:
        """This waits until the model is known, which may be an adapter itself."""
        if not self.lora:
            shape = "lora_alpha", "lora_dropout", "lora_target_modules", "lora_modules_to_save"
            self.refuse((*shape, "use_rslora", "use_dora", "merge_lora"), "needs an adapter: add --use-peft")

    @property
    def lora(self) -> bool:
        return self.use_peft or self.load_in_4bit or self.lora_r is not None
