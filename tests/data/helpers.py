"""A tokenizer with one token for each byte, so that a test can count tokens and read samples back."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from quantize.config.data import CalibSettings, DataSettings
from quantize.data import Encoder, calibration
from quantize.data.rows import Request
from quantize.data.sampling import sources
from quantize.source.files import locate

TURNS = "{% for m in messages %}<t>{{ m.role }}:{{ m.content }}</t>{% endfor %}"
TEMPLATE = "{{ bos_token }}" + TURNS + "{% if add_generation_prompt %}<t>assistant:{% endif %}"


def byte_encoder(folder, template=TEMPLATE, *, bos=True):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: at for at, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "<t>", "</t>"])
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 256)])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Encoder(folder)


def real_folder(name):
    """File by file: snapshot_download needs a listing of the tree, which a mirror may lack."""
    return locate(name).folder()


def draw(encoder, samples, seq_len, *, batch_size=None, seed=0, **data):
    calib = CalibSettings(samples=samples, seq_len=seq_len, batch_size=batch_size)
    return calibration(DataSettings(**data), calib, encoder, seed=seed)


def texts(samples, encoder, task=None):
    batches = [batch for batch in samples.batches if task in (None, batch.task)]
    return [encoder.tokenizer.decode(row) for batch in batches for row in batch.inputs["input_ids"].tolist()]


def pool(path, *, samples=64, seq_len=256, seed=0, **keys):
    return sources.pools(DataSettings(path=path, **keys), Request("calibration", samples, seq_len, seed))["data"]


def read(path, **keys):
    """Each row as its text, or as `role:text|role:text` with `@` for an image; sorted."""

    def turn(message):
        return message["role"] + ":" + "".join(part.get("text", "@") for part in message["content"])

    return sorted(row.text or "|".join(map(turn, row.messages)) for row in pool(path, **keys).rows)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def jsonl(path, rows):
    return write(path, "".join(json.dumps(row) + "\n" for row in rows))
