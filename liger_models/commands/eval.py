"""Gives a model's loss, perplexity and token accuracy on your data, or its scores on lm-evaluation-harness's tasks."""

import json
import math
import sys
import warnings
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

from liger_models.commands.model_settings import ModelSettings, template_variables
from liger_models.options import option

Result = dict[str, Any]  # one model's part of what --json prints


@dataclass(frozen=True)
class EvalSettings(ModelSettings):
    load_in_4bit: bool = option(False, "hold the weights in 4 bits, the baseline's too")
    baseline: str | None = option(None, "a second model, such as the one before training, to show beside --model")

    dataset: str | None = option(None, "a file or a Hub data set, as for training", alias="dataset_name", group="data")
    dataset_config: str | None = option(None, "the configuration of a Hub data set")
    dataset_text_field: str | None = option(None, "score this column, as plain text")
    dataset_test_split: str = option("test", "the split of a folder or a Hub data set")
    chat_template_kwargs: str | None = option(None, """the template's variables, as '{"enable_thinking": false}'""")
    max_length: int | None = option(None, "tokens in a window; default: 4096, or for tasks the model's limit", least=2)
    stride: int | None = option(None, "tokens by which the window advances; default: half of it", least=1)
    batch_size: int = option(4, "windows, or a task's requests, at once", least=1, alias="per_device_eval_batch_size")
    json: bool = option(False, "print the results as JSON")

    tasks: tuple[str, ...] = option((), "names of tasks, or their YAML files", group="lm-evaluation-harness")
    include_path: str | None = option(None, "a folder of more tasks")
    num_fewshot: int | None = option(None, "examples before each question; default: as the task says", least=0)
    limit: int | None = option(None, "use only this many of each task's documents", least=1)
    max_new_tokens: int | None = option(None, "of a reply, with its reasoning; default: as the task says", least=1)
    apply_chat_template: bool = option(False, "put the questions through the model's chat template")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.dataset or self.tasks):
            raise ValueError("There is nothing to evaluate on: give --dataset FILE, --tasks NAME, or both.")
        if not self.dataset:
            self.refuse(["dataset_config", "dataset_text_field", "dataset_test_split", "stride"], "needs --dataset")
        if not self.tasks:
            self.refuse(
                ["include_path", "num_fewshot", "limit", "max_new_tokens", "apply_chat_template"], "needs --tasks"
            )
        if not (self.dataset or self.apply_chat_template):
            self.refuse(["chat_template_kwargs"], "needs --apply-chat-template")


def run(settings: EvalSettings) -> None:
    with redirect_stdout(sys.stderr):  # the harness prints its progress, which would spoil the JSON
        results = _evaluate(settings)
    finite = json.loads(json.dumps(results), parse_constant=lambda _: None)  # JSON has no NaN or infinity
    print(json.dumps(finite, indent=2) if settings.json else _table(results))


def _evaluate(settings: EvalSettings) -> Result:
    """Reads everything that may hold a mistake first, and then loads one model at a time."""
    from liger_models.data.sources import Selection
    from liger_models.evaluation import perplexity
    from liger_models.evaluation.verification import free_memory
    from liger_models.images.processor import load_processor
    from liger_models.loading import check_weights, from_hub, load_config

    given = template_variables(settings.chat_template_kwargs)
    models = [(settings.model, settings.where), *([(settings.baseline, {})] if settings.baseline else [])]
    positions = min(load_config(name, **where).text.max_position_embeddings for name, where in models)
    for name, where in models:
        check_weights(name, **where)
    processors = [load_processor(name, **where) for name, where in models]
    # A baseline of another family gets only the variables that its template has.
    variables = [given, {key: x for key, x in given.items() if key in str(processors[-1].tokenizer.templates)}]
    if settings.tasks:
        from liger_models.evaluation import harness

        manager = harness.find_tasks(settings.tasks, settings.include_path)
    if settings.dataset:
        length, stride = perplexity.choose_window(positions, settings.max_length, settings.stride)
        source = Selection(settings.dataset, settings.dataset_config, settings.dataset_text_field)
        corpora = [
            perplexity.read(source, processor, settings.dataset_test_split, length, stride, variables[index])
            for index, processor in enumerate(processors)
        ]
        print(f"Data: {corpora[0].report}")
        if len({corpus.fingerprint for corpus in corpora}) > 1:
            warnings.warn("The two models tokenize the data differently, so their losses do not compare.", stacklevel=1)

    results = []
    for index, (name, where) in enumerate(models):
        model = from_hub(
            name, load_in_4bit=settings.load_in_4bit, dtype=settings.dtype, device=settings.device, **where
        )
        result: Result = {"model": name, "dtype": str(model.dtype).removeprefix("torch.")}
        print(f"Evaluating {name} in {result['dtype']} on {model.device}.")
        if settings.dataset:
            scores = perplexity.score(model, corpora[index], settings.batch_size)
            result |= {"dataset": settings.dataset, "max_length": length, "stride": stride}
            result |= {key: getattr(scores, key) for key in _DATA_METRICS}
        if settings.tasks:
            shape: dict[str, Any] = {"batch_size": settings.batch_size, "max_length": settings.max_length or positions}
            options = {key: getattr(settings, key) for key in ("num_fewshot", "limit", "apply_chat_template")}
            options["gen_kwargs"] = {"max_gen_toks": settings.max_new_tokens} if settings.max_new_tokens else None
            tokenizer = processors[index].tokenizer
            adapter = harness.HarnessModel(model, tokenizer, chat_template_kwargs=variables[index], **shape)
            result["tasks"] = harness.run_tasks(adapter, settings.tasks, manager, **options)
            del adapter
        results.append(result)
        del model
        free_memory()
    return results[0] | ({"baseline": results[1]} if settings.baseline else {})


_DATA_METRICS = ("loss", "perplexity", "mean_token_accuracy", "tokens")


def _metrics(result: Result) -> dict[str, float]:
    tasks = {f"{task} {key}": x for task, found in result.get("tasks", {}).items() for key, x in found.items()}
    return {key: result[key] for key in _DATA_METRICS if key in result} | tasks


def _table(results: Result) -> str:
    def cell(value: float, sign: str = "") -> str:
        return f"{value:{sign},}" if isinstance(value, int) else f"{value:{sign},.4f}"

    if "baseline" in results:
        before, rows = _metrics(results["baseline"]), [["", results["baseline"]["model"], results["model"], "change"]]
        for key, after in _metrics(results).items():
            old = before.get(key, math.nan)
            rows.append([key, cell(old), cell(after), "" if "_stderr" in key else cell(after - old, "+")])
    else:
        rows = [["", results["model"]], *([key, cell(value)] for key, value in _metrics(results).items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
    return "\n".join(line.rstrip() for line in lines)
