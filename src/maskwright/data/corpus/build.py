"""From sources to a finished corpus: scan, tokenizer, shards, merge, audit.

All is made in the folder's hidden draft, and moves into place once it is complete. So a file that stands under one of
a corpus's names, with no index beside it, is never ours.
"""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import filelock

from maskwright import units
from maskwright.config.schema import ReadingSettings
from maskwright.data.corpus import audit, merge, shards, sharing, store, tokenization
from maskwright.data.corpus.extract import extracted
from maskwright.data.corpus.scan import TextStats, scan
from maskwright.data.corpus.sharing import Inspected
from maskwright.data.corpus.store import json_digest
from maskwright.data.readers import text
from maskwright.data.readers.input_file import Split
from maskwright.data.readers.sources import Source, stamps
from maskwright.data.readers.text import ReaderContext
from maskwright.data.tokenizer import added_words
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError
from maskwright.health.corpus import unknown_tokens, warn_of_unread
from maskwright.reporting import formatting
from maskwright.runtime import host
from maskwright.runtime.context import RankContext
from maskwright.runtime.process_group import ProcessGroup
from maskwright.storage import files, upgrade
from maskwright.storage.output_folder import OutputFolder
from maskwright.telemetry.events import Finding
from maskwright.telemetry.log import StageKind

_LEAST_CHARACTERS = 100
_MOST_REMARKS = 20
# NFS keeps a folder's entries for up to a minute (`acdirmax`).
_VISIBLE_SECONDS = 90
# 8 bytes a sentence, at some 20 tokens each.
_OFFSET_BYTES_PER_TOKEN = 0.4


@dataclass(frozen=True)
class CorpusSpec:
    """What to build. Without `valid`, documents of `train` are held out; without `vocabulary`, one is trained."""

    train: Sequence[Source]
    valid: Sequence[Source]
    options: ReadingSettings
    vocabulary: Vocabulary | None
    # For a run that has not started: an earlier such corpus in the folder may go, but never one from `prepare`.
    replaces: bool = False
    # To add to the vocabulary. None if `options` ask for none, or if `vocabulary` has them already.
    words: added_words.Words | None = None
    # What training and `words` gave a run that is resumed. A later release might train another.
    trained_before: Vocabulary | None = None

    def settings(self) -> dict[str, Any]:
        """Return everything but the text that decides the result."""
        names = set(ReadingSettings.model_fields) - {"workers", "max_unknown"}
        values = self.options.model_dump(include=names)
        return values | {"tokenizer": self.vocabulary.fingerprint} if self.vocabulary else values

    def choices(self) -> dict[str, Any]:
        """Return the settings without their defaults, so that a later release's new option changes no stamp."""
        values = self.settings()
        if self.options.add_words and self.vocabulary:  # a resumed run knows only the extended one
            del values["tokenizer"]
        return {name: value for name, value in values.items() if value != ReadingSettings.model_fields[name].default}

    def additions(self) -> str | None:
        """Return a hash of the words to add and of the tokenizer that gets them, which `choices` leaves out."""
        return json_digest([self.words, self.settings()["tokenizer"]]) if self.words else None

    def stamp(self) -> str:
        """Return a hash that shows, without reading the files, that nothing has changed."""
        return json_digest([stamps(self.train), stamps(self.valid), self.choices()])


def build_corpus(spec: CorpusSpec, folder: Path, rank: RankContext) -> store.Corpus:
    """Build the corpus, unless the folder already holds this very one. Only `folder`, once complete, is left."""
    world = rank.world
    if not world.shares_folder:
        return _build_on_each_host(spec, folder, rank)
    output = OutputFolder(folder, "corpus")
    if world.is_main:
        upgrade.adopt_shards(folder, output.draft)
        _install(output)  # a killed command may have left that undone
    # Only rank 0 looks, since NFS remembers for a while that a file was absent.
    is_built = world.broadcast_object(world.is_main and store.is_corpus(folder))
    existing = _open_when_visible(folder, rank) if is_built else None
    if all(world.all_gather_object(_is_same(existing, spec, "stamp", spec.stamp()))) and existing:
        warn_of_unread(existing.index.get("unread", []), rank.log)
        return existing

    if world.is_main and not existing:
        output.require_own(store.FILES)
        files.require_writable(output.draft)
    inputs = _inspect(spec, rank)
    if not existing:
        text.refuse_idle_options([*inputs[0].values(), *inputs[1].values()], spec.options)
    extract = partial(extracted, encoding=spec.options.encoding, cores=_cores(spec, rank), rank=rank)
    with extract(inputs[0]) as (train, unread), extract(inputs[1]) as (valid, unread_valid):
        unread += unread_valid
        warn_of_unread(unread, rank.log)
        report: dict[str, Any] = {}
        if spec.options.dedup and train:
            from maskwright.data.corpus.dedup import deduplicate

            train, report["removed"] = deduplicate(train, valid, ReaderContext(spec.options, spec.vocabulary), rank)
            rank.log.note(f"Removed {formatting.removed(report['removed'])}.")
        return _build(spec, (train, valid), report, unread, existing, output, rank)


def _install(output: OutputFolder) -> None:
    """If the draft holds a complete corpus, move it into place, its index last. The shards then go."""
    if store.is_corpus(output.draft):
        for name in store.FILES:
            if (output.draft / name).exists():
                (output.draft / name).replace(output.path / name)
    if store.is_corpus(output.path):
        files.remove([output.draft])


def _build_on_each_host(spec: CorpusSpec, folder: Path, rank: RankContext) -> store.Corpus:
    """Build the same corpus in each of the ranks' folders: one rank there does, and the others then find it."""
    rank.log.stage("waiting for this host's corpus", kind=StageKind.LOADING)
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".build.lock"):
        return build_corpus(spec, folder, RankContext(ProcessGroup(), rank.log, rank.stop))


def _open_when_visible(folder: Path, rank: RankContext) -> store.Corpus:
    """Open a corpus that rank 0 has, which a network file system may show to the others only later."""
    deadline = time.monotonic() + (0 if rank.world.is_main else _VISIBLE_SECONDS)
    while time.monotonic() < deadline and not (folder / store.INDEX).exists():
        rank.log.beat(f"waiting to see {folder}")
        rank.check_stop()
        time.sleep(0.5)
    return store.open_corpus(folder)


def _is_same(existing: store.Corpus | None, spec: CorpusSpec, key: str, digest: str) -> bool:
    if not existing or existing.index[key] != digest:
        return False
    return spec.additions() in (None, existing.index.get("additions"))


def _cores(spec: CorpusSpec, rank: RankContext) -> int:
    return spec.options.workers or min(32, host.cores_per_rank(rank.world.local_size))


def _build(
    spec: CorpusSpec,
    inputs: tuple[Inspected, Inspected],
    report: dict[str, Any],
    unread: list[str],
    existing: store.Corpus | None,
    output: OutputFolder,
    rank: RankContext,
) -> store.Corpus:
    """Build the corpus from inputs that are ready to read, unless `existing` proves to be made of the same text."""
    world = rank.world
    folder, draft = output.path, output.draft
    train, valid = _scan(spec, inputs, rank)
    origin = json_digest([[train.digest, valid.digest], spec.choices()])
    world.require_same_data(origin)
    if existing and _is_same(existing, spec, "origin", origin):
        return existing
    if existing and not (spec.replaces and existing.index.get("replaceable")):
        message = f"{folder} holds a corpus made from other text, or with other options."
        fix = "Restore them, or give another --out."
        if existing.index.get("replaceable"):
            fix += " To resume a run on the corpus that it has, leave TEXT out."
        raise InputError("changed-corpus", message, fix)
    folder.mkdir(exist_ok=True)

    vocabulary = (
        spec.vocabulary or spec.trained_before or tokenization.train_once(spec.options, train, draft, origin, rank)
    )
    if spec.words and not spec.trained_before:
        rank.stage("adding words")
        vocabulary, report["added_words"] = added_words.extend(vocabulary, spec.words, train.sample)
        rank.log.note(f"Added {formatting.added_words(report['added_words'])}.")
    report |= audit.tokenizer_audit(vocabulary, train.sample or valid.sample)
    if report["unknown_rate"] > spec.options.max_unknown:
        finding = unknown_tokens(report)
        raise InputError(finding.code, finding.message, f"{finding.fix} To go on anyway, pass --max-unknown 1.")
    report["markup_rate"] = audit.markup_rate(train.sample or valid.sample)
    train.sample.clear()
    valid.sample.clear()
    report["documents"] = train.documents + valid.documents
    report["characters"] = train.characters.total() + valid.characters.total()
    tokens = report["characters"] / report["characters_per_token"]
    size = tokens * (store.token_type(vocabulary.size).itemsize + _OFFSET_BYTES_PER_TOKEN)
    if world.is_main:
        rank.log.note(f"The corpus will take about {units.size(size)}, and twice that while it is built.")
        finished = sum(path.stat().st_size for path in draft.glob("*.npz"))
        files.require_room(folder, 2 * size - finished, "the corpus and its shards")

    try:
        draft.mkdir(exist_ok=True)
        train_shards, valid_shards = _tokenize(spec, (train, valid), vocabulary, draft, rank)
        if world.is_main:
            index = {
                "stamp": spec.stamp(),
                "origin": origin,
                "additions": spec.additions(),
                "replaceable": spec.replaces,
                "options": spec.options.model_dump(include=set(spec.settings())),
                "unread": unread,
            }
            merge.write_corpus(draft, train_shards, valid_shards, vocabulary, index, report, rank)
            _install(output)
        world.barrier()
    except OSError as error:
        raise files.write_failure(error, "the corpus", folder, 2 * size) from None
    return _open_when_visible(folder, rank)


def _inspect(spec: CorpusSpec, rank: RankContext) -> tuple[Inspected, Inspected]:
    """Inspect the training and the validation files, and say what was inferred."""
    everything = [*spec.train, *spec.valid]
    size = sum(source.path.stat().st_size for source in everything)
    rank.stage(f"reading {units.plural(len(everything), 'file')} ({units.size(size)})")

    def inspect_split(sources: Sequence[Source], split: Split) -> Inspected:
        among_many = max(Counter(source.group for source in sources).values(), default=0) > 1
        inspected = {}
        for source in sources:
            rank.advance()
            inspected[source] = text.inspect(source, spec.options, split, among_many)
        return inspected

    train = inspect_split(spec.train, "train")
    valid = inspect_split(spec.valid, "valid")
    remarks = Counter(remark for file in [*train.values(), *valid.values()] for remark in file.remarks)
    for remark, times in remarks.most_common(_MOST_REMARKS):
        rank.log.note(f"In {units.plural(times, 'file')}: {remark}.")
    return train, valid


def _scan(spec: CorpusSpec, inputs: tuple[Inspected, Inspected], rank: RankContext) -> tuple[TextStats, TextStats]:
    """Read the training and the validation text once, and say what the readers passed over."""
    context = ReaderContext(spec.options, spec.vocabulary)

    def scan_split(sources: Inspected, least_characters: int) -> TextStats:
        stats = scan(sharing.divided(sources), context, rank)
        if sources and (characters := stats.characters.total()) < least_characters:
            names = f"{next(iter(sources)).path}{' and the other files' * (len(sources) > 1)}"
            if not characters:
                raise InputError("empty-input", f"{names}: empty, with no text at all.", "Name a file that has text.")
            message = f"{names}: {characters} characters are too little text to learn from."
            raise InputError("too-small", message, "Give at least a few pages; a useful model takes megabytes.")
        return stats

    train = scan_split(inputs[0], _LEAST_CHARACTERS)
    valid = scan_split(inputs[1], 1)
    skipped = context.skipped
    if any(len(split.parts) > len(split.characters) for split in (train, valid)):
        skipped = sum(rank.world.all_gather_object(skipped), Counter[str]())
    for phrase, times in skipped.items():
        message = f"Skipped {phrase}, {units.plural(times, 'time')}."
        fix = "Nothing to do, unless that is unexpected."
        rank.log.emit(Finding("skipped-input", "info", message, fix, subject=f"skipped: {phrase}"))
    return train, valid


def _tokenize(
    spec: CorpusSpec, stats: tuple[TextStats, TextStats], vocabulary: Vocabulary, scratch: Path, rank: RankContext
) -> list[merge.ShardFiles]:
    """Tokenize this rank's share of the shards. Returns all shards' files, for training and for validation."""
    characters = sum(split.parts[number][1] for split in stats for number in shards.own_parts(split, rank.world))
    rank.stage("tokenizing", characters)
    # Fewer shards do not repay starting a worker.
    workers = min(_cores(spec, rank), characters // (4 * shards.SHARD_CHARACTERS))
    context = ReaderContext(spec.options, spec.vocabulary)
    return [shards.tokenize_all(split, context, vocabulary, scratch, workers, rank) for split in stats]
