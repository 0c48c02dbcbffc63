"""Tells a language model from a decoder that was trained to embed or to classify.

Such a decoder often ties its word embeddings, so transformers would build a next-token head that was never trained.
"""

from quantize.config.settings import EvalSettings
from quantize.errors import QuantizeError
from quantize.source.files import Files
from quantize.source.side_files import SENTENCE_MODULES, sentence_modules
from quantize.source.weights import Weights

NOT_SCORED = "It is not scored, since it does not predict the next token"
TOKEN_SCORER = "LogitScore"  # the module of sentence-transformers that makes a language model a reranker
RANKS_BY_TOKENS = f"its {SENTENCE_MODULES} makes it a reranker"
STATED_POOLING = "gguf_pooling"  # in the config that stands for the keys of a GGUF model that pools
_CLASSIFIERS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForRewardModel")


def sentence_kinds(files: Files) -> list[tuple[str, str]]:
    """Return the class and the folder of each of sentence-transformers' modules."""
    modules = sentence_modules(files.sizes, files.path)
    return [(str(module["type"]).rpartition(".")[2], str(module["path"])) for module in modules]


def other_purpose(weights: Weights) -> str | None:
    """Say what the model does in place of predicting the next token, or return None for a language model."""
    files = weights.files
    if SENTENCE_MODULES in files.sizes and b"Pooling" in files.path(SENTENCE_MODULES).read_bytes():
        return f"its {SENTENCE_MODULES} pools its hidden states into embeddings"
    if TOKEN_SCORER in dict(sentence_kinds(files)):
        return RANKS_BY_TOKENS
    if STATED_POOLING in weights.config:
        return "its GGUF keys pool its hidden states"
    declared = str(next(iter(weights.config.get("architectures") or ()), ""))
    has_head = any(matrix.role == "lm_head" and not matrix.tied for matrix in weights.matrices.values())
    is_bare = declared.endswith("Model") and "LMHead" not in declared and "auto_map" not in weights.config
    return f"it is a {declared}" if declared.endswith(_CLASSIFIERS) or (is_bare and not has_head) else None


def require_next_token_head(weights: Weights, wanted: str) -> None:
    """Refuse what is `wanted`, such as a score, of a model that does not predict the next token."""
    if purpose := other_purpose(weights):
        raise QuantizeError(
            f"{wanted} needs a model that predicts the next token, and {weights.files.name} does not: {purpose}."
        )


def refuse_next_token_scores(options: EvalSettings, weights: Weights) -> None:
    """Refuse the keys of `eval` that only a language model can meet, if this is none."""
    for key in ("max_kl", "prompts", "tasks"):
        if getattr(options, key):
            require_next_token_head(weights, f"eval.{key}")
