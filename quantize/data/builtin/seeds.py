"""Varied requests for the source model to answer, for `data=self`. They are model-written, and never change."""

import random
from collections.abc import Iterator

VERSION = "v1"

_TOPICS = """volcanoes; the printing press; sourdough; chess openings; the Roman Senate; coral reefs; inflation; jazz;
vaccines; suspension bridges; the Silk Road; black holes; tenants' rights; marathon training; bird migration; the Cold
War; solar panels; sleep; opera; cryptography; beekeeping; the monsoon; public libraries; antibiotics; the Mughal
Empire; electric cars; film editing; glaciers; mortgages; ancient Egypt; football tactics; photosynthesis; trade unions;
satellite navigation; Buddhism; fishing quotas; the periodic table; job interviews; railways; human memory; copyright;
the Amazon basin; video games; earthquakes; the Olympic Games; tea; elections; neural networks; Antarctic expeditions;
insurance; ballet; the Industrial Revolution; diabetes; urban planning; whales; probability; fashion; the United
Nations; aviation; Greek myths; supply chains; gardening; the Apollo missions; learning a language"""
_FORMS = """Write an encyclopedia article about {topic}, with names and dates.
Write a news report on a recent event that involves {topic}.
Explain {topic} to {reader}.
Write a short story in which {topic} matters.
Write a dialogue between two people who disagree about {topic}.
Give a table that compares {topic} and {other}, and comment on it.
Write an email to {reader} about {topic}.
Write the abstract and the introduction of a study of {topic}.
Write a biography of someone known for work on {topic}.
List common mistakes about {topic}, and correct each.
Describe {topic} in {language}.
Write a poem about {topic}, and then translate it into {language}.
Give a JSON record about {topic} with nested fields, and describe its schema.
Write a {code} program that {job}, with comments and tests.
Write a {code} module that {job}, and document its interface.
Show a faulty piece of {code} that {job}. Find the fault, and mend it.
Write a Python class that {job}.
A shop sells {a} boxes of {b} pens and {c} loose ones. Pens cost ${d} each. What does it earn? Work step by step.
Invent a word problem about {topic} with the numbers {a}, {b} and {c}, and solve it step by step.
Solve {d}x + {a} = {b}x - {c}, and check the answer."""
_READERS = "a child; a first-year student; a busy manager; a sceptical expert; a new colleague; a tourist"
_LANGUAGES = "French; Spanish; German; Chinese; Japanese; Russian; Portuguese; Italian; Arabic; Hindi; Korean"
_CODE = "Python; JavaScript; C; C++; Java; Rust; Go; SQL; Bash; TypeScript"
_JOBS = """parses a log file; finds the shortest path in a graph; retries a failed request; merges sorted lists; keeps a
cache with expiry; validates addresses; schedules jobs by priority; reads options from the command line; multiplies
sparse matrices; counts words in a folder; converts between time zones; tracks a bank account; compresses text; serves
files; evaluates arithmetic expressions; removes duplicate records"""
_SLOTS = {"topic": _TOPICS, "other": _TOPICS, "reader": _READERS, "language": _LANGUAGES, "code": _CODE, "job": _JOBS}


def prompts(seed: int) -> Iterator[str]:
    """Yield prompts without end. Every form comes once before any comes again."""
    draws, forms = random.Random(seed), _FORMS.splitlines()
    choices = {key: " ".join(text.split()).split("; ") for key, text in _SLOTS.items()}

    def below(stop: int) -> int:
        return int(draws.random() * stop)  # of Python's draws, only this one is the same in every version

    while True:
        for form in sorted(forms, key=lambda _: draws.random()):
            words = {key: options[below(len(options))] for key, options in choices.items()}
            yield form.format(**words, **{key: 2 + below(98) for key in "abcd"})
