"""The files that a checkpoint needs beside its weights and config.json: those that a loader opens, and licences."""

import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path, PurePosixPath

from quantize.errors import QuantizeError
from quantize.jsonfile import parse_json, read_json
from quantize.source.stored_templates import is_template_file

TOKENIZER_SETTINGS = ("tokenizer_config.json", "added_tokens.json", "special_tokens_map.json")
_OTHER_SETTINGS = (
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
_VOCABULARY = re.compile(
    r"tokenizer(\.\d+)*\.json|tokenizer\.model(\.v\d\w*)?|tekken\.json|merges\.txt"
    r"|(spiece|spm|spm_char|sentencepiece|sentencepiece\.bpe|tiktoken)\.model"
)
# A user's own files may have these names too, and loaders do without them where there is a tokenizer.json.
_OLDER_VOCABULARY = ("vocab.json", "vocab.txt", "dict.txt", "bpe.codes", "emoji.json", "prophetnet.tokenizer")
_VOCABULARY_SUFFIXES = (".model", ".tiktoken", ".spm", ".bpe", ".vocab", ".txt", ".json", ".jsonl")
_NO_VOCABULARY = ("config.json", "index.json")
SENTENCE_MODULES = "modules.json"
_SENTENCE_SETTINGS = (SENTENCE_MODULES, "config_sentence_transformers.json", "sentence_bert_config.json")
_MODULE_FILE = re.compile(r"(\w+_)?config\.json|model\.safetensors|pytorch_model\.bin")
_RELATIVE_IMPORT = re.compile(r"from \. import (\([^)]*\)|.*)|(?:from|import) \.(\w+)")

_DOCUMENT = r"(\.(txt|md|rst|pdf|html|docx))?"
_SUBJECTS = "model|weights|code|data|tokenizer|base|adapter|agreement|lesser|apache|mit|bsd|[al]?gpl|third[-_]?party"
_USUAL_LICENCE_NAME = re.compile(
    rf"(({_SUBJECTS})[-_ ])*(licen[cs]e|copying|notice|(acceptable_)?use_policy)"
    rf"([-_. ]({_SUBJECTS}|v?\d\b))*{_DOCUMENT}",
    re.IGNORECASE,
)
_LICENCE_NAME = re.compile(rf"[^/.]*(licen[cs]e|copying|notice|use_policy)[^/.]*(\.\d)*{_DOCUMENT}", re.IGNORECASE)
_NAMED_AFTER_OWNER = re.compile(r"(BASE_)?LICEN[CS]E\.\w+")
_LEGAL_WORDS = (b"copyright", b"warrant", b"liab", b"redistribut", b"hereby", b"licensor", b"licensed under")
_BYTES_READ = 2**16

Locate = Callable[[str], Path]


def is_tokenizer_file(file: str) -> bool:
    return file in (*TOKENIZER_SETTINGS, *_OLDER_VOCABULARY) or bool(_VOCABULARY.fullmatch(file))


def is_side_file(file: str) -> bool:
    """Return whether the name alone shows a file of the tokenizer, template, processor, generation or licence."""
    is_licence = bool(_USUAL_LICENCE_NAME.fullmatch(file))
    return is_tokenizer_file(file) or is_template_file(file) or file in _OTHER_SETTINGS or is_licence


def side_files(files: Collection[str], path: Locate) -> list[str]:
    """Pick the side files from a folder's `files`. `path` gives the place where one can be read."""
    chosen = {file for file in files if file in (*TOKENIZER_SETTINGS, *_OTHER_SETTINGS) or is_template_file(file)}
    chosen |= {file for file in files if is_licence_file(file, path)}
    modules = sentence_modules(files, path)
    chosen |= set(_sentence_files(files, modules))
    code = _code(files, path, [file for file in ("config.json", *chosen) if file.endswith("config.json")], modules)
    return sorted({*chosen, *code, *vocabulary_files(files), *_opened_by(code, files, path)})


def vocabulary_files(files: Collection[str]) -> list[str]:
    """Return the files from which transformers would take the tokens."""
    chosen = [file for file in files if _VOCABULARY.fullmatch(file)]
    if "tokenizer.json" not in files:
        chosen += [file for file in _OLDER_VOCABULARY if file in files]
    elif "merges.txt" in files and "vocab.json" in files:
        chosen.append("vocab.json")
    if chosen or "tokenizer_config.json" not in files:
        return chosen
    return [file for file in files if file.endswith((".model", ".tiktoken")) and "/" not in file]


def sentence_modules(files: Collection[str], path: Locate) -> list[dict[str, object]]:
    """Return the entries of sentence-transformers' modules.json, or none if that file holds something else."""
    if SENTENCE_MODULES not in files:
        return []
    try:
        modules = parse_json(path(SENTENCE_MODULES).read_bytes())
    except ValueError as error:
        raise QuantizeError(
            f"{path(SENTENCE_MODULES)} is not valid JSON ({error}). Restore the file from its origin."
        ) from error
    entries = modules if isinstance(modules, list) else []
    return [entry for entry in entries if isinstance(entry, dict) and {"path", "type"} <= entry.keys()]


def _sentence_files(files: Collection[str], modules: list[dict[str, object]]) -> Iterator[str]:
    """Yield the settings of sentence-transformers, and the config and weights of each module after the model."""
    if not modules:
        return
    yield from (file for file in _SENTENCE_SETTINGS if file in files)
    folders = {PurePosixPath(str(module["path"])) for module in modules} - {PurePosixPath()}
    for file in map(PurePosixPath, files):
        is_pickled_copy = file.suffix == ".bin" and str(file.with_name("model.safetensors")) in files
        if folders.intersection(file.parents) and _MODULE_FILE.fullmatch(file.name) and not is_pickled_copy:
            yield str(file)


def _code(files: Collection[str], path: Locate, configs: list[str], modules: list[dict[str, object]]) -> list[str]:
    """Return the Python files that the configs name, and those that they import. Other scripts are private."""
    if not any(file.endswith(".py") for file in files):
        return []
    classes = [read_json(path(file)).get("auto_map") for file in configs if file in files]
    classes += [module["type"] for module in modules if str(module["type"]).count(".") == 1]
    wanted, code = re.findall(r"(\w+)\.\w+", str(classes)), []
    while wanted:
        file = f"{wanted.pop()}.py"
        if file in files and file not in code:
            code.append(file)
            wanted += re.findall(r"\w+", " ".join(map("".join, _RELATIVE_IMPORT.findall(_text(path(file))))))
    return code


def _opened_by(code: list[str], files: Collection[str], path: Locate) -> Iterator[str]:
    """Yield the vocabularies whose names the code of a tokenizer or a processor spells out."""
    for script in (script for script in code if "token" in script or "process" in script):
        names = (name for name in re.findall(r"""["']([\w.-]+)["']""", _text(path(script))) if name in files)
        yield from (name for name in names if name.endswith(_VOCABULARY_SUFFIXES) and not name.endswith(_NO_VOCABULARY))


def _text(script: Path) -> str:
    return script.read_text("utf-8", "replace")


def is_licence_file(file: str, path: Locate) -> bool:
    """Return whether `file` has a usual name for a licence, or has one like LICENSE-ACME and reads like a licence."""
    if _USUAL_LICENCE_NAME.fullmatch(file):
        return True
    if file.endswith(".py") or not (_LICENCE_NAME.fullmatch(file) or _NAMED_AFTER_OWNER.fullmatch(file)):
        return False
    with path(file).open("rb") as stream:
        text = stream.read(_BYTES_READ).replace(b"\0", b"").lower()  # Windows may save it as UTF-16
    return sum(word in text for word in _LEGAL_WORDS) > 1
