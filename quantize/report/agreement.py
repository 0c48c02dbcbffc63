"""Says how far an embedder or a reranker agrees with its source."""

from quantize.records.metrics import Agreement, AgreementScores
from quantize.report.terminal import figure

_RANKINGS = ("pairs in the same order", "same best passage")


def headline(agreement: Agreement) -> str:
    if agreement.kind == "embedder":
        return (
            f"Its embeddings have a mean cosine of {figure(agreement.cosine, '.4f')} with the source's. 1 is no change."
        )
    return f"It orders {figure(agreement.pair_agreement, '.1%')} of pairs of passages as the source does."


def grounds(agreement: Agreement) -> list[str]:
    return [
        f"It picks the source's best of {agreement.passages:,} passages for {figure(agreement.top1_agreement, '.1%')} "
        f"of {agreement.queries:,} queries.",
        "Each query is the opening of one of the passages. That is no benchmark of retrieval, so it gets no grade.",
    ]


def header(agreement: Agreement) -> tuple[str, ...]:
    return ("text", "queries", *(("mean cosine", "lowest cosine") if agreement.kind == "embedder" else ()), *_RANKINGS)


def rows(agreement: Agreement) -> list[list[str]]:
    def cells(row: AgreementScores) -> list[str]:
        cosines = [figure(row.cosine, ".4f"), figure(row.lowest_cosine, ".4f")] if agreement.kind == "embedder" else []
        return [f"{row.queries:,}", *cosines, figure(row.pair_agreement, ".1%"), figure(row.top1_agreement, ".1%")]

    tasks = agreement.tasks if len(agreement.tasks) > 1 else {}
    return [[name, *cells(row)] for name, row in (*tasks.items(), ("all", agreement))]
