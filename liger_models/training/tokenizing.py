"""Tokenizes a data set once. Rank 0 reads the rows and stores the tokens, and all ranks share the work between."""

import pickle
import secrets
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from liger_models.data import Corpus, Report, blocks, cache
from liger_models.data.blocks import Block
from liger_models.data.corpus import Encoded
from liger_models.data.encoding import Encoder
from liger_models.data.preparation import progress, require_documents
from liger_models.data.sources import Row, Selection, find_parts, origins, read_rows
from liger_models.data.streams import divide, take
from liger_models.training.parallel import Ranks
from liger_models.training.parallel.ranks import describe

T = TypeVar("T")
_ROWS, _ROW_BYTES = 1000, 4096  # a rank's share of one round
_SENT = 1 << 24  # values at a time, to a node that cannot see rank 0's disk


def shared_corpus(encoder: Encoder, source: Selection, split: str, ranks: Ranks) -> Corpus:
    own: list[Encoded] = []  # on rank 0

    def lead() -> tuple[Path | None, Encoded]:
        try:
            entry, encoded = _found_or_made(encoder, source, split, ranks)
        except Exception:  # not an interrupt, which may come in the middle of a round
            scatter(None, ranks)
            raise
        scatter(None, ranks)
        own.append(encoded)
        return entry, encoded._replace(block=blocks.in_memory([]))

    while ranks.joined and ranks.rank > 0 and (share := scatter(None, ranks)) is not None:
        dist.gather_object(encode_share(encoder, share), dst=0, group=ranks.hosts)
    entry, encoded = ranks.on_first(lead)
    corpus = encoder.corpus(encoded._replace(block=_on_every_node(own[0].block if own else None, entry, ranks)))
    with ranks.sharing(ValueError):
        require_documents(corpus, source)
    return corpus


def _found_or_made(encoder: Encoder, source: Selection, split: str, ranks: Ranks) -> tuple[Path | None, Encoded]:
    report = Report()
    parts = find_parts(source, split, report)
    key = cache.key(encoder, origins(source, split, parts, report))
    if key and (found := cache.find(key)):
        ranks.say(f"The tokens are those of an earlier run, from {found[0]}.")
        return found
    with cache.new_entry(key) as entry, progress(read_rows(source, split, report, encoder.for_rewards, parts)) as rows:
        join = partial(blocks.on_disk, folder=entry)
        shared = ranks.joined and ranks.world_size > 1
        encoded = _in_rounds(encoder, rows, report, join, ranks) if shared else encoder.encode(rows, report, join)
        if key and (found := cache.find(key)):  # a run beside this one finished first, and one copy is enough
            return found
        encoded = encoded._replace(fingerprint=encoder.corpus(encoded).fingerprint)
        if entry and len(encoded.block.counts):
            cache.finish(entry, encoded)
    if entry and cache.is_kept(entry):
        ranks.say(f"The tokens are kept for later runs, in {entry}.")
    elif key and not entry:
        ranks.say(f"The tokens are not kept: {cache.root()} is read-only, or takes more than its disk has left.")
    return entry, encoded._replace(report=replace(report, image_files=set()))


def _in_rounds(
    encoder: Encoder, rows: Iterable[Row], report: Report, join: Callable[[Iterable[Block]], Block], ranks: Ranks
) -> Encoded:
    """As `Encoder.encode`, on rank 0."""
    notes, rest, count = [], iter(rows), _ROWS * ranks.world_size

    def pieces() -> Iterator[Block]:
        while taken := take(rest, count, count * _ROW_BYTES):
            results: list[Any] = [None] * ranks.world_size
            dist.gather_object(encode_share(encoder, scatter(shares(taken, ranks), ranks)), results, 0, ranks.hosts)
            for piece in map(checked, results):
                notes.extend(piece.notes)
                report.add(piece.report)
                yield piece.block

    return Encoded(join(pieces()), notes, report)


def shares(rows: Sequence[tuple[Row, int]], ranks: Ranks) -> list[Any]:
    """Rows with their sizes, as a list for each rank, ready to be sent."""
    if not ranks.joined:
        return divide(rows, 1)
    try:
        return [pickle.dumps(share) for share in divide(rows, ranks.world_size)]
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise ValueError(f"Rank 0 sends rows to the other ranks, so their values must pickle: {error}") from error


def scatter(items: list[Any] | None, ranks: Ranks) -> Any:
    """This rank's one of the `items` that rank 0 gives."""
    if not ranks.joined:
        return items and items[0]
    own: list[Any] = [None]
    dist.scatter_object_list(own, items or [None] * ranks.world_size, src=0, group=ranks.hosts)
    return own[0]


def encode_share(encoder: Encoder, share: Any) -> Encoded | ValueError:
    rows = pickle.loads(share) if isinstance(share, bytes) else share
    return attempt(lambda: encoder.encode(rows, Report(), blocks.in_memory))


def attempt(work: Callable[[], T]) -> T | ValueError:
    """An error is the result, so that the first in the data's order can be raised, whichever rank met it."""
    try:
        return work()
    except Exception as error:
        failure = ValueError(describe(error))
        failure.__cause__ = error
        return failure


def checked(result: T | Exception) -> T:
    if isinstance(result, Exception):
        raise result
    return result


def _on_every_node(block: Block | None, entry: Path | None, ranks: Ranks) -> Block:
    """Rank 0 has the `block`. The others map its `entry`, or else a copy that one rank of their node receives."""
    if block is None and entry and cache.is_kept(entry):
        with suppress(OSError):
            block = blocks.load(entry)
    if not ranks.max(int(block is None)):
        assert block is not None
        return block
    name = f"liger_models-{ranks.on_first(secrets.token_hex)}-{socket.gethostname()}"
    folder, slices = Path(tempfile.gettempdir(), name), block.slices(_SENT) if block else iter(())
    receives = ranks.on_each(lambda: block is None and _created(folder))
    received = iter(lambda: ranks.on_first(lambda: next(slices, None)), None)
    try:
        failure = None
        try:
            block = blocks.on_disk(received, folder) if receives else block
        except OSError as error:
            failure = error
        for _ in received:  # every rank takes part in each broadcast
            pass
        ranks.on_each(lambda: failure and checked(failure))
        return ranks.on_each(lambda: block or blocks.load(folder))
    finally:
        if receives:  # the maps outlive the names
            shutil.rmtree(folder, ignore_errors=True)


def _created(folder: Path) -> bool:
    with suppress(FileExistsError):
        folder.mkdir(0o700)
        return True
    return False
