import fnmatch
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantize import QuantizeError
from quantize.planning.globs import Names, expand_braces
from quantize.source.matrices import Expert, Matrix


def experts(layers, count):
    def one(block, index, leaf):
        name = f"{block}.{index}.{leaf}_proj"
        return Matrix(
            name, f"{block}.{leaf}_proj", (16, 16), "routed_expert", "text", 0, name, Expert(block, index, leaf)
        )

    blocks = (f"model.layers.{layer}.mlp.experts" for layer in range(layers))
    return [one(block, index, leaf) for block in blocks for index in range(count) for leaf in ("gate", "up", "down")]


FEW = experts(11, 3)
PARTS = [
    "layers",
    "mlp",
    "experts",
    "up_proj",
    "0",
    "1",
    "10",
    "*",
    "1*",
    "?",
    "[01]",
    "[!.]",
    "[",
    "{0..1}",
    "{1,up_*}",
    "",
]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(PARTS), min_size=1, max_size=5).map(".".join))
def test_the_index_finds_what_trying_every_name_finds(glob):
    match = re.compile(rf"(?:.*\.)?(?:{'|'.join(map(fnmatch.translate, expand_braces(glob)))})").match
    expected = {one for one in FEW if any(map(match, (one.name, one.tensor, one.expert.block)))}
    assert set(Names(FEW).matching(glob)) == expected


def test_braces_may_mix_words_and_ranges():
    assert expand_braces("{1, 10..11}.{up}_{a,}") == ["1.up_a", "1.up_", "10.up_a", "10.up_", "11.up_a", "11.up_"]


@pytest.mark.parametrize("ending", ["_proj", "_*"])
def test_every_name_pasted_in_takes_work_in_proportion_to_their_number(ending):
    """The limit on work is linear in the names, so trying each name on each glob would pass it many times over."""
    matrices = experts(16, 128)
    names = Names(matrices)
    assert all(names.matching(one.name.replace("_proj", ending)) == [one] for one in matrices)


def test_the_line_that_the_plan_prints_for_the_largest_model_is_within_the_limits():
    matrices = experts(92, 512)
    glob = "model.layers.{0..91}.mlp.experts.{0..511}.{down_proj,gate_proj,up_proj}"
    assert len(Names(matrices).matching(glob)) == len(matrices)


@pytest.mark.parametrize(
    ("glob", "message"),
    [
        ("layers.{0..9999}.mlp.experts.{0..9999}.*", "past 500,000 alternatives"),
        ("{,}" * 40, "past 500,000 alternatives"),
        ("{a}" * 5000, "over 1,000 characters"),
        ("*{0..9999}*{0..9}*", "too long to match"),
        ("{a,{b,c}}", "braces inside braces"),
    ],
    ids=["ranges", "commas", "long", "wildcards", "nested"],
)
def test_a_glob_that_expands_hugely_is_refused_by_name(plan, model, glob, message):
    with pytest.raises(QuantizeError, match=f"Rule 'a': '{re.escape(glob[:40])}.*{message}"):
        plan(json.dumps({"rules": {"a": {"names": [glob], "scheme": "fp8"}}}), model("llama"))
