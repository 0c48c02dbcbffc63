"""Eight short, model-written prompts, and what counts as a right answer to each."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

_WORD = re.compile(r"[^\W\d_]+")
UNPRINTABLE = re.compile(r"[\x00-\x08\x0e-\x1f\ufffd]")
# Grammar's words, and those that frame an answer, in English and Spanish. Real sentences are full of them, and a
# random draw from a vocabulary has next to none.
_COMMON_TEXT = """
    a an the and or but of to in on at by for from with as into up out that which this these it its they them their we
    you your i is are was were be been has have can will so because when while due here there not no sure
    answer result equals equal sum total plus times add find get gives called named name number code
    el la los las un una y o de del al en con por para que se su sus es son está lo como porque aquí claro
    respuesta resultado igual veces multiplicado llama llamado nombre
"""
_COMMON = frozenset(_COMMON_TEXT.split())
_FEWEST_KNOWN = 1 / 3  # of an answer's words
_FEWEST_DISTINCT = 0.6
_LANGUAGES = {"en": "English", "es": "Spanish"}


def _explains(answer: str, fixture: "Fixture") -> bool:
    words = _WORD.findall(answer.lower())
    is_varied = len(words) >= 4 and len(set(words)) >= _FEWEST_DISTINCT * len(words)
    return is_varied and any(map(fixture.is_on_topic, words))


def _ends_in_number(answer: str, fixture: "Fixture") -> bool:
    return re.findall(r"\w*\d\w*", answer)[-1:] == [fixture.expected]


def _holds_json(answer: str, fixture: "Fixture") -> bool:
    try:
        return json.JSONDecoder().raw_decode(answer, answer.index("{"))[0] == json.loads(fixture.expected or "")
    except ValueError:
        return False


def _mentions(answer: str, fixture: "Fixture") -> bool:
    return (fixture.expected or "").lower() in re.findall(r"\w+", answer.lower())


@dataclass(frozen=True)
class Fixture:
    id: str
    prompt: str
    judge: Callable[[str, "Fixture"], bool]
    expected: str | None = None
    topic: str = ""  # a pattern for the words of which a right answer in prose has at least one

    @property
    def title(self) -> str:
        kind, _, language = self.id.partition("_")
        return f"{'JSON' if kind == 'json' else kind} in {_LANGUAGES[language]}"

    def accepts(self, answer: str) -> bool:
        return self._is_language(answer) and self.judge(answer, self)

    def is_on_topic(self, word: str) -> bool:
        return bool(re.fullmatch(self.topic, word))

    def _is_language(self, answer: str) -> bool:
        """Return False for gibberish, even if the expected answer turns up in it."""
        words, asked = _WORD.findall(answer.lower()), _WORD.findall(f"{self.prompt} {self.expected or ''}".lower())
        known = sum(word in _COMMON or word in asked or self.is_on_topic(word) for word in words)
        return not UNPRINTABLE.search(answer) and (len(words) < 2 or known >= _FEWEST_KNOWN * len(words))


FIXTURES = (
    Fixture(
        "text_en",
        "In one short sentence, say why bread dough rises.",
        _explains,
        topic=r"yeasts?|gas(es)?|carbon|dioxide|co|air|bubbles?|gluten|(ferment|leaven|expand|expans)\w*",
    ),
    Fixture(
        "text_es",
        "Explica en una frase corta para qué sirve un faro.",
        _explains,
        topic=r"luz|luces|barcos?|buques?|mar|costas?|gu[ií]a[rn]?|(naveg|embarca|ilumin|alumbr|orient|señal|marin)\w*",
    ),
    Fixture("arithmetic_en", "What is 14 + 23? Answer with the number only.", _ends_in_number, "37"),
    Fixture("arithmetic_es", "¿Cuánto es 6 por 7? Responde solo con el número.", _ends_in_number, "42"),
    Fixture(
        "json_en",
        'Write one line of JSON, and nothing else, in which the key "fruit" is "pear" and the key "count" is 3.',
        _holds_json,
        '{"fruit": "pear", "count": 3}',
    ),
    Fixture(
        "json_es",
        'Escribe solo una línea de JSON en la que la clave "color" valga "verde".',
        _holds_json,
        '{"color": "verde"}',
    ),
    Fixture(
        "recall_en",
        "The shed key is in the teapot, and the gate code is 5829. What is the gate code?",
        _mentions,
        "5829",
    ),
    Fixture("recall_es", "El barco se llama Gaviota y sale el jueves. ¿Cómo se llama el barco?", _mentions, "Gaviota"),
)
