"""The numbers of an event that TensorBoard and the trackers plot."""

from maskwright.telemetry.events import Eval, Step, Usage


def scalars_of(event: Step | Eval | Usage) -> dict[str, float]:
    """Return the event's values by tag."""
    if isinstance(event, Usage):
        return {
            "usage/memory": event.memory,
            "usage/device_memory": event.device_memory,
            "usage/waiting_share": event.waiting_share,
        }
    if isinstance(event, Step):
        scalars = {
            "train/loss": event.loss,
            "train/lr": event.lr,
            "train/grad_norm": event.grad_norm,
            "train/tokens_per_second": event.tokens_per_second,
        }
        if len(event.losses) > 1:
            scalars |= {f"train/loss_{name}": loss for name, loss in event.losses.items()}
        return scalars
    scalars = {"eval/loss": event.loss, "eval/baseline": event.baseline, "eval/accuracy": event.accuracy}
    scalars |= {f"eval/{name}": value for name, value in event.metrics.items()}
    scalars |= {f"eval/loss_{name}": scores["loss"] for name, scores in event.objectives.items()}
    return scalars
