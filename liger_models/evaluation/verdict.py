"""Judging our trace against transformers', with limits that suit the dtype."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from liger_models.evaluation.trace import Sample, Trace

TOLERANCE = 1e-3  # in float32, for the worst token. Rounding gives far less, and a wrong formula far more.
MARGIN = 3  # in 16 bits, over the error of transformers' own rounding


class Check(NamedTuple):
    name: str
    error: float
    limit: float
    detail: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # false for NaN


@dataclass
class Verdict:
    """True if every check passed. `str()` gives the table that the command prints."""

    title: str
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    first_departure: str | None = None  # where in the model the two first differ, such as "model.layers.17"

    def __bool__(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def summary(self) -> str:
        if self:
            return "PASS: the two libraries agree."
        failed = ", ".join(check.name for check in self.checks if not check.passed)
        where = f" The first departure is in {self.first_departure}." if self.first_departure else ""
        return f"FAIL: the two libraries differ in {failed}.{where}"

    def __str__(self) -> str:
        rows = (
            f"{c.name:22}{c.error:9.2g}{c.limit:9.2g}  {'ok' if c.passed else 'FAIL':6}{c.detail}".rstrip()
            for c in self.checks
        )
        notes = (f"Note: {note}" for note in self.notes)
        return "\n".join([self.title, f"{'':22}{'error':>9}{'limit':>9}", *rows, *notes, self.summary])


def judge(verdict: Verdict, sample: Sample, ours: Trace, exact: Trace, rounded: Trace | None, is_moe: bool) -> None:
    """Adds a sample's checks. `exact` is transformers in float32, and `rounded` in our dtype if that has 16 bits."""
    # A router near a tie may send a token to another expert, so the worst tokens say nothing about the code.
    quantile = 0.75 if rounded else 0.98 if is_moe else 1.0

    def compare(name: str, own: Tensor, truth: Tensor, theirs: Tensor | None, detail: str) -> Check:
        limit = TOLERANCE if theirs is None else max(MARGIN * _error(theirs, truth, quantile), TOLERANCE)
        return Check(f"{sample.name}: {name}", _error(own, truth, quantile), limit, detail)

    layers = [
        compare("layers", ours.states[place], truth, rounded.states[place] if rounded else None, place)
        for place, truth in exact.states.items()
    ]
    departure = next((check for check in layers if not check.passed), None)
    nearest = max(layers, key=lambda check: check.error / check.limit)
    length = f"{sample.labels.shape[1]:,} tokens"
    logits = compare("logits", ours.logits, exact.logits, rounded.logits if rounded else None, length)
    loss, greedy = _loss(sample, ours, exact, rounded, is_moe), _greedy(sample, exact, rounded, is_moe)
    verdict.checks += [departure or nearest._replace(detail=f"nearest its limit: {nearest.detail}")]
    verdict.checks += [logits, loss, greedy]
    later = {"the final norm or the head": logits, "the loss": loss, "decoding with the cache": greedy}
    places = [check.detail for check in layers if not check.passed] + [k for k, v in later.items() if not v.passed]
    verdict.first_departure = verdict.first_departure or next(iter(places), None)


def _error(actual: Tensor, expected: Tensor, quantile: float) -> float:
    """That quantile of ‖actual − expected‖ / ‖expected‖ over the tokens. Both are [tokens, width]."""
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)).quantile(quantile).item()


def _loss(sample: Sample, ours: Trace, exact: Trace, rounded: Trace | None, is_moe: bool) -> Check:
    own, truth = ours.losses.mean().item(), exact.losses.mean().item()
    # Token by token, since the errors in transformers' mean may cancel by luck.
    noise = MARGIN * (rounded.losses - exact.losses).abs().mean().item() if rounded else 0.0
    limit = max(noise, TOLERANCE) + is_moe / len(exact.losses)  # a rerouted token's loss may move by a nat
    return Check(f"{sample.name}: loss", abs(own - truth), limit, f"{own:.5f} against {truth:.5f}")


def _greedy(sample: Sample, exact: Trace, rounded: Trace | None, is_moe: bool) -> Check:
    """transformers has read our continuation. The error is how far any token of it falls short of its own choice."""
    name, count = f"{sample.name}: greedy", sample.new_tokens
    if not count:
        return Check(name, 0.0, 0.0, "not compared: the first new token stands for an image")
    tokens = sample.inputs["input_ids"][0, -count:]
    gaps = exact.decoding_logits.amax(1) - exact.decoding_logits.gather(1, tokens[:, None])[:, 0]
    limit = TOLERANCE * exact.decoding_logits.abs().max().item()
    if rounded:  # either of two logits may be off by as much as transformers' own
        noise = (rounded.logits - exact.logits).abs().amax(1)
        limit = max(2 * noise.quantile(0.75).item(), limit)
    different = int(gaps.count_nonzero())
    if not different:
        return Check(name, 0.0, limit, f"all {count} tokens are equal")
    error = gaps.quantile(0.9 if is_moe else 1.0, interpolation="lower").item()
    kind = "at a near tie" if error <= limit else "beyond a tie"
    return Check(name, error, limit, f"{different} of {count} tokens differ, {kind}")
