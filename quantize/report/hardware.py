"""A checkpoint on its hardware, and advice on which to make."""

from pathlib import PurePath

from quantize.jsonfile import Json
from quantize.report.facts import IMATRIX_TIP
from quantize.report.terminal import duration, figure, say, size, table
from quantize.serving.kernels import WORDS


def machine(hardware: Json) -> str:
    return f"{hardware['count']} x {hardware['name']} ({hardware['memory_bytes'] / 1e9:,.0f} GB)"


def print_fit(fit: Json) -> None:
    verdict = "fits" if fit["fits"] else "DOES NOT FIT"
    more = (
        f", with room for {fit['sequences']:,} such sequence{'s' * (fit['sequences'] != 1)}" if fit["sequences"] else ""
    )
    prompt = f" ({size(fit['prompt_bytes'])} more to read a prompt)" if fit.get("prompt_bytes") else ""
    say(
        "",
        f"On {machine(fit)}",
        *(f"  {scheme:18} {WORDS[how]}" for scheme, how in fit["kernels"].items()),
        f"  {'memory':18} {verdict}: {size(fit['weight_bytes'])} of weights and {size(fit['cache_bytes'])} of cache "
        f"for {fit['context']:,} tokens{prompt}, in {size(fit['usable_bytes'])} usable{more}",
    )


def print_advice(advice: Json) -> None:
    rows = advice["recipes"]
    say(
        f"{advice['model']} on {machine(advice['hardware'])}: {size(advice['usable_bytes'])} usable, "
        f"sequences of {advice['context']:,} tokens",
        f"In 16 bits it is {size(advice['source_bytes'])}, and {'fits' if advice['source_fits'] else 'does not fit'}.",
        "",
    )
    if not rows:
        say("No shipped recipe fits. More GPUs or a shorter context= may; the reasons:")
        say(*(f"  {name}: {why}" for name, why in advice["passed_over"].items()))
        return
    header = ("recipe", "kernels", "needs data", "size", "room for cache", "sequences", "time here", "benchmark KL")
    table(header, map(_cells, rows), left=3)
    say("", f"Best first. {advice['order']}", "", *(row["command"] for row in rows))
    say(*["", f"Tip: nvfp4_moe {IMATRIX_TIP}"] * any(row["recipe"] == "nvfp4_moe" for row in rows))
    doubts = dict.fromkeys(why for row in rows for why in row["doubts"])
    say(*["", *(f"Note: whether vLLM serves all of these is unknown: {why}" for why in doubts)] if doubts else [])


def _cells(row: Json) -> tuple[str, ...]:
    fit = row["fit"]
    kl = f"{row['kl']:.3f} on {PurePath(row['kl_measured_on']).name}" if row["kl"] is not None else "spends the memory"
    return (
        *(row["recipe"], WORDS[fit["support"]], "yes" if row["needs_data"] else "no"),
        *(
            size(fit["weight_bytes"]),
            size(fit["room_bytes"]),
            figure(fit["sequences"], ","),
            duration(row["seconds"]),
            kl,
        ),
    )
