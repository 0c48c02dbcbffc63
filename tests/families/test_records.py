from quantize import families
from quantize.families import FAMILIES, family_named
from quantize.families.family import Family
from quantize.formats.gguf.families import VARIANTS


def test_no_name_belongs_to_two_records():
    vendors = (families.llama, families.qwen, families.deepseek, families.others)
    names = [name for vendor in vendors for family in vendor.FAMILIES for name in (family.model_type, *family.aliases)]
    assert sorted(names) == sorted(FAMILIES)


def test_the_longest_alias_that_begins_a_name_gives_its_record():
    names = ("deepseek_v4_text", "deepseek_v41_text", "qwen3_5")
    assert [family_named(name).model_type for name in names] == ["deepseek_v4", "deepseek_v41", "qwen3_5_text"]


def test_an_unknown_family_has_the_defaults():
    assert family_named("unheard_of") == Family("unheard_of")


def test_families_that_share_an_architecture_agree_on_its_graph():
    of_graph = ("norms", "norms_heads", "needs_head", "pairs_rotary", "rotates_part", "yarn", "takes_biases")
    graphs = {(known.architecture, *(getattr(known.graph, name) for name in of_graph)) for known in VARIANTS}
    assert len(graphs) == len({known.architecture for known in VARIANTS})
