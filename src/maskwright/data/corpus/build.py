"""From sources to a finished corpus: survey, tokenizer, shards, merge, audit."""

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from maskwright import files, units
from maskwright.config.schema import ReadingSettings
from maskwright.data.corpus import audit, merge, shards, store
from maskwright.data.corpus.scan import TextStats, survey
from maskwright.data.corpus.tokenization import token_type
from maskwright.data.readers.sources import Source, stamps
from maskwright.data.readers.stream import Context
from maskwright.data.tokenizer import train as tokenizer_train
from maskwright.data.tokenizer.vocabulary import Vocabulary, complete
from maskwright.errors import InputError
from maskwright.health.corpus import unknown_tokens
from maskwright.runtime import host
from maskwright.runtime.process_group import ProcessGroup
from maskwright.telemetry.events import Finding
from maskwright.telemetry.log import Log

SCRATCH = ".shards"
_LEAST_CHARACTERS = 100


@dataclass(frozen=True)
class CorpusSpec:
    """What to build. Without `valid`, documents of `train` are held out; without `vocabulary`, one is trained."""

    train: Sequence[Source]
    valid: Sequence[Source]
    options: ReadingSettings
    vocabulary: Vocabulary | None
    # For a run that has not started: an earlier such corpus in the folder may go, but never one from `prepare`.
    replaces: bool = False

    def settings(self) -> dict[str, Any]:
        """Everything but the text that decides the result."""
        names = set(ReadingSettings.model_fields) - {"workers", "max_unknown"}
        values = self.options.model_dump(include=names)
        return values | {"tokenizer": self.vocabulary.fingerprint} if self.vocabulary else values

    def choices(self) -> dict[str, Any]:
        """Without the defaults, so that an option added by a later release does not make a stored corpus differ."""
        return {
            name: value
            for name, value in self.settings().items()
            if value != ReadingSettings.model_fields[name].default
        }

    def stamp(self) -> str:
        return _digest([stamps(self.train), stamps(self.valid), self.choices()])


def build(order: CorpusSpec, folder: Path, log: Log, world: ProcessGroup) -> store.Corpus:
    """Build the corpus, unless the folder already holds this very one. Only `folder`, once complete, is left."""
    existing = store.open_corpus(folder) if store.is_corpus(folder) else None
    if all(world.all_gather_object(existing and existing.index["stamp"] == order.stamp())) and existing:
        return existing
    contexts = [_context(order, sources) for sources in (order.train, order.valid)]
    surveys = _survey(order, contexts, log)
    origin = _digest([[surveyed.digest for surveyed in surveys], order.choices()])
    require_same(origin, world)
    if existing and existing.index["origin"] == origin:
        return existing
    if existing and not (order.replaces and existing.index.get("replaceable")):
        message = f"{folder} holds a corpus made from other text, or with other options."
        raise InputError("changed-corpus", message, "Restore them, or give another --out.")
    if existing and world.is_main:
        (folder / store.INDEX).unlink()

    vocabulary = order.vocabulary or _train_tokenizer(order.options, surveys[0], folder / SCRATCH / origin, log, world)
    report = audit.tokenizer_audit(vocabulary, surveys[0].sample or surveys[1].sample)
    if report["unknown_rate"] > order.options.max_unknown:
        finding = unknown_tokens(report)
        raise InputError(finding.code, finding.message, f"{finding.fix} To go on anyway, pass --max-unknown 1.")
    characters = sum(surveyed.characters.total() for surveyed in surveys)
    estimate = characters / report["characters_per_token"] * (token_type(vocabulary.size).itemsize + 0.4)
    for surveyed in surveys:
        surveyed.sample.clear()
    if world.is_main:
        log.note(f"The corpus will take about {units.size(estimate)}, and twice that while it is built.")
        finished = sum(path.stat().st_size for path in (folder / SCRATCH).glob("*.npz"))
        files.require_room(folder, 2 * estimate - finished, "the corpus and its shards")

    try:
        (folder / SCRATCH).mkdir(parents=True, exist_ok=True)
        log.stage("tokenizing", characters)
        cores = order.options.workers or min(32, host.cores_per_rank(world.local_size))
        workers = min(cores, characters // (4 * shards.SHARD_CHARACTERS))
        shard_files = []
        for sources, context, surveyed in zip((order.train, order.valid), contexts, surveys, strict=True):
            cut = shards.cut_shards(sources, context, surveyed, folder / SCRATCH, vocabulary.fingerprint)
            shard_files.append(shards.tokenize_all(cut, vocabulary, workers, (world.rank, world.size), log))
        world.barrier()
        if world.is_main:
            report |= {"documents": sum(surveyed.documents for surveyed in surveys), "characters": characters}
            index = {
                "stamp": order.stamp(),
                "origin": origin,
                "replaceable": order.replaces,
                "options": order.options.model_dump(include={*order.settings()}),
            }
            _finish(folder, shard_files[0], shard_files[1], vocabulary, index, report, log)
        world.barrier()
    except OSError as error:
        raise files.write_failure(error, "the corpus", folder, 2 * estimate) from None
    return store.open_corpus(folder)


def require_same(fingerprint: str, world: ProcessGroup) -> None:
    everyone = world.all_gather_object(fingerprint)
    if odd := [rank for rank, theirs in enumerate(everyone) if theirs != everyone[0]]:
        message = f"The data of {units.ranks(odd)} differs from rank 0's."
        raise InputError("rank-mismatch", message, "Give every rank the same files.")


def _context(order: CorpusSpec, sources: Sequence[Source]) -> Context:
    vocabulary = {**order.vocabulary.ids, "size": order.vocabulary.size} if order.vocabulary else None
    return Context(order.options, max(Counter(s.group for s in sources).values(), default=0) > 1, vocabulary)


def _survey(order: CorpusSpec, contexts: list[Context], log: Log) -> list[TextStats]:
    everything = [*order.train, *order.valid]
    stored = sum(source.path.stat().st_size for source in everything)
    log.stage(f"reading {units.plural(len(everything), 'file')} ({units.size(stored)})")
    remarks: Counter[str] = Counter()
    skipped: Counter[str] = Counter()
    surveys = []
    for sources, context in zip((order.train, order.valid), contexts, strict=True):
        surveys.append(survey(sources, replace(context, remarks=remarks, skipped=skipped), log))
        found = surveys[-1].characters.total()
        if sources and found < (_LEAST_CHARACTERS if sources is order.train else 1):
            names = f"{sources[0].path}{' and the other files' if len(sources) > 1 else ''}"
            if not found:
                raise InputError("empty-input", f"{names}: empty, with no text at all.", "Name a file that has text.")
            message = f"{names}: {found} characters are too little text to learn from."
            raise InputError("too-small", message, "Give at least a few pages; a useful model takes megabytes.")
    for remark, times in remarks.items():
        log.note(f"In {units.plural(times, 'file')}: {remark}.")
    for phrase, times in skipped.items():
        message = f"Skipped {phrase}, {units.plural(times, 'time')}."
        fix = "Nothing to do, unless that is unexpected."
        log.emit(Finding("skipped-input", "info", message, fix, subject=f"skipped: {phrase}"))
    return surveys


def _train_tokenizer(
    options: ReadingSettings, surveyed: TextStats, cache: Path, log: Log, world: ProcessGroup
) -> Vocabulary:
    if world.is_main and not cache.exists():
        kind = options.tokenizer or "bpe"
        size = options.vocab_size or tokenizer_train.suggested_size(
            kind, surveyed.characters.total(), len(surveyed.alphabet) + 100
        )
        log.stage(f"training a {kind} tokenizer of {size:,} pieces")
        vocabulary = tokenizer_train.train(kind, surveyed.sample, surveyed.alphabet, size, bool(options.lowercase))
        if options.vocab_size and vocabulary.size < 0.98 * size:
            log.note(f"This text supports only {vocabulary.size:,} pieces.")
        cache.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(cache, vocabulary.tokenizer.to_str())
    world.barrier()
    return complete(Tokenizer.from_file(str(cache)))


def _finish(
    folder: Path,
    train: merge.ShardFiles,
    valid: merge.ShardFiles,
    vocabulary: Vocabulary,
    index: dict[str, Any],
    report: dict[str, Any],
    log: Log,
) -> None:
    log.stage("writing the corpus", len(train) + len(valid or train))
    held_out = np.zeros(0, np.uint64) if valid else merge.held_out_hashes(train, log)
    parts, digests = {}, [vocabulary.fingerprint]
    for split, shard_files, listed in (("train", train, False), ("valid", valid or train, not valid)):
        parts[split], digest = merge.write_split(folder, split, shard_files, held_out, listed, vocabulary.size, log)
        digests.append(digest)
    train_counts, valid_counts = (np.load(folder / f"{split}.counts.npy").sum(0) for split in parts)
    counts = train_counts + valid_counts
    report |= audit.shard_audit([path for _, path in train or valid], log) | {
        "tokens": int(counts.sum()),
        "held_out_tokens": int(valid_counts.sum()),
        "vocab_size": vocabulary.size,
        "unknown_rate": float(counts[vocabulary.ids["unk"]] / max(1, counts.sum())),
        "baseline": float(-(audit.log_frequencies(train_counts) * counts).sum() / max(1, counts.sum())),
        "fingerprint": _digest([digests, parts]),
    }
    files.write_atomically(folder / "tokenizer.json", vocabulary.tokenizer.to_str())
    content = {"maskwright_corpus": store.FORMAT, **index, "special_ids": vocabulary.ids, **parts, "audit": report}
    files.write_atomically(folder / store.INDEX, json.dumps(content, indent=1))
    shutil.rmtree(folder / SCRATCH)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
