"""DeepSeek V4 is released under other names than transformers saves."""

from tests import tiny


def rename(source):
    tiny.edit(source, lambda found: found.update({released_name(key): found.pop(key) for key in list(found)}))


def released_name(name):
    name = name.removeprefix("model.").replace("embed_tokens", "embed")
    return name.replace("hc_head.hc_", "hc_head_").replace(".attn.norm.", ".attn.kv_norm.")
