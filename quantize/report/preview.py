"""The output of `quantize data`."""

from quantize.data.roles import Role
from quantize.jsonfile import Json
from quantize.report.summary import print_notes
from quantize.report.terminal import one_line, quoted_lines, say, table

_REACH = {
    "no": "Too few: some experts are sure to get under {wanted} tokens. Aim for {advised:,} tokens or more.",
    "doubtful": "Doubtful: routers are uneven, so some may get under {wanted}. Aim for {advised:,} tokens or more.",
    "likely": "Likely enough: one with a tenth of that share still gets {wanted}. A run counts what each really got.",
}


def print_preview(found: Json) -> None:
    for sample in found["shown"]:
        say(one_line(f"A sample of task {sample['task']}, {sample['tokens']:,} tokens"))
        for part in sample["parts"]:
            text = f"({part['tokens']:,} tokens)" if part["role"] == "image" else part["text"]
            say(*quoted_lines(part["role"], one_line(text) if part["role"] == "template" else text))
        say("")
    asked, tasks = found["requested"], found["tasks"]
    say(
        one_line(
            f"{found['model']} would see {found['tokens']:,} tokens in {found['samples']:,} samples "
            f"({asked['samples']:,} x {asked['seq_len']:,} were asked for)."
        ),
        "",
    )
    table(
        ("task", "rows read", "rows used", "samples", "tokens", "cut", "dropped"),
        (
            (
                name,
                *(
                    f"{n:,}"
                    for n in (task["rows"]["read"], task["rows"]["used"], task["samples"], *task["tokens"].values())
                ),
            )
            for name, task in tasks.items()
        ),
    )
    roles = [role.name.lower() for role in Role if any(role.name.lower() in task["roles"] for task in tasks.values())]
    say("")
    table(
        ("tokens by role", *roles),
        ((name, *(f"{task['roles'].get(role, 0):,}" for role in roles)) for name, task in tasks.items()),
    )
    read = [(name, task["source"]["columns"]) for name, task in tasks.items() if task["source"].get("columns")]
    say(*[""] * bool(read), *(one_line(f"Columns   {name}: {', '.join(columns)}") for name, columns in read))
    if found["experts"]:
        say("", *_experts(found["experts"]))
    print_notes(map(one_line, found["warnings"]))


def _experts(reach: Json) -> list[str]:
    count = f"Experts   {reach['in_a_layer']:,} in a layer"
    if reach["enough"] == "unknown":
        return [f"{count}. config.json does not say how many a token goes to, so only a run can tell what each gets."]
    verdict = _REACH[reach["enough"]].format(wanted=reach["tokens_wanted_by_each"], advised=reach["tokens_advised"])
    share = f"{reach['for_each_token']} for each token: {reach['tokens_for_each']:,.0f} tokens each if routed evenly."
    return [f"{count}, {share}", f"{'':10}{verdict}"]
