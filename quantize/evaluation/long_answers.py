"""Answers of a few hundred tokens, and how each of them ends.

A model with few bits mostly fails by looping. The KL misses that, since it is measured on text that the model did
not write.
"""

from quantize.data import Encoder
from quantize.evaluation.generation import Answer, TextGenerator
from quantize.evaluation.loops import LoopFinder
from quantize.jsonfile import Json
from quantize.progress import progress

# Model-written. Each sets a length, so that a sound model ends well within the limit, and none asks for repetition.
PROMPTS = (
    "In about 100 words, explain why the sea is salty.",
    "In about 100 words, explain how a refrigerator keeps food cold.",
    "In one paragraph, say why the printing press mattered.",
    "In one paragraph, explain inflation to a twelve-year-old.",
    "In one paragraph, compare travelling by train with travelling by plane.",
    "In about 100 words, argue that a town should plant more trees.",
    "Write a story of about 120 words in which a baker finds a key in a loaf.",
    "Describe a harbour at dawn, in about 100 words.",
    "Write a poem of eight lines about the first frost.",
    "Write a short email that asks a landlord to mend a dripping tap.",
    "Write a brief toast for a colleague who is retiring after thirty years.",
    "Give five tips for sleeping better, with one sentence for each.",
    "Give brief steps for cooking a plain omelette.",
    "Name four musical instruments, and say in one sentence how each makes its sound.",
    "Write a Python function that tells whether a word is a palindrome. Add one sentence on how it works.",
    "Write a Python function that merges two sorted lists. Give only the code.",
    "Write one SQL query that finds the three customers with the most orders, and explain it briefly.",
    "In one paragraph, explain the difference between a process and a thread.",
    "A shop sells pens at 3 for 2 euros. What do 18 pens cost? Show brief steps.",
    "A train leaves at 9:40 and arrives at 13:15. How long is the journey? Show brief steps.",
    "Ann is older than Ben, and Ben is older than Cleo. Dan is younger than Cleo. Who is youngest? Explain briefly.",
    "Explica en un párrafo breve por qué hay estaciones del año.",
    "Décris en un court paragraphe un marché de village.",
    "Erkläre in einem kurzen Absatz, warum Bienen wichtig sind.",
)


def long_prompts(encoder: Encoder) -> list[list[int]]:
    return [encoder.prompt([{"role": "user", "content": prompt}]) for prompt in PROMPTS]


def answer_at_length(label: str, model: TextGenerator, encoder: Encoder, max_tokens: int) -> list[Json]:
    """Return the content of a `LongAnswer` for each prompt. All are one batch, which an answer leaves once it loops."""
    loops = LoopFinder(encoder.spelling)
    with progress(label, len(PROMPTS)) as advance:
        answers = model.answer(long_prompts(encoder), max_tokens, advance, gives_up=loops)

    def ending(answer: Answer) -> str:
        return "ends" if answer.has_ended else "loops" if loops(answer.tokens) else "never_ends"

    return [{"content": one.text(encoder), "tokens": len(one.tokens), "ending": ending(one)} for one in answers]
