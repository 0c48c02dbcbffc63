"""A model's tokenizer, chat template and image processor."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from quantize.config.text import read_text
from quantize.data.rows import Message
from quantize.data.template import Template
from quantize.errors import QuantizeError
from quantize.jsonfile import parse_json, read_json

_VIDEOS = "video_processor"


class Encoder:
    """Turns text and conversations into the tokens of the model in `folder`."""

    def __init__(self, folder: Path, *, trust_remote_code: bool = False) -> None:
        self._folder = Path(folder)
        self._trust_remote_code = trust_remote_code
        self.tokenizer = self._load(lambda library: library.AutoTokenizer, "tokenizer")
        # With no vocabulary file, transformers builds a tokenizer of special tokens alone.
        if not set(self.encode("The 3 cats.")) - set(self.tokenizer.all_special_ids):
            raise QuantizeError(f"{folder} has no usable tokenizer. Copy the model's tokenizer files into it.")
        self.template = Template(self.tokenizer, self.tokenizer.chat_template or self._processor_template())

    @property
    def has_template(self) -> bool:
        return bool(self.template.source)

    def prompt(self, messages: Sequence[Message], tools: Sequence[Any] = ()) -> list[int]:
        """The tokens after which the model writes the assistant's next turn, with thinking switched off."""
        text, _ = self.template.render(messages, tools=tools, generation=True)
        tokens = self.encode(text)
        return tokens if self.has_template else [*self.bos, *tokens]

    def encode(self, text: str) -> list[int]:
        """The tokens of `text`, with none added."""
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def encode_roles(self, text: str, roles: bytes) -> tuple[list[int], bytes]:
        """As `encode`, with each token's role: that of its last character, since a token may begin with a space."""
        if getattr(self.tokenizer, "is_fast", False):
            found = self.tokenizer(text, add_special_tokens=False, verbose=False, return_offsets_mapping=True)
            lasts = (min(max(start, end - 1), len(roles) - 1) for start, end in found["offset_mapping"])
            return found["input_ids"], bytes(roles[at] for at in lasts)
        tokens, own, end = self.encode(text), b"", 0
        for role, run in groupby(roles):
            end += len(list(run))
            own += bytes([role]) * (len(self.encode(text[:end])) - len(own))
        return tokens, own[: len(tokens)]

    def spelling(self, tokens: Sequence[int]) -> str:
        """The text of `tokens`, special ones included."""
        return self.tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def words(self, tokens: Sequence[int]) -> str:
        """The text of `tokens` without the special ones."""
        return self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()

    @cached_property
    def bos(self) -> tuple[int, ...]:
        """The tokens that the tokenizer puts before plain text: none, a BOS, or a longer prefix such as GLM's."""
        bare, dressed = self.encode("a"), self.tokenizer("a")["input_ids"]
        return tuple(dressed[: dressed.index(bare[0])]) if bare and bare[0] in dressed else ()

    @cached_property
    def processor(self) -> Any:
        """The model's processor, loaded when the first image is met."""
        processor = self._load(self._processor_class, "image processor")
        if getattr(processor, "image_processor", None) is None:
            raise QuantizeError(
                "The data has images, but the model has no image processor. "
                "Use a vision-language model, or data with text alone."
            )
        return processor

    @cached_property
    def image_template(self) -> Template:
        source = getattr(self.processor, "chat_template", None) or self.template.source
        return Template(self.tokenizer, source, str(getattr(self.processor, "image_token", "")))

    def _processor_template(self) -> str | None:
        """Some vision-language models keep their only template in a file that the tokenizer does not read."""
        path = self._folder / "chat_template.json"
        try:
            return parse_json(read_text(path))["chat_template"] if path.is_file() else None
        except (ValueError, KeyError, TypeError):
            raise QuantizeError(f"{path} holds no chat template. Download the file again, or remove it.") from None

    def _processor_class(self, transformers: Any) -> Any:
        """One for videos needs torchvision, and is never used here."""
        config = read_json(path) if (path := self._folder / "config.json").is_file() else {}
        name = str(config.get("model_type"))
        if "auto_map" not in config and name in transformers.CONFIG_MAPPING:
            kind = transformers.PROCESSOR_MAPPING.get(transformers.CONFIG_MAPPING[name], None)
            if hasattr(kind, "get_attributes") and _VIDEOS in kind.get_attributes():
                return _without_videos(kind)
        return transformers.AutoProcessor

    def _load(self, loader: Callable[[Any], Any], what: str) -> Any:
        import transformers

        try:
            return loader(transformers).from_pretrained(
                self._folder, trust_remote_code=self._trust_remote_code, local_files_only=True
            )
        except Exception as error:  # tokenizers raises plain Exception for a damaged file.
            reason = " ".join(str(error).split())[:400]
            if "trust_remote_code" in str(error):
                remedy = "It needs the model's own code: read that code, then pass trust_remote_code=true."
            elif isinstance(error, ImportError):
                remedy = "Install the package that it needs."
            else:
                remedy = f"Check that the folder holds the model's {what} files."
            raise QuantizeError(f"Cannot load the {what} in {self._folder} ({reason}). {remedy}") from error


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
