"""Choosing the next token from logits, with transformers' options in transformers' order."""

import dataclasses
import hashlib
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from liger_models.kernels.losses.sampling import sample
from liger_models.kernels.runtime import upload

# Keys of generation_config.json that would change the result, with the value at which each does nothing.
UNSUPPORTED = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "no_repeat_ngram_size": 0,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "min_length": 0,
    "min_new_tokens": 0,
    "penalty_alpha": 0.0,
    "top_h": 0.0,
    "num_beam_groups": 1,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1.0,
    "guidance_scale": 1.0,
    **dict.fromkeys(["bad_words_ids", "begin_suppress_tokens", "stop_strings", "sequence_bias"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints", "max_time"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config", "dola_layers", "token_healing"]),
}


def _unsupported(options: dict[str, Any]) -> dict[str, Any]:
    """Those of `options` that would change the result, each with a value that turns it off."""
    return {key: neutral or 0 for key, neutral in UNSUPPORTED.items() if options.get(key) and options[key] != neutral}


def leave_out_unsupported(defaults: dict[str, Any]) -> dict[str, Any]:
    """For commands, which have no flag for them: warns of a checkpoint's unsupported options, and turns them off."""
    if off := _unsupported(defaults):
        asked = ", ".join(f"{key}={defaults[key]!r}" for key in off)
        warnings.warn(f"generation_config.json sets {asked}, which is not supported and is left out.", stacklevel=2)
    return off


def _typed(key: str, value: Any, defaults: dict[str, Any]) -> Any:
    """JSON may hold a number in quotes, or a count as 20.0."""
    counts = key in ("max_new_tokens", "max_length", "top_k", "seed")
    where = " in generation_config.json" if value is defaults.get(key) else ""
    if counts and isinstance(value, float) and value.is_integer():
        return int(value)
    if key == "suppress_tokens":
        if not (isinstance(value, Iterable) and all(type(token) is int and token >= 0 for token in value)):
            raise ValueError(f"{key} is {value!r:.60}{where}; it must be a list of token ids")
        return tuple(value)
    if not key.endswith("_token_id") and (isinstance(value, str | list | dict) or (counts and type(value) is float)):
        wanted = "true or false" if key == "do_sample" else "a whole number" if counts else "a number"
        raise ValueError(f"{key} is {value!r}{where}; it must be {wanted}, without quotes")
    return value


def token_ids(*given: int | Iterable[int] | None) -> list[int]:
    """Each id once. A config has one, a list of them, or None."""
    return list(dict.fromkeys(token for ids in given for token in ([ids] if isinstance(ids, int) else ids or ())))


def request_seed(*parts: int) -> int:
    """One request's own seed, from the caller's seed and the request's place."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 20
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50  # 0: no limit
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    suppress_tokens: tuple[int, ...] = ()  # never chosen
    seed: int | None = None  # None: torch's global generator
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    @classmethod
    def resolve(cls, defaults: dict[str, Any], given: dict[str, Any], prompt_length: int = 0) -> Self:
        """The caller's options over the checkpoint's. An option that is None is not given."""
        names = {spec.name for spec in dataclasses.fields(cls)}
        if unknown := given.keys() - names - UNSUPPORTED.keys() - {"use_cache", "max_length"}:
            raise TypeError(f"generate has no option {min(unknown)!r}; it has {', '.join(sorted(names))}")
        options = {key: value for source in (defaults, given) for key, value in source.items() if value is not None}
        for key, off in _unsupported(options).items():
            raise ValueError(f"the generation option {key}={options[key]!r} is not supported; pass {key}={off}")
        limits = (s for s in (given, defaults) if any(s.get(k) is not None for k in ("max_new_tokens", "max_length")))
        if (source := next(limits, None)) and source.get("max_new_tokens") is None:
            if (length := _typed("max_length", source["max_length"], defaults)) <= prompt_length:
                raise ValueError(f"max_length is {length}, and the prompt has {prompt_length}; pass max_new_tokens")
            options["max_new_tokens"] = length - prompt_length
        sampling = cls(**{key: _typed(key, value, defaults) for key, value in options.items() if key in names})
        neutral_values = {"temperature": (0, 1), "top_k": (0, 1), "top_p": (1,), "min_p": (0,)}
        ignored = [key for key, neutral in neutral_values.items() if given.get(key) not in (None, *neutral)]
        if ignored and not sampling.do_sample:
            raise ValueError(f"{ignored[0]} has no effect on greedy decoding; pass do_sample=True as well")
        return sampling

    def __post_init__(self) -> None:
        limits = {
            "max_new_tokens": (0 <= self.max_new_tokens < 2**27, f"at least 0 and below {2**27:,}"),
            "temperature": (self.temperature > 0 or not self.do_sample, "positive; do_sample=False is greedy"),
            "top_k": (self.top_k >= 0, "at least 0"),
            "top_p": (0 <= self.top_p <= 1, "between 0 and 1"),
            "min_p": (0 <= self.min_p <= 1, "between 0 and 1"),
            "repetition_penalty": (self.repetition_penalty > 0, "positive"),
        }
        for name, (valid, wanted) in limits.items():
            if not valid:
                raise ValueError(f"{name} is {getattr(self, name)}; it must be {wanted}")

    @cached_property
    def stop_ids(self) -> list[int]:
        return token_ids(self.eos_token_id)

    @property
    def shared(self) -> "Sampling":
        """The options that the requests of one batch have in common."""
        return dataclasses.replace(self, max_new_tokens=0, seed=None, eos_token_id=None, pad_token_id=None)

    def draw_seed(self) -> int:
        if self.seed is not None:
            return self.seed % 2**63
        return int(torch.randint(2**62, (), device="cpu")) if self.do_sample else 0


class Chooser:
    """Chooses tokens for requests that each hold one of `slots` slots. Nothing here waits for the device."""

    def __init__(self, sampling: Sampling, slots: int, device: torch.device) -> None:
        self.sampling, self.device = sampling, device
        self.latest = torch.zeros(slots, dtype=torch.int64, device=device)  # each slot's last token
        self.seen: Tensor | None = None  # bool [slots, vocabulary], for the repetition penalty
        self.suppressed: Tensor | None = None

    def admit(self, slot: int, prompt: np.ndarray, vocab_size: int) -> None:
        """Ids beyond the vocabulary, as an image token's may be, are left out."""
        if self.suppressed is None:
            ids = np.array(self.sampling.suppress_tokens, dtype=np.int64)
            self.suppressed = upload(ids[ids < vocab_size], self.device)
        if self.sampling.repetition_penalty != 1:
            if self.seen is None:
                self.seen = self.latest.new_empty(len(self.latest), vocab_size, dtype=torch.bool)
            self.seen[slot].zero_().index_fill_(0, upload(prompt[prompt < vocab_size], self.device), True)

    def choose(
        self, logits: Tensor, slots: Tensor, seeds: Tensor, counters: Tensor, masks: Mapping[int, Tensor | None] = {}
    ) -> tuple[Tensor, Tensor]:
        """[rows] tokens and their log-probs. `counters` count each row's new tokens; `masks` limit their rows."""
        options, scores = self.sampling, logits
        if self.seen is not None:
            scores, penalty = logits.float(), options.repetition_penalty
            scores = torch.where(self.seen[slots], torch.where(scores < 0, scores * penalty, scores / penalty), scores)
        if self.suppressed is not None and len(self.suppressed):
            scores = scores.index_fill(1, self.suppressed, -torch.inf)
        if limited := {row: mask for row, mask in masks.items() if mask is not None}:
            scores = scores.clone()
            for row, mask in limited.items():
                scores[row].masked_fill_(~mask.to(self.device), -torch.inf)
        filters = {name: getattr(options, name) for name in ("temperature", "top_k", "top_p", "min_p")}
        if options.do_sample:
            tokens, logprobs = sample(logits, scores, seeds, counters, **filters)
        else:
            tokens, logprobs = sample(logits, scores, None, counters)
        self.latest.index_copy_(0, slots, tokens)
        if self.seen is not None:
            self.seen.view(-1).index_fill_(0, slots * self.seen.shape[1] + tokens, True)
        return tokens, logprobs
