"""Writes a run, an adapter or a checkpoint as one model for vLLM, llama.cpp or Ollama, and reads it back."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from liger_models.options import Options, json_object, option

if TYPE_CHECKING:
    from liger_models.export import Export

NEGLIGIBLE_LOSS = 0.01  # nats, or 1% of perplexity: rounding may cost this much however little training has gained


@dataclass(frozen=True)
class ExportSettings(Options):
    model: str = option(MISSING, "a run, a checkpoint, an adapter or a Hub id", alias="model_name_or_path")
    output_dir: str = option(MISSING, "a new or empty folder")
    overwrite_output_dir: bool = option(False, "replace an earlier export in --output-dir")
    model_revision: str | None = option(None, "a branch, tag or commit on the Hub")
    base_model: str | None = option(None, "another base for an adapter; for a whole model, the one to compare with")
    format: str = option("safetensors", "mxfp4 is for GPT-OSS", choices=("safetensors", "fp8", "mxfp4", "gguf"))
    dtype: str | None = option(
        None, "of what is not quantised; default: the checkpoint's", choices=("bfloat16", "float16", "float32")
    )
    llama_cpp: str | None = option(None, "llama.cpp's folder; default: its convert_hf_to_gguf.py on the PATH")

    dataset: str | None = option(None, "also compare losses on this data", alias="dataset_name", group="losses")
    dataset_config: str | None = option(None, "the configuration of a Hub data set")
    dataset_text_field: str | None = option(None, "score this column, as plain text")
    dataset_test_split: str = option("test", "the split of a folder or a Hub data set")
    max_length: int | None = option(None, "tokens in a window; default: 4096", least=2)
    device: str | None = option(None, "cpu, cuda, cuda:1, ...; default: the GPU if there is one")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.format != "gguf":
            self.refuse(["llama_cpp"], "needs --format gguf")
        if not self.dataset:
            unused = "dataset_config", "dataset_text_field", "dataset_test_split", "max_length", "device"
            self.refuse(unused, "needs --dataset")


def run(settings: ExportSettings) -> None:
    from liger_models.export import Export

    folder = Path(settings.output_dir).expanduser()
    _check_folder(folder, settings.overwrite_output_dir)
    export = Export(
        settings.model,
        settings.format,
        dtype=settings.dtype,
        revision=settings.model_revision,
        base_model=settings.base_model,
        llama_cpp_folder=settings.llama_cpp,
    )
    inputs = [export.folder, export.base and export.base.checkpoint.source.folder]
    if folder.resolve() in [path.resolve() for path in inputs if path]:
        raise ValueError(f"--output-dir {folder} holds the model or its base. Choose another folder.")
    facts = export.write(folder, _loss_comparison(settings, export) if settings.dataset else None)
    print(f"Wrote {folder} as {settings.format}.", *facts, sep="\n")
    if export.base is None:
        print("No base is at hand, so the kept part of the update was not measured. --base-model names one.")
    if settings.format in ("fp8", "mxfp4") and not (settings.dataset or export.merged.model.config.num_labels):
        print("What the rounding costs in loss was not measured. --dataset does that.")


def _check_folder(folder: Path, overwrite: bool) -> None:
    from liger_models.saving.card import CARD_FILE, EXPORT_CREDIT

    if not folder.exists() or not any(path.name != ".partial-save" for path in folder.iterdir()):
        return
    is_export = False
    with suppress(OSError, ValueError):
        is_export = EXPORT_CREDIT in (folder / CARD_FILE).read_text(encoding="utf-8")
    if not is_export:
        raise FileExistsError(f"{folder} is not empty, and is not an earlier export. Choose another --output-dir.")
    if not overwrite:
        raise FileExistsError(f"{folder} holds an export. Choose another --output-dir, or add --overwrite-output-dir.")


def _loss_comparison(settings: ExportSettings, export: "Export") -> Callable[[Path], list[str]]:
    """Scores the trained model and its base now, so that a mistake shows before the export. One is loaded at a time."""
    from liger_models.data.sources import Selection
    from liger_models.evaluation import perplexity
    from liger_models.evaluation.verification import free_memory
    from liger_models.export.read_back import LEAST_KEPT
    from liger_models.images.processor import load_processor
    from liger_models.loading import from_hub
    from liger_models.lora import adapters_off

    assert settings.dataset
    is_adapter, config = export.base is export.merged, export.merged.model.config
    if config.num_labels:
        raise ValueError(f"--dataset compares next-token losses, and {settings.model} is a classifier.")
    opened: dict[str, Any] = {"revision": settings.model_revision}
    opened |= {"base_model": settings.base_model} if is_adapter else {}
    corpus = perplexity.read(
        Selection(settings.dataset, settings.dataset_config, settings.dataset_text_field),
        load_processor(settings.model, **opened),
        settings.dataset_test_split,
        *perplexity.choose_window(config.text.max_position_embeddings, settings.max_length, None),
        json_object("chat_template_kwargs", export.settings.get("chat_template_kwargs")),
    )

    def loss(name: str | Path, **options: Any) -> float:
        free_memory()
        return perplexity.score(from_hub(name, device=settings.device, **options), corpus, 1).loss

    trained, base = loss(settings.model, **opened), None
    if is_adapter:
        free_memory()
        with adapters_off(model := from_hub(settings.model, device=settings.device, **opened)):
            base = perplexity.score(model, corpus, 1).loss
        del model
    elif export.base and export.base.model.config.text.vocab_size == config.text.vocab_size:
        base = loss(export.base.checkpoint.top.name)

    def compare(folder: Path) -> list[str]:
        exported = loss(folder)
        facts = [f"Its loss is {exported:.4f}, and the trained model's is {trained:.4f}."]
        if base is not None and base > trained:
            kept = (base - exported) / (base - trained)
            facts.append(f"The base's is {base:.4f}, so it keeps {kept:.1%} of the gain in loss.")
            if kept < LEAST_KEPT and exported - trained > NEGLIGIBLE_LOSS:
                raise ValueError(
                    f"The export loses too much, so nothing was written. {' '.join(facts)} Export with more bits, or "
                    "serve the adapter on its base. To accept the loss, leave out --dataset."
                )
        elif base is not None:
            facts.append(f"The base's is {base:.4f}, so training has gained nothing on this data.")
        return facts

    return compare
