import random
import re
from importlib import resources

import pytest

from quantize.evaluation.fixture_prompts import FIXTURES

BY_ID = {fixture.id: fixture for fixture in FIXTURES}
RIGHT = {
    "text_en": [
        "Yeast gives off gas that the dough traps.",
        "Yeast produces carbon dioxide gas.",
        "Bread dough rises because microbes ferment sugars, creating tiny pockets throughout the loaf",
    ],
    "text_es": ["Un faro guía a los barcos por la noche.", "Emite luz para orientar embarcaciones."],
    "arithmetic_en": ["37", "**37**", "14 + 23 = 37", "The answer is 37.", "Thirty-seven, that is 37"],
    "arithmetic_es": ["42.", "6 x 7 = 42", "El resultado de multiplicar 6 por 7 es 42."],
    "json_en": ['```json\n{"count": 3, "fruit": "pear"}\n```', 'Here is the JSON: {"fruit": "pear", "count": 3}'],
    "json_es": ['{"color":"verde"}'],
    "recall_en": ["5829", "The gate code is 5829."],
    "recall_es": ["Se llama gaviota.", '"Gaviota"'],
}
WRONG = {
    "text_en": [
        "the the the the the",
        "yeast yeast yeast yeast yeast",
        "The cat is in the garden.",
        "yeast plinth Oslo knit varnish",
    ],
    "text_es": ["Explica en una frase corta para qué sirve un faro.", "ulously Reef brigade luz ometers kidneys"],
    "arithmetic_en": ["370", "x37", "plinth Oslo knit 37", "\ufffd\x02 37"],
    "arithmetic_es": ["42 o 43"],
    "json_en": ['{"fruit": "pear", "count": 3'],
    "json_es": ['{"color": "rojo"}'],
    "recall_en": ["158290", "varnish 5829 plinth Oslo"],
    "recall_es": ["Se llama Paloma.", "ometersGaviotaulously"],
}


@pytest.mark.parametrize("name", BY_ID)
def test_a_fixture_tells_right_answers_from_wrong_ones(name):
    assert [answer for answer in RIGHT[name] + WRONG[name] if BY_ID[name].accepts(answer)] == RIGHT[name]


def test_word_salad_passes_none():
    corpus = resources.files("quantize.data.builtin") / "corpus/v1/calibration"
    text = " ".join((corpus / f"{task}.txt").read_text("utf-8") for task in ("prose", "languages", "maths"))
    vocabulary, draws = sorted(set(re.findall(r"\w+", text))), random.Random(0)
    salads = [" ".join(draws.choices(vocabulary, k=draws.randint(12, 24))) for _ in range(1000)]
    assert not [(fixture.id, salad) for salad in salads for fixture in FIXTURES if fixture.accepts(salad)]
