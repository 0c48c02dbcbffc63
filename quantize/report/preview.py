"""The output of `quantize data`."""

from quantize.data.roles import Role
from quantize.jsonfile import Json
from quantize.report.terminal import one_line, print_notes, quoted_lines, say, table

_EXPERT_VERDICTS = {
    "no": "Too few: some experts are sure to get under {wanted} tokens. Aim for {advised:,} tokens or more.",
    "doubtful": "Doubtful: routers are uneven, so some may get under {wanted}. Aim for {advised:,} tokens or more.",
    "likely": "Likely enough: one with a tenth of that share still gets {wanted}. A run counts what each really got.",
}


def print_preview(preview: Json) -> None:
    for sample in preview["shown"]:
        say(one_line(f"A sample of task {sample['task']}, {sample['tokens']:,} tokens"))
        for part in sample["parts"]:
            text = f"({part['tokens']:,} tokens)" if part["role"] == "image" else part["text"]
            say(*quoted_lines(part["role"], one_line(text) if part["role"] == "template" else text))
        say("")
    asked, tasks = preview["requested"], preview["tasks"]
    drawn = f"{preview['model']} would see {preview['tokens']:,} tokens in {preview['samples']:,} samples"
    say(one_line(f"{drawn} ({asked['samples']:,} x {asked['seq_len']:,} were asked for)."), "")
    rows = []
    for name, task in tasks.items():
        counts = task["rows"]["read"], task["rows"]["used"], task["samples"], *task["tokens"].values()
        rows.append((name, *(f"{count:,}" for count in counts)))
    table(("task", "rows read", "rows used", "samples", "tokens used", "tokens cut off", "tokens dropped"), rows)
    roles = [role.name.lower() for role in Role if any(role.name.lower() in task["roles"] for task in tasks.values())]
    say("")
    rows = [(name, *(f"{task['roles'].get(role, 0):,}" for role in roles)) for name, task in tasks.items()]
    table(("tokens by role", *roles), rows)
    if read := [(name, task["source"]["columns"]) for name, task in tasks.items() if task["source"].get("columns")]:
        say("", *(one_line(f"Columns   {name}: {', '.join(columns)}") for name, columns in read))
    if preview["experts"]:
        say("", *_experts(preview["experts"]))
    print_notes(map(one_line, preview["warnings"]))


def _experts(experts: Json) -> list[str]:
    count = f"Experts   {experts['in_a_layer']:,} in a layer"
    if experts["enough"] == "unknown":
        return [f"{count}. config.json does not say how many a token goes to, so only a run can tell what each gets."]
    verdict = _EXPERT_VERDICTS[experts["enough"]].format(
        wanted=experts["tokens_wanted_by_each"], advised=experts["tokens_advised"]
    )
    share = (
        f"{experts['for_each_token']} for each token: {experts['tokens_for_each']:,.0f} tokens each if routed evenly."
    )
    return [f"{count}, {share}", f"{'':10}{verdict}"]
