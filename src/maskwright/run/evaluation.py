"""The three things that `evaluate` measures: a masked LM's loss, a task's scores, and retrieval."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from maskwright import units
from maskwright.config import consistency
from maskwright.config.catalogue import refuse_idle
from maskwright.config.request import Request, flatten, make_settings
from maskwright.config.schema import Settings
from maskwright.data.readers import beir, detect
from maskwright.errors import InputError
from maskwright.health.causes import known_cause, permuted_labels
from maskwright.health.corpus import UNKNOWN_RATE, unknown_tokens
from maskwright.hf.description import Description
from maskwright.inference import input_files
from maskwright.inference import retrieval as search
from maskwright.planning import corpora
from maskwright.results import Evaluation, Scored
from maskwright.run.prediction import predictor_for
from maskwright.run.session import Session
from maskwright.tasks import analysis, examples, metrics, registry, renaming
from maskwright.tasks.base import Options
from maskwright.tasks.dataset import Dataset
from maskwright.telemetry.events import Finding

_MOST_TOKENS = 500_000
_TOKENS_PER_BATCH = 4096
_WORST_QUERIES = 10


def masked_lm(source: Description, given: Request, scratch: Path, session: Session) -> Evaluation:
    # These load torch, which an ONNX model is scored without.
    from maskwright.hf.load import Pretrained, as_masked_lm
    from maskwright.objectives.lm_validation import Validation

    assert isinstance(source, Pretrained)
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
    result = Validation(corpus, settings, context, batch_size).evaluate(model, step=0, tokens=_MOST_TOKENS)
    scores = result.objectives["mlm"]
    findings = list(session.history.findings.values())
    return Evaluation(
        result.loss, result.baseline, result.accuracy, scores["perplexity"], int(scores["targets"]), findings
    )


def labelled(source: Description, given: Request, label_map: renaming.LabelMap, session: Session) -> Scored:
    log = session.log
    if len(given["text"]) > 1:
        raise InputError("bad-input", f"{source.name} is fine-tuned, and is scored on one labelled file.", "Name one.")
    settings = source.settings(given)
    registry.refuse_idle_settings(str(settings.task), make_settings(given))
    file = registry.inspect(Path(given["text"][0]).expanduser(), settings, "valid")
    detect.refuse_idle_options([file], settings)
    _, items, settings, _, guessed = input_files.labelled(source, file, given, label_map, log)
    predictor = predictor_for(source, settings, session)
    task = predictor.codec
    data = Dataset(items)
    predictions = []
    context = session.alone
    context.stage("evaluating", len(items))
    for chunk in task.chunks(items):
        encoded = task.encode(chunk)
        predictions += predictor.run(task, encoded, lambda _: context.advance(0))
        context.advance(len(chunk))
        data.extend(encoded)
    for finding in (
        *examples.unknown_tokens(task, data),
        *examples.truncated(task, data),
        *task.findings(data, "test"),
    ):
        log.emit(finding)
    examples.note_windows(task, log, data)
    scores = task.score(data, data, predictions)
    baselines = task.trivial(data, data)
    summary = analysis.summary(task, data, predictions, in_full=True)
    findings = list(session.history.findings.values())
    if "permutation" in summary:
        if guessed:
            raise renaming.misnumbered(source.labels)
        findings.append(permuted_labels(summary["permutation"]))
    else:
        findings += _below_baseline(scores, baselines, "the trivial answer", findings)
    return Scored(
        task=str(settings.task),
        examples=len(items),
        metrics=scores,
        baselines=baselines,
        intervals=metrics.intervals(task.measure, task.compare(data, predictions)),
        classes=summary.get("classes", {}),
        mistakes=summary.get("mistakes", []),
        findings=findings,
        confusions=summary.get("confusions", []),
        calibration_error=summary.get("calibration_error"),
    )


def retrieval(source: Description, folder: Path, given: Request, session: Session) -> Scored:
    settings = source.settings(given, embeds=True)
    refuse_idle(settings, ["text_column", "pair_column", "label_column"], "BEIR's fields are fixed")
    if not source.embedding:
        session.log.note(f"{source.name} is no embedding model, so its states are averaged. Expect low scores.")
    context = session.alone
    context.stage(f"reading {folder}")
    judgements, queries, documents = _read_beir(folder, settings, session)
    predictor = predictor_for(source, settings, session)
    truncated = []

    def embed(texts: Sequence[str], role: str = "document") -> np.ndarray:
        task = predictor.codec.asked(Options(prompt=role))
        data = task.encode(list(map(task.item, texts)))
        truncated.append(data.truncated)
        return np.concatenate(predictor.run(task, data, context.advance))

    session.log.stage("embedding the documents", len(queries) + len(documents))
    asked, corpus = list(queries.values()), list(documents.values())
    by_vectors = search.by_vectors(embed(asked, "query"), corpus, embed, settings.embedding.similarity)
    if any(truncated):
        session.log.note(f"{sum(truncated):,} texts were truncated to --seq-len {settings.seq_len}.")
    session.log.stage("searching with BM25")
    by_bm25 = search.by_bm25(asked, corpus, settings.language)
    found = [search.named(*each, queries, documents) for each in (by_vectors, by_bm25)]
    ours, bm25, hybrid = (search.per_query(results, judgements) for results in (*found, search.fused(*found)))
    scores, baselines, fused = ({name: statistics.fmean(each[name]) for name in each} for each in (ours, bm25, hybrid))
    by_loss = sorted(zip(ours["ndcg_at_10"], bm25["ndcg_at_10"], queries, strict=True), key=lambda row: row[0] - row[1])
    return Scored(
        task="retrieval",
        examples=len(queries),
        metrics=scores,
        baselines=baselines,
        intervals={name: search.interval(values) for name, values in ours.items()},
        classes={},
        mistakes=[
            {"text": queries[query], "id": query, "expected": round(theirs, 3), "predicted": round(score, 3)}
            for score, theirs, query in by_loss[:_WORST_QUERIES]
            if score < theirs
        ],
        findings=[*session.history.findings.values(), *_below_baseline(scores, baselines, "BM25")],
        references={"hybrid": fused},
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
    scores: dict[str, float], baselines: dict[str, float], rival: str, known: Sequence[Finding] = ()
) -> list[Finding]:
    name, value = next(iter(scores.items()))
    if value > baselines[name] or value == 1:
        return []
    message = f"The model is no better than {rival}: {name} {value:.3f}, against {baselines[name]:.3f}."
    fix = known_cause(known) or "Fine-tune it on data more like this, or start from a larger model."
    return [Finding("below-baseline", "warning", message, fix)]
