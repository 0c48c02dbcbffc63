"""A model's tokenizer, chat template and image processor."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from quantize.data.chat.template import Template
from quantize.data.rows import Message
from quantize.errors import QuantizeError
from quantize.tokens import ModelTokens, read_tokens
from quantize.tokens.loading import loading, read_settings
from quantize.tokens.model_tokens import named_templates

_VIDEOS = "video_processor"


class Encoder:
    """Turns text and conversations into the tokens of a model. For images, `model` must be its folder."""

    def __init__(self, model: Path | ModelTokens, *, trust_remote_code: bool = False) -> None:
        self._model = model
        self._trust_remote_code = trust_remote_code
        self._tokens = model if isinstance(model, ModelTokens) else read_tokens(self._folder, trust_remote_code)
        self.tokenizer = self._tokens.tokenizer
        self.stop_ids = self._tokens.stop_ids
        self.template = Template(self.tokenizer, self._tokens.templates)

    @property
    def _folder(self) -> Path:
        assert not isinstance(self._model, ModelTokens)
        return Path(self._model)

    def prompt(self, messages: Sequence[Message], tools: Sequence[Any] = ()) -> list[int]:
        """Return the tokens after which the model writes the assistant's next turn, with thinking switched off."""
        text, _ = self.template.render(messages, tools=tools, generation=True)
        tokens = self.encode(text)
        return tokens if self.template.for_tools(tools).source else [*self.bos, *tokens]

    def encode(self, text: str) -> list[int]:
        """Return the tokens of `text`, with none added."""
        return self._tokens.encode(text)

    def encode_roles(self, text: str, roles: bytes) -> tuple[list[int], bytes]:
        """Return the tokens of `text`, and the role of each one's last character: it may begin with a space."""
        if getattr(self.tokenizer, "is_fast", False):
            encoded = self.tokenizer(text, add_special_tokens=False, verbose=False, return_offsets_mapping=True)
            lasts = (min(max(start, end - 1), len(roles) - 1) for start, end in encoded["offset_mapping"])
            return encoded["input_ids"], bytes(roles[at] for at in lasts)
        tokens, token_roles, end = self.encode(text), b"", 0
        for role, run in groupby(roles):
            end += len(list(run))
            token_roles += bytes([role]) * (len(self.encode(text[:end])) - len(token_roles))
        return tokens, token_roles[: len(tokens)]

    def spelling(self, tokens: Sequence[int]) -> str:
        """Return the text of `tokens`, special ones included."""
        return self.tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def words(self, tokens: Sequence[int]) -> str:
        """Return the text of `tokens` without the special ones."""
        return self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()

    @property
    def bos(self) -> tuple[int, ...]:
        """The tokens that the tokenizer puts before plain text: none, a BOS, or a longer prefix such as GLM's."""
        return self._tokens.frame[0]

    @cached_property
    def processor(self) -> Any:
        """The model's processor, loaded when the first image is met."""
        with loading(self._folder, "image processor"):
            options = {"trust_remote_code": self._trust_remote_code, "local_files_only": True}
            processor = self._processor_class().from_pretrained(self._folder, **options)
        if getattr(processor, "image_processor", None) is None:
            raise QuantizeError(
                "The data has images, but the model has no image processor. "
                "Use a vision-language model, or data with text alone."
            )
        if self._tokens.is_corrected:
            processor.tokenizer = self.tokenizer
        return processor

    @property
    def image_token(self) -> str:
        return str(getattr(self.processor, "image_token", ""))

    @cached_property
    def image_template(self) -> Template:
        templates = named_templates(getattr(self.processor, "chat_template", None), self._folder)
        return Template(self.tokenizer, templates or self._tokens.templates, self.image_token)

    def _processor_class(self) -> Any:
        """Return the processor's class, less its part for videos, which needs torchvision and is never used."""
        import transformers

        config = read_settings(self._folder, "config.json")
        name = str(config.get("model_type"))
        if "auto_map" not in config and name in transformers.CONFIG_MAPPING:
            kind = transformers.PROCESSOR_MAPPING.get(transformers.CONFIG_MAPPING[name], None)
            if hasattr(kind, "get_attributes") and _VIDEOS in kind.get_attributes():
                return _without_videos(kind)
        return transformers.AutoProcessor


def _without_videos(kind: Any) -> Any:
    attributes = kind.get_attributes()

    class Others(kind):
        @classmethod
        def get_attributes(cls) -> list[str]:
            return [name for name in attributes if name != _VIDEOS]

    class ForImages(kind):
        @classmethod
        def _get_arguments_from_pretrained(cls, *args: Any, **kwargs: Any) -> list[Any]:
            parts = Others._get_arguments_from_pretrained(*args, **kwargs)
            parts.insert(attributes.index(_VIDEOS), None)
            return parts

        def check_argument_for_proper_class(self, name: str, part: Any) -> Any:
            return None if name == _VIDEOS else super().check_argument_for_proper_class(name, part)

    return ForImages
