"""`prepare`: text to a corpus that any recipe can train on."""

from contextlib import ExitStack
from pathlib import Path

from maskwright import recipes
from maskwright.config.request import Overrides, gather, make_settings
from maskwright.errors import InputError
from maskwright.files import StrPath
from maskwright.health.corpus import audit_findings
from maskwright.results import Prepared
from maskwright.run import output_folder, ranks
from maskwright.run.session import Paths, last_words, listed, session
from maskwright.runtime import launchers
from maskwright.runtime.process_group import ProcessGroup
from maskwright.telemetry.history import History


def prepare(
    text: Paths,
    out: StrPath,
    *,
    tokenizer: StrPath | None = None,
    vocab_size: int | str | None = None,
    lowercase: bool | None = None,
    text_column: str | None = None,
    documents: str | None = None,
    sentences: str | None = None,
    encoding: str | None = None,
    file_format: str | None = None,
    language: str | None = None,
    max_unknown: float | None = None,
    workers: int | None = None,
    valid: StrPath | None = None,
    stall_timeout: str | float | None = None,
    config: StrPath | None = None,
    set: Overrides | None = None,
) -> Prepared:
    """Tokenize text into a corpus, and audit it. Repeating the call reuses what is finished."""
    flags = {name: value for name, value in locals().items() if name not in ("out", "config", "set")}
    request = gather(flags | {"text": listed(text)}, config, set)
    settings = make_settings(
        {"tokenizer": recipes.load(request.get("recipe", "modern")).defaults["tokenizer"]}, request
    )
    launchers.check(None)
    folder, history, world = Path(out).expanduser(), History(), ProcessGroup(launchers.detect())
    with session(history) as log, ExitStack() as stack:
        log.stage("looking for the text")
        from maskwright.data.corpus import build, store
        from maskwright.planning import corpora

        if not settings.text or corpora.prepared_folder(settings.text):
            raise InputError("bad-input", "`prepare` needs text, and not a prepared corpus.", "Name the text files.")
        corpora.check_inputs(settings)
        stack.enter_context(output_folder.created(folder))
        if world.is_main:
            stack.enter_context(output_folder.locked(folder))
            if not (store.is_corpus(folder) or (folder / build.SCRATCH).exists()):
                output_folder.refuse_to_overwrite(
                    folder, [store.INDEX, "tokenizer.json", "train.tokens", "valid.tokens"]
                )
        stack.enter_context(ranks.as_rank(world, request, folder, None, log, last_words[-1]))
        corpus = corpora.obtain(settings, corpora.given_vocabulary(settings, log), folder, log, world, replaces=False)
        audit = corpus.index["audit"]
        for finding in audit_findings(audit):
            log.emit(finding)
    findings = list(history.findings.values())
    return Prepared(str(folder), audit["documents"], audit["tokens"], audit["unknown_rate"], audit, findings)
