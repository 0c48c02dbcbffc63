"""Chooses the tokens of the scoring text that count."""

from collections import Counter, defaultdict
from dataclasses import replace

from quantize.data.roles import Role
from quantize.data.sampling.samples import Samples
from quantize.errors import QuantizeError

_FEW_ANSWERS = 0.2
_REMEDY = "Give conversations with their answers, or raise eval.seq_len to reach past long prompts."


def choose_tokens(samples: Samples, choice: str) -> Samples:
    """Return `samples` with `counted` set as eval.tokens asks. Prompts stay in them, as their answers' context."""
    if choice == "all":
        return samples
    tallies: dict[str, Counter[int]] = defaultdict(Counter)
    for batch in samples.batches:
        tallies[batch.task].update([] if batch.roles is None else batch.roles[:, 1:].flatten().tolist())
    if choice == "assistant":
        if not any(tally[Role.ASSISTANT] for tally in tallies.values()):
            raise QuantizeError(f"eval.tokens=assistant, but the scoring samples hold no assistant's token. {_REMEDY}")
        return replace(samples, counted=dict.fromkeys(tallies, (Role.ASSISTANT,)))
    counted, warnings = {}, []
    for task, tally in tallies.items():
        if "builtin" in samples.record["tasks"][task]["source"]:
            continue  # Its scores are compared across releases.
        if answers := tally[Role.ASSISTANT]:
            counted[task] = (Role.ASSISTANT, Role.TEXT) if tally[Role.TEXT] else (Role.ASSISTANT,)
            if answers + tally[Role.TEXT] < _FEW_ANSWERS * tally.total():
                warnings.append(
                    f"Task {task}: only {answers:,} of {tally.total():,} tokens are the assistant's, and are scored. "
                    "Raise eval.seq_len or eval.samples."
                )
        elif tally[Role.USER] or tally[Role.SYSTEM]:
            warnings.append(f"Task {task}: its samples hold no assistant's token, so all were scored. {_REMEDY}")
    return replace(samples, counted=counted, warnings=(*samples.warnings, *warnings))


def scored_tokens(samples: Samples) -> dict[str, str]:
    """Return what was scored in each task: "all", "assistant", or "assistant+text" if it also has documents."""
    names = {task: "+".join(role.name.lower() for role in roles) for task, roles in samples.counted.items()}
    return {batch.task: names.get(batch.task, "all") for batch in samples.batches}
