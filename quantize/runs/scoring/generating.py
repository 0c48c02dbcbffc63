"""`quantize generate`: one prompt, answered by a checkpoint and by its source."""

from functools import partial

from quantize import data
from quantize.config.settings import ScoringSettings
from quantize.data.prompts import typed_prompt
from quantize.errors import QuantizeError
from quantize.evaluation.generation import Speaker
from quantize.evaluation.user_prompts import answer_prompts
from quantize.formats.tokenizers import served_tokens, tokenizer_difference
from quantize.jsonfile import Json
from quantize.records.manifest import names_its_source
from quantize.runs.scoring.subjects import find_source, open_intact, require_same_model, source_warnings
from quantize.runs.workspace.batches import check_prompts
from quantize.runs.workspace.machine import pick_device, require_room_to_hold
from quantize.source.heads import require_next_token_head


def generate(path: str, text: str, settings: ScoringSettings, most: int) -> Json:
    """With no `model` and no manifest to name one, the checkpoint answers alone. Nothing is written."""
    if not text.strip():
        raise QuantizeError('The prompt is empty. Give one: quantize generate DIR "a prompt"')
    checkpoint, manifest = open_intact(path)
    device, quantized = pick_device(settings.device), checkpoint.weights
    has_source = settings.model or (manifest and names_its_source(manifest))
    source = find_source(path, settings, manifest) if has_source else None
    model = source or quantized
    require_next_token_head(model, "`quantize generate`")
    if source:
        require_same_model(source, quantized, path)
        if difference := tokenizer_difference(source.files, quantized.files, settings.trust_remote_code):
            raise QuantizeError(
                f"{source.files.name} and {path} tokenize otherwise: {difference}. Name its own source."
            )
    encoder = data.Encoder(served_tokens(model.files, settings.trust_remote_code))
    prompts = [typed_prompt(text, encoder)]
    check_prompts(model, prompts, most, "tokens")
    require_room_to_hold(model, device, "`quantize generate`")
    load = partial(Speaker, encoder=encoder, device=device, trust_remote_code=settings.trust_remote_code)
    (entry,) = answer_prompts(source, quantized, prompts, encoder, most, load)
    warnings = source_warnings(source, manifest, path) if source else ["Add model=SOURCE for the source's answer too."]
    return entry | {"warnings": warnings}
