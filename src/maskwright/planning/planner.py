"""Makes a run's plan, once, from its request, its data, the hardware and any checkpoint."""

from maskwright.config import consistency
from maskwright.config.request import resumed
from maskwright.errors import InputError
from maskwright.planning import finetune, pretrain
from maskwright.planning.distill import plan as distill
from maskwright.planning.plan import RunPlan
from maskwright.planning.request import RunRequest
from maskwright.runtime.context import RunContext
from maskwright.storage.checkpoint_format import Checkpoint


def make_plan(request: RunRequest, checkpoint: Checkpoint | None, context: RunContext) -> RunPlan:
    plan = _resumed_plan(request, checkpoint, context) if checkpoint else _new_plan(request, context)
    consistency.check(plan.settings)
    fingerprint = plan.audit["fingerprint"]
    context.world.require_same_data(fingerprint)
    if checkpoint and fingerprint != checkpoint.metadata.data_fingerprint:
        stored = checkpoint.metadata
        names = ", ".join(stored.settings.text)
        if stored.train_fingerprint and stored.train_fingerprint == plan.audit["train_fingerprint"]:
            valid = stored.settings.valid
            message = f"{request.destination} was scored on other validation examples ({valid}, as it was then)."
            raise InputError("changed-corpus", message, "Restore that --valid file, or give another --out.")
        if stored.settings.task and not stored.train_fingerprint:
            names += f" or {stored.settings.valid}"
        raise InputError(
            "changed-corpus",
            f"{request.destination} was trained on other data ({names}, as it was then).",
            f"Restore it; or, to go on with new text, use --from {request.destination} and another --out.",
        )
    return plan


def _new_plan(request: RunRequest, context: RunContext) -> RunPlan:
    planners = {"pretrain": pretrain.new_plan, "finetune": finetune.new_plan, "distill": distill.new_plan}
    return planners[request.command](request, context)


def _resumed_plan(request: RunRequest, checkpoint: Checkpoint, context: RunContext) -> RunPlan:
    stored = checkpoint.metadata.settings
    if request.command != stored.command:
        message = f"{request.destination} holds a run that `{request.command}` did not start."
        raise InputError("output-exists", message, "Give another --out.")
    settings = resumed(stored, request.given, str(request.destination))
    if request.command == "finetune":
        return finetune.resumed_plan(settings, checkpoint, context)
    if request.command == "distill":
        return distill.resumed_plan(request, settings, checkpoint, context)
    return pretrain.resumed_plan(request, settings, checkpoint, context)
