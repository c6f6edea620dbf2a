"""The three things that `evaluate` measures: a masked LM's loss, a task's scores, and retrieval."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from maskwright import units
from maskwright.config import consistency
from maskwright.config.request import Request, as_typed, flatten, make_settings
from maskwright.config.schema import Settings
from maskwright.data.readers import beir, detect
from maskwright.data.readers.columns import require_same_texts
from maskwright.errors import InputError
from maskwright.health.causes import known_cause, permuted_labels
from maskwright.health.corpus import UNKNOWN_RATE, unknown_tokens
from maskwright.hf.load import Pretrained, as_masked_lm
from maskwright.objectives import lm_validation, packed_texts
from maskwright.objectives.supervised import predict_logits
from maskwright.planning import corpora, inference
from maskwright.results import Evaluation, Scored
from maskwright.run.session import Session
from maskwright.tasks import analysis, audit, registry, renaming
from maskwright.tasks.classify import given_columns
from maskwright.tasks.dataset import encode_in_chunks
from maskwright.tasks.examples import note_remarks, read_items
from maskwright.telemetry.events import Finding

_MOST_TOKENS = 500_000
_TOKENS_PER_BATCH = 4096
_WORST_QUERIES = 10


def masked_lm(source: Pretrained, given: Request, scratch: Path, session: Session) -> Evaluation:
    corpora.refuse_idle_options(make_settings(given))
    source = as_masked_lm(source, session.log)
    inherited = flatten({"model": source.config.model_dump(), "from": source.name})
    settings = make_settings(inherited, {"max_unknown": 1}, given)
    consistency.check(settings)
    context = session.inference_context(settings)
    corpus = corpora.for_evaluation(settings, source.vocabulary, scratch, context)
    if corpus.index["audit"]["unknown_rate"] > UNKNOWN_RATE:
        session.log.emit(unknown_tokens(corpus.index["audit"]))
    model = source.with_heads("words").to(context.device.torch_device)
    context.stage("evaluating")
    batch_size = max(1, _TOKENS_PER_BATCH // settings.seq_len)
    with torch.no_grad():
        result = lm_validation.evaluate(model, corpus, settings, context, batch_size, step=0, tokens=_MOST_TOKENS)
    scores = result.objectives["mlm"]
    findings = list(session.history.findings.values())
    return Evaluation(
        result.loss, result.baseline, result.accuracy, scores["perplexity"], int(scores["targets"]), findings
    )


def labelled(source: Pretrained, given: Request, label_map: renaming.LabelMap, session: Session) -> Scored:
    from maskwright.tasks import scoring  # loads SciPy

    log = session.log
    if len(given["text"]) > 1:
        raise InputError("bad-input", f"{source.name} is fine-tuned, and is scored on one labelled file.", "Name one.")
    settings = inference.settings_for(source, given)
    consistency.check(settings)
    registry.refuse_idle_settings(str(settings.task), make_settings(given))
    task_class = registry.task_class(settings.task)
    file = registry.inspect(Path(given["text"][0]).expanduser(), settings, "valid")
    detect.refuse_idle_options([file], settings)
    note_remarks(file, log)
    names = {name.casefold() for name in file.columns}
    trained_on = registry.named_columns(settings)
    has_others = names and not names.issuperset(map(str.casefold, trained_on))
    if has_others or not trained_on or settings.embeds or source.is_published:
        found = task_class.infer_settings(file, make_settings(given, {"task": settings.task}))
        as_trained, settings = given_columns(settings), settings.model_copy(update=found)
        if task_class.head == "sequence":
            require_same_texts(as_trained, given_columns(settings), file.path, file.columns)
    if file.columns:
        used = (as_typed(key, name) for key, name in given_columns(settings)._asdict().items() if name)
        log.note(f"Scoring with {' '.join(used)}")
    items = read_items(task_class, file, settings, log, source.labels)
    items, is_guess = renaming.for_model(source.labels, items, label_map, source.is_published, log)
    task = task_class(source.labels, source.vocabulary, settings)
    context = session.inference_context(settings)
    data = encode_in_chunks(task.encode, items, context.advance)
    for finding in (*audit.unknown_tokens(task, data), *audit.truncated(task, data)):
        log.emit(finding)
    model = source.with_heads(task.head).to(context.device.torch_device)
    context.stage("evaluating")
    logits, _ = predict_logits(task, model, data, settings.language, context, batch_size=32)
    metrics = task.score(data, data, logits).metrics
    baselines = task.baseline_without_training(data, logits)
    summary = analysis.summary(task, data, logits)
    findings = list(session.history.findings.values())
    if "permutation" in summary:
        if is_guess:
            raise renaming.misnumbered(source.labels)
        findings.append(permuted_labels(summary["permutation"]))
    else:
        findings += _below_baseline(metrics, baselines, "the trivial answer", findings)
    return Scored(
        task=str(settings.task),
        examples=len(items),
        metrics=metrics,
        baselines=baselines,
        intervals=scoring.intervals(task, data, logits),
        classes=analysis.worst_first(task.per_class(data, logits)),
        mistakes=analysis.worst_mistakes(task, data, logits),
        findings=findings,
        confusions=summary.get("confusions", []),
        calibration_error=summary.get("calibration_error"),
    )


def retrieval(source: Pretrained, folder: Path, given: Request, session: Session) -> Scored:
    from maskwright.inference import retrieval as search  # loads SciPy

    settings = inference.settings_for(source, given, embeds=True)
    consistency.check(settings)
    consistency.refuse_idle(settings, ["text_column", "pair_column", "label_column"], "BEIR's fields are fixed")
    if not source.embedding:
        session.log.note(f"{source.name} is no embedding model, so its states are averaged. Expect low scores.")
    context = session.inference_context(settings)
    context.stage(f"reading {folder}")
    judgements, queries, documents = _read_beir(folder, settings, session)
    model = source.with_heads("embedding").to(context.device.torch_device)
    tokenizer = packed_texts.TextTokenizer(source.vocabulary, settings)

    def embed(strings: Sequence[str], role: str = "document") -> np.ndarray:
        vectors = packed_texts.embed(model, tokenizer(strings, role), source.vocabulary.ids["pad"], settings, context)
        context.advance(len(strings))
        return vectors

    def measure(indices: np.ndarray, scores: np.ndarray) -> dict[str, list[float]]:
        ids = list(documents)
        results = {}
        for query, best, values in zip(queries, indices.tolist(), scores.tolist(), strict=True):
            found = zip((ids[index] for index in best), values, strict=True)
            # In some tests each query is also a document, which is not to be found.
            results[query] = {
                name: value for name, value in found if (name, documents[name]) != (query, queries[query])
            }
        return search.per_query(results, judgements)

    context.stage("embedding the documents", len(queries) + len(documents))
    asked = embed(list(queries.values()), "query")
    ours = measure(*search.by_vectors(asked, list(documents.values()), embed, settings.embedding.similarity))
    if tokenizer.truncated:
        session.log.note(f"{tokenizer.truncated:,} texts were truncated to --seq-len {settings.seq_len}.")
    context.stage("searching with BM25")
    bm25 = measure(*search.by_bm25(list(queries.values()), list(documents.values()), settings.language))
    metrics, baselines = ({name: statistics.fmean(each[name]) for name in each} for each in (ours, bm25))
    by_loss = sorted(zip(ours["ndcg_at_10"], bm25["ndcg_at_10"], queries, strict=True), key=lambda row: row[0] - row[1])
    return Scored(
        task="retrieval",
        examples=len(queries),
        metrics=metrics,
        baselines=baselines,
        intervals={name: search.interval(values) for name, values in ours.items()},
        classes={},
        mistakes=[
            {"text": queries[query], "id": query, "expected": round(theirs, 3), "predicted": round(score, 3)}
            for score, theirs, query in by_loss[:_WORST_QUERIES]
            if score < theirs
        ],
        findings=[*session.history.findings.values(), *_below_baseline(metrics, baselines, "BM25")],
    )


def _read_beir(
    folder: Path, settings: Settings, session: Session
) -> tuple[beir.Judgements, dict[str, str], dict[str, str]]:
    """Return the judgements, the queries that have any, and the documents."""
    judgements = beir.judgements(folder, settings)
    queries = {name: text for name, text in beir.texts(folder, "queries", settings) if name in judgements}
    documents = dict(beir.texts(folder, "corpus", settings))
    judged = {name for grades in judgements.values() for name in grades}
    if not queries or judged.isdisjoint(documents):
        message = f"The ids in {folder / 'qrels/test.tsv'} match no {'document' if queries else 'query'}."
        raise InputError("bad-input", message, "Give it the columns query-id, corpus-id and score, with their _id.")
    for absent, kind in ((judgements.keys() - queries.keys(), "query id"), (judged - documents.keys(), "document id")):
        if absent:
            message = (
                f"The judgements name {units.plural(len(absent), kind)} that the folder lacks, such as {min(absent)}."
            )
            session.log.emit(
                Finding("odd-examples", "warning", message, "Check that the files belong together.", subject=kind)
            )
    return judgements, queries, documents


def _below_baseline(
    metrics: dict[str, float], baselines: dict[str, float], rival: str, known: Sequence[Finding] = ()
) -> list[Finding]:
    name, value = next(iter(metrics.items()))
    if value > baselines[name] or value == 1:
        return []
    message = f"The model is no better than {rival}: {name} {value:.3f}, against {baselines[name]:.3f}."
    fix = known_cause(known) or "Fine-tune it on data more like this, or start from a larger model."
    return [Finding("below-baseline", "warning", message, fix)]
