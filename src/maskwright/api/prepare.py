"""`prepare`: text to a corpus that any recipe can train on."""

from contextlib import ExitStack
from typing import Any

from maskwright import recipes
from maskwright.api.in_memory import InMemory, as_files
from maskwright.api.inputs import Paths, keywords_of, path_list
from maskwright.config.catalogue import SETTINGS
from maskwright.config.request import Overrides, Request, gather, make_settings
from maskwright.errors import InputError
from maskwright.health.corpus import audit_findings
from maskwright.results import Prepared
from maskwright.run.session import as_rank, open_session
from maskwright.runtime import launchers
from maskwright.runtime.context import RankContext
from maskwright.runtime.process_group import ProcessGroup
from maskwright.storage import output_folder
from maskwright.storage.buckets import outputs
from maskwright.storage.files import StrPath


@keywords_of("prepare")
def prepare(
    text: Paths | InMemory,
    out: StrPath,
    *,
    valid: StrPath | InMemory | None = None,
    config: StrPath | None = None,
    set: Overrides | None = None,
    **settings: Any,
) -> Prepared:
    """Tokenize text into a corpus, and audit it. Repeating the call reuses what is finished."""
    # A config file may be a whole run's, but what is typed must be meant for this command.
    if idle := [key for key in gather({}, None, set) if "prepare" not in SETTINGS[key].use.commands]:
        raise InputError("bad-setting", f"--set {idle[0]} cannot apply: it is for training.", "Drop it.")
    destination = outputs.destination(out)
    with as_files(text, valid, destination.folder) as (text, valid):
        return _prepare(gather(settings | {"text": path_list(text), "valid": valid}, config, set), destination)


def _prepare(given: Request, destination: outputs.Destination) -> Prepared:
    folder = destination.folder
    recipe = recipes.load(given.get("recipe", "modern"))
    settings = make_settings({"tokenizer": recipe.defaults["tokenizer"]}, given)
    launchers.check(None)
    with open_session() as session, ExitStack() as stack:
        context = RankContext(ProcessGroup(launchers.detect()), session.log, session.stop)
        context.stage("looking for the text")
        from maskwright.data.corpus import store
        from maskwright.planning import corpora

        corpora.check_inputs(settings, session.log, session.stop)
        if not settings.text or corpora.prepared_folder(settings.text):
            raise InputError("bad-input", "`prepare` needs text, and not a prepared corpus.", "Name the text files.")
        stack.enter_context(output_folder.created(folder))
        if context.world.is_main:
            stack.enter_context(output_folder.OutputFolder(folder, "corpus").locked())
        complete_upload = stack.enter_context(outputs.mirrored(destination, store.FILES, context))
        stack.enter_context(as_rank(context, None, given, folder, session.on_fatal))
        vocabulary = corpora.given_vocabulary(settings, session.log)
        may_choose = not given.get("tokenizer")
        corpus = corpora.obtain(settings, vocabulary, folder, context, replaces=False, may_choose=may_choose)
        audit = corpus.index["audit"]
        if context.world.is_main:
            store.verify(folder, context.advance)
        complete_upload()
        for finding in audit_findings(audit):
            session.log.emit(finding)
    findings = list(session.history.findings.values())
    return Prepared(str(destination), audit["documents"], audit["tokens"], audit["unknown_rate"], audit, findings)
