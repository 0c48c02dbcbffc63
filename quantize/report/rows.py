"""Results as flat rows, which pandas takes as they are."""

from quantize.jsonfile import Json
from quantize.records.metrics import Metrics


def of_scores(metrics: Metrics) -> list[Json]:
    """Return a row for each task of the latest scoring."""
    if not (scoring := metrics.eval):
        return []
    rows = [{"task": name, **scores.as_json()} for name, scores in (scoring.agreement or scoring.scores).tasks.items()]
    if scoring.images is None:
        return rows
    drawn = scoring.data.as_json()["tasks"]
    return [row | {"images": scoring.images and drawn[row["task"]]["images"]} for row in rows]


def of_checkpoints(result: Json) -> list[Json]:
    """Return a row for each checkpoint that `score_together` scored. All but the first say if the first is closer."""
    pairs = {pair["theirs"]: pair for pair in result["pairs"]}
    rows = []
    for entry in result["checkpoints"]:
        row = {"checkpoint": entry["name"], "format": entry["format"], "size_bytes": entry["size_bytes"]}
        row |= {key: value for key, value in entry["scores"].items() if key not in ("tasks", "positions")}
        pair = pairs.get(entry["name"], {})
        rows.append(row | {"first_is_closer": pair.get("verdict"), "tokens_needed": pair.get("tokens_needed")})
    return rows
