"""Whether a checkpoint and the source that it is scored against belong together."""

from quantize.errors import QuantizeError, some
from quantize.evaluation.lineage import foreign_tensors
from quantize.formats.tokenizers import tokenizer_difference
from quantize.module_names import condense
from quantize.source.weights import Weights


def require_same_tokens(source: Weights, checkpoint: Weights, name: str, trust_remote_code: bool) -> None:
    """Both are scored on the source's token ids, which says nothing of a checkpoint that is served with others."""
    if difference := tokenizer_difference(source.files, checkpoint.files, trust_remote_code):
        raise QuantizeError(
            f"{source.files.name} and {name} do not tokenize alike: {difference}. Name its own source, "
            "or give it the source's tokenizer."
        )


def other_model_warning(source: Weights, checkpoint: Weights, name: str) -> str | None:
    """Say so if the checkpoint's unquantized tensors show that it was made from other weights than the source's."""
    if not (tensors := foreign_tensors(source, checkpoint)):
        return None
    return (
        f"{name} is another model: its unquantized {some(condense(tensors), 3)} differ from those of "
        f"{source.files.name}. Its KL measures that difference too, and not quantization alone."
    )
