"""Merges config files and flags into settings, and gives TRL's keys the meaning that they have there."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from liger_models.options import TRUTHS, UNSET, Source, merge, raise_all
from liger_models.training.settings import PeftSettings, TrainSettings
from liger_models.training.settings.evaluation import imply_do_eval
from liger_models.training.settings.optimizer import ADAMW_8BIT
from liger_models.training.settings.trl_keys import KEYS, Refused
from liger_models.training.tasks.settings import ON_POLICY, TASKS
from liger_models.weights.runs import newest_weights

_SETTINGS = {spec.name for spec in fields(TrainSettings)}
_LORA = [spec.name for spec in fields(PeftSettings)]
# Each key that no setting is named after, with the setting that it is another name of, if any.
OTHER_KEYS = {key: getattr(entry, "setting", None) for key, entry in KEYS.items() if key not in _SETTINGS}

_DATA = ("dataset", "datasets", "dataset_mixture", "dataset_mixer")
_OF_DATA = ("dataset_config", "dataset_train_split", "dataset_test_split", "dataset_splits", "test_split_size")
# Ways to say one thing, of which a later source's replaces an earlier one's; and a recipe's keys that go with it.
_ALTERNATIVES = {
    _DATA: (*_OF_DATA, "dataset_streaming", "streaming"),
    ("model",): ("model_revision",),
    ("teacher",): ("teacher_model_revision",),
    ("reward", "reward_model_name_or_path"): ("reward_weights",),
    ("lr_scheduler_type",): ("lr_scheduler_kwargs",),
    ("chat_template", "chat_template_path"): (),
    ("warmup_steps", "warmup_ratio"): (),
    ("shuffle_dataset", "train_sampling_strategy"): (),
    ("dtype", "bf16"): (),
    ("device", "use_cpu", "no_cuda"): (),
}
_CAP = "vllm_importance_sampling_clip_max"
_TRL_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")


def is_recipe(source: Source) -> bool:
    """Whether a file is read as TRL would read it: it has a key in TRL's spelling, and not our `model`."""
    keys = set(source.keys.values())
    return source.path is not None and "model" not in keys and bool(keys & {*OTHER_KEYS, "datasets", "dataset_mixture"})


def keywords(given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `train`, with TRL's translated."""
    source = Source(None, {}, {})
    for key, value in given.items():
        name = OTHER_KEYS.get(key) or key
        if source.values.get(name) is None:
            source.values[name], source.keys[name] = value, key
        elif value is not None:
            raise ValueError(f"{key} and {source.keys[name]} are one setting. Leave out one.")
    recipe = Recipe([source])
    raise_all(recipe.problems)
    recipe.announce()
    return recipe.values


class Recipe:
    """The `values` that sources give together, as settings. Later sources override earlier ones."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.inert: list[str] = []
        self.origins: dict[str, Source] = {}
        self.values: dict[str, Any] = {}
        self.sources, self.other_data = sources, False
        imply_do_eval([source.values for source in sources], UNSET)
        for source in sources:
            self._displace(source)
            self.values = merge([self.values, source.values])
            self.origins |= dict.fromkeys(source.values, source)
        if self.other_data:
            self._fit_to_other_data()
        self._translate_model()
        self._translate_steps()
        self._translate_task()
        self._translate_order()
        self._translate_layout()
        self._spare_unfinished_run()
        for name in list(self._switched_off()):
            if name in self.values and (name in OTHER_KEYS or self._borrowed(name)):
                self._ignore(name)
        for name in [name for name in self.values if name in OTHER_KEYS]:
            entry, value = KEYS[name], _scalar(self.values[name])
            if isinstance(entry, Refused) and value not in (None, "", [], {}, *entry.neutral):
                self._refuse(name, entry.reason)
            else:
                self._ignore(name)

    @property
    def given(self) -> set[str]:
        """The settings that are not left to our defaults, and `use_vllm` if it is on, since TRL's depend on that."""
        uncut = self.origins.keys() & {"max_length"}  # null cuts nothing in TRL either
        vllm = "use_vllm" in self.inert and _scalar(self.origins["use_vllm"].values["use_vllm"])
        return {*self.values, *uncut, *["use_vllm"] * bool(vllm), *["use_peft"] * (not self._borrowed("lora_r"))}

    def announce(self) -> None:
        inert = [f"these cannot change the result here: {', '.join(sorted(self.inert))}"] * bool(self.inert)
        if os.environ.get("RANK", "0") == "0":
            for note in *self.notes, *inert:
                print(f"Note: {note}.", flush=True)

    def _key(self, name: str) -> str:
        return self.origins[name].keys.get(name, name)

    def _borrowed(self, name: str) -> bool:
        return name in self.origins and is_recipe(self.origins[name])

    def _ignore(self, name: str) -> None:
        del self.values[name]
        self.inert.append(self._key(name))

    def _refuse(self, name: str, reason: str) -> None:
        self.values.pop(name, None)
        self.problems.append(f"{self.origins[name].place(name)} is refused: {reason}.")

    def _switch(self, name: str) -> bool | None:
        """Takes out a key that is true or false."""
        if (value := _scalar(self.values.pop(name, None))) in (None, True, False):
            return None if value is None else bool(value)
        self.problems.append(f"{self.origins[name].place(name)} takes true or false, not {value!r}.")
        return None

    def _displace(self, source: Source) -> None:
        earlier, later = self.values, {name: value for name, value in source.values.items() if value is not UNSET}
        borrowed = any(name in earlier and self._borrowed(name) for name in _DATA)
        self.other_data |= borrowed and later.get("dataset") not in (None, earlier.get("dataset"))
        for ways, dependents in _ALTERNATIVES.items():
            if not earlier.keys() & ways:
                continue
            changed = [name for name in ways if name in later and later[name] != earlier.get(name)]
            if changed in ([], ["bf16"]):  # bf16 alone leaves the weights' dtype as it is
                continue
            names = [name for name in (*ways, *filter(self._borrowed, dependents)) if name not in later]
            if dropped := [self._key(name) for name in names if earlier.pop(name, None) is not None]:
                self.notes.append(f"{source.place(changed[0])} replaces {', '.join(dropped)}")
        if later.get("do_eval") and earlier.get("eval_strategy") == "no" and self._borrowed("eval_strategy"):
            del earlier["eval_strategy"]

    def _fit_to_other_data(self) -> None:
        """Data that replaces a recipe's may lack its prompt column and its test split."""
        if (columns := self.values.get("dataset_prompt_column")) and "prompt" not in columns:
            self.values["dataset_prompt_column"] = (*columns, "prompt")
        asked = self.values.get("do_eval") and self._borrowed("do_eval") and not self.values.get("eval_dataset")
        if asked and _lacks_test_split(dataset := self.values.get("dataset") or ""):
            self.values["do_eval"] = False
            self.notes.append(f"{dataset} has no test split, so nothing is evaluated. Add --eval-dataset for that")

    def _translate_model(self) -> None:
        values, bf16 = self.values, self._switch("bf16")
        if bf16 and values.get("dtype") == "float32":  # autocast over float32 weights
            lean = values.get("optim") in ADAMW_8BIT or values.get("low_memory")
            values |= {"dtype": "bfloat16", "master_weights": values.get("master_weights", not lean)}
        elif bf16 is not None and values.get("dtype") is None:
            values["dtype"] = "bfloat16" if bf16 else "float32"
        if any([self._switch("use_cpu"), self._switch("no_cuda")]):
            values["device"] = "cpu"
        if parameters := values.pop("lora_target_parameters", None):
            values["lora_target_modules"] = (*_items(values.get("lora_target_modules")), *_items(parameters))
            self.origins.setdefault("lora_target_modules", self.origins["lora_target_parameters"])
        if (coefficient := _scalar(values.pop("router_aux_loss_coef", None))) == 0:
            values["output_router_logits"] = False
        elif coefficient is not None:
            self._refuse("router_aux_loss_coef", "config.json sets it. output_router_logits: true adds that loss")

    def _translate_steps(self) -> None:
        values = self.values
        for name, unlimited in ("max_steps", (-1,)), ("save_total_limit", (0, -1)):
            if values.get(name) in unlimited:
                values[name] = None
        ratio = _scalar(values.pop("warmup_ratio", None))
        if ratio is not None and not (isinstance(ratio, int | float) and 0 <= ratio < 1):
            self.problems.append(f"{self.origins['warmup_ratio'].place('warmup_ratio')} takes a fraction below 1.")
        elif ratio and values.get("warmup_steps"):  # steps win
            self.inert.append("warmup_ratio")
        elif ratio is not None:
            values["warmup_steps"] = values.get("warmup_steps") or ratio
            self.origins["warmup_steps"] = self.origins["warmup_ratio"]._replace(keys={"warmup_steps": "warmup_ratio"})

    def _translate_task(self) -> None:
        values, losses = self.values, _items(self.values.get("loss_type"))
        if losses in (["nll"], ["chunked_nll"]) and values.get("task", "sft") in ("sft", "distill"):
            self._ignore("loss_type")
        elif losses == ["simpo"] and values.get("task") in ("cpo", "simpo") and self._borrowed("loss_type"):
            del values["loss_type"]
            self.values = values = {"cpo_alpha": 1.0} | values | {"task": "simpo"}
        if isinstance(scale := _scalar(values.get("scale_rewards")), bool):
            values["scale_rewards"] = "group" if scale else "none"
        if _CAP not in values and self._borrowed(_CAP) and self._key(_CAP) == _CAP:
            values[_CAP] = 1e18  # TRL's null is no bound
        if rewards := [*_items(values.pop("reward_model_name_or_path", None)), *_items(values.get("reward"))]:
            values["reward"] = tuple(map(_reward, rewards))

    def _translate_order(self) -> None:
        """TRL's `shuffle_dataset` shuffles the rows once. Then a sampler draws them, unless the task generates."""
        values, order = self.values, _scalar(self.values.get("train_sampling_strategy"))
        if order is None:
            if values.get("shuffle_dataset") is False and self._borrowed("shuffle_dataset") and not self._samples():
                self._ignore("shuffle_dataset")
                self.notes.append("as in TRL, rows are drawn at random without train_sampling_strategy: sequential")
        elif order not in ("random", "sequential"):
            self._refuse("train_sampling_strategy", "it is random or sequential, since batches have no padding to save")
        elif self._samples():
            self._ignore("train_sampling_strategy")
        else:
            values["shuffle_dataset"] = order == "random" or bool(values.get("shuffle_dataset"))

    def _translate_layout(self) -> None:
        """accelerate's `ParallelismConfig`, or its fields. What it calls `sp`, by Ulysses's method, is `cp` here."""
        given = _scalar(self.values.pop(name := "parallelism_config", None)) or {}
        if not isinstance(given := getattr(given, "__dict__", given), Mapping):
            return self._refuse(name, "it takes sizes, as in {dp_replicate_size: 2, cp_size: 4}")
        found = {key.removeprefix(f"{name}_"): _scalar(value) for key, value in given.items()}
        sizes = {key: size for key, size in found.items() if size and not re.search("^_|backend|handler|strategy", key)}
        if (shared := sizes.pop("sp_size", 1)) != 1:
            sizes["cp_size"] = shared
        for key, size in sizes.items():
            if key in ("dp_replicate_size", "dp_shard_size", "cp_size", "ep_size"):
                self.values.setdefault(key, size)
                self.origins.setdefault(key, self.origins[name])
            elif (key, size) != ("tp_size", 1):
                self._refuse(name, f"there is no {key}. The sizes are dp_replicate, dp_shard, cp and ep")

    def _spare_unfinished_run(self) -> None:
        """In TRL `overwrite_output_dir` deletes nothing, and the recipes' scripts resume when they are run again."""
        if not (self.values.get("overwrite_output_dir") and self._borrowed("overwrite_output_dir")):
            return
        if (name := self.values.get("output_dir")) and newest_weights(run := Path(name).expanduser()) != run:
            self.values["overwrite_output_dir"] = False
            if not self.values.get("resume_from_checkpoint"):
                self.notes.append(f"{run} holds an unfinished run, which a recipe's overwrite_output_dir never deletes")

    def _samples(self) -> bool:
        return self.values.get("task") == "grpo" or bool(self.values.get("lmbda"))

    def _switched_off(self) -> Iterator[str]:
        """Keys that others leave without effect. TRL passes over them, where our flags would be refused."""
        get, task = self.values.get, self.values.get("task", "sft")
        off = get("use_peft") is False and self.origins["use_peft"] is self.origins.get("lora_r")
        lora = get("use_peft") or get("load_in_4bit") or (get("lora_r") and not off)
        when = {
            "per_device_eval_batch_size dataset_test_split metric_for_best_model greater_is_better eval_steps "
            "eval_delay num_generations_eval": get("eval_strategy") == "no" or get("do_eval") is False,
            "eval_steps": get("eval_strategy") == "epoch",
            "dataset dataset_config": get("dataset_mixture") or _scalar(get("datasets")),
            "save_steps": get("save_strategy", "steps") != "steps",
            " ".join(name for name in _LORA if name.startswith(("lora_", "use_dora", "use_rslora"))): not lora,
            "bnb_4bit_quant_type use_bnb_nested_quant": not get("load_in_4bit"),
            "warmup_steps": get("lr_scheduler_type") == "constant",
            "packing_strategy": not get("packing"),
            "packing": task != "sft" and not get("packing"),
            "assistant_only_loss completion_only_loss": self._samples(),
            "dataset_text_field": task != "sft" and get("dataset_text_field") == "text",
            "max_completion_length": task != "grpo" and not self._samples(),
            "lora_modules_to_save": task == "reward" and get("lora_modules_to_save") == ("score",),
            "log_completions": task == "distill",
            "simpo_gamma": task == "cpo",
            "disable_dropout": self._samples() and not (lora and get("lora_dropout")),
            "data_seed": _scalar(get("data_seed")) == get("seed", TrainSettings.seed),
            "steps_per_generation": _scalar(get("steps_per_generation")) == get("gradient_accumulation_steps", 1),
        }
        yield from (name for names, holds in when.items() if holds for name in names.split())
        with suppress(KeyError, ValueError, TypeError):  # the settings report it
            kind = TASKS[ON_POLICY if task == "distill" and get("lmbda") else task]
            yield from kind(**{spec.name: get(spec.name) for spec in fields(kind) if get(spec.name)}).unused()


def _scalar(value: Any) -> Any:
    """Reads the text of a key that has no field to give it a type."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        return float(value) if re.fullmatch(r"[-+.\d][-+.\de]*", value) else json.loads(value)
    return (TRUTHS | {"none": None}).get(value.lower(), value.lower())


def _items(value: Any) -> list[Any]:
    if isinstance(value, Iterable) and not isinstance(value, str) and not callable(value):
        return list(value)
    return [] if value is None else [os.fspath(value) if isinstance(value, os.PathLike) else value]


def _reward(name: Any) -> Any:
    """TRL's script takes the name of one of its own functions, or `module.function`."""
    if name in _TRL_REWARDS:
        return f"trl.rewards:{name}"
    dotted = isinstance(name, str) and re.fullmatch(r"([^\W\d][\w.]*)\.(?!py$)([^\W\d]\w*)", name)
    return f"{dotted[1]}:{dotted[2]}" if dotted and not Path(name).exists() else name


def _lacks_test_split(dataset: str) -> bool:
    """As far as local files tell."""
    from liger_models.data import folders, report  # they import torch, and --help needs none of it

    if not (path := Path(dataset).expanduser()).is_dir():
        return path.exists() or bool(folders.files_of_pattern(str(path)))
    try:
        folders.files_of_split(path, "test", report.Report())
    except ValueError:
        return True
    return False
