"""`quantize generate`: one prompt, answered by a checkpoint and by its source."""

from functools import partial

from calibrators.products import products_of
from quantize import data
from quantize.config.settings import ScoringSettings
from quantize.data.prompts import typed_prompt
from quantize.errors import QuantizeError
from quantize.evaluation.generation import TextGenerator
from quantize.evaluation.user_prompts import answer_prompts
from quantize.formats.tokenizers import served_tokens
from quantize.jsonfile import Json
from quantize.records.integrity import open_intact
from quantize.records.public import PRIVATE
from quantize.runs.scoring.subjects import find_source, require_same_model, source_warnings
from quantize.runs.workspace.batches import check_prompts
from quantize.runs.workspace.machine import has_room_to_decode, pick_device, require_memory_for
from quantize.source.heads import require_next_token_head


@products_of()
def generate(path: str, text: str, settings: ScoringSettings, max_tokens: int) -> Json:
    """Return both answers, or the checkpoint's alone if nothing names its source. Nothing is written."""
    if not text.strip():
        raise QuantizeError('The prompt is empty. Give one: quantize generate DIR "a prompt"')
    checkpoint, manifest = open_intact(path)
    device, quantized = pick_device(settings.device), checkpoint.weights
    is_named = manifest and PRIVATE not in (manifest.source.model, manifest.settings.base_model)
    source = find_source(path, settings, manifest) if settings.model or is_named else None
    model = source or quantized
    require_next_token_head(model, "`quantize generate`")
    if source:
        require_same_model(source, quantized, path, settings.trust_remote_code)
    encoder = data.Encoder(served_tokens(model.files, settings.trust_remote_code))
    prompts = [typed_prompt(text, encoder)]
    check_prompts(model, prompts, max_tokens, "tokens")
    require_memory_for(model, device, "`quantize generate`")
    trust, has_room = settings.trust_remote_code, has_room_to_decode(model, device)
    load = partial(TextGenerator, encoder=encoder, device=device, trust_remote_code=trust, has_room=has_room)
    (entry,) = answer_prompts(source, quantized, prompts, encoder, max_tokens, load)
    warnings = source_warnings(source, manifest, path) if source else ["Add model=SOURCE for the source's answer too."]
    return entry | {"warnings": warnings}
