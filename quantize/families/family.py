"""The record that describes one family of models. Every default is what most families do."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from quantize.jsonfile import Json


@dataclass(frozen=True)
class KeepRow:
    """Linear layers that a rule's roles do not take. `pattern` is searched in "." + a module's name.

    A `spare` one is never quantized, and an `uncalled` one never by a scheme that rounds inputs. A `plain` one is not
    written quantized for a serving engine, unless a rule names it.
    """

    pattern: str
    kind: Literal["spare", "uncalled", "plain"] = "plain"
    sibling: str | None = None  # a tensor that must lie in the same parent module
    in_layer_with: str | None = None  # a tensor that must lie in the same numbered layer

    @property
    def reason(self) -> str:
        return {
            "spare": "the model never uses it",
            "uncalled": "its layer does not call it on text, so its input cannot be calibrated or rounded",
            "plain": "vLLM builds it unquantized",
        }[self.kind]


@dataclass(frozen=True)
class FusedRow:
    """Sibling modules that serving engines run as one matrix, called `name`."""

    name: str
    members: tuple[str, ...]  # in the order in which vLLM stacks them
    sibling: str | None = None  # a tensor that must lie in the same parent module


@dataclass(frozen=True)
class Vllm:
    """What vLLM does with a family. `make test-vllm` holds this to the engine."""

    # Whether its loader was seen to fill our exports rightly. `text only` vouches for none of the family's aliases.
    loads: Literal["yes", "text only", "no", "unknown"] = "unknown"
    quantizes_router: bool | None = None  # None if that was not checked
    quantizes_vision: bool = True
    excludes_head: bool = True  # False if it builds the head or a pooler under a name that no exclusion matches
    needs_stacked_experts: bool = False
    needs_an_expert_a_rank: bool = False
    reorders_qkv: bool = False  # it permutes the rows as it loads them
    # Keys that config.json must have for it to route as transformers does whatever the config says.
    routing_keys: Mapping[str, str] = field(default_factory=dict)
    window_period: int = 0  # one layer in this many attends to everything, if the config lists no layer types
    windows_every_layer: bool = False  # if the config has a window
    expands_latent: bool = False  # it caches whole keys and values
    ignores_indexer: bool = False  # it has no sparse backend for the family
    fp8_cache_on_b200: bool = False  # unless it is told otherwise
    has_unequal_heads: bool = False  # which leaves only Triton's backend on Ampere


@dataclass(frozen=True)
class Sglang:
    """What SGLang does with a family whose loader has been read."""

    finds_fused_names: bool = True  # its class has a packed_modules_mapping
    finds_kv_scales: bool = True  # its loader calls maybe_remap_kv_scale_name
    renames_mxfp8_scales: bool = False
    takes_compressed_tensors: bool = False  # False if that was not checked


# A mechanism that needs code of its own in a GGUF file. Each is one class in `quantize.formats.gguf.traits`.
TraitName = Literal[
    "deepseek4",
    "delta_net",
    "gemma4",
    "granite_hybrid",
    "indexer",
    "latent_attention",
    "llama4",
    "long_rope",
    "mamba2",
    "nemotron_h",
    "query_temperature",
    "qwen3_vl",
    "qwen4",
    "rope_runs",
    "rope_sections",
    "shared_indexer",
    "short_conv",
]


@dataclass(frozen=True)
class Mtp:
    """Where a family keeps the layer that predicts a further token. `{}` stands for the decoder's count of layers."""

    names: Mapping[str, str]  # llama.cpp's names for the modules that no decoder layer has, by their full names
    layer: str = "model.layers.{}"  # holds those that are named as in the decoder's layers
    mlp_layer: str | None = None  # holds the experts, if `layer` has only the attention
    copies: tuple[str, ...] = ()  # modules in `layer` that repeat the decoder's, in some releases
    keys: Mapping[str, int] = field(default_factory=dict)  # its values, where they are not the largest of any layer's
    is_apart: bool = False  # llama.cpp takes it from a second file: see formats.gguf.drafter
    is_after_9222: bool = False  # that build of llama.cpp runs the family, but does not load this layer


@dataclass(frozen=True)
class LlamaCpp:
    """How llama.cpp names a family's tensors and settings, and how its graph differs from the plainest decoder."""

    architecture: str
    # The first whose test holds for the decoder's part of config.json takes the place of this record.
    variants: tuple[tuple[Callable[[Json], bool], "LlamaCpp"], ...] = ()
    is_after_9222: bool = False  # that build, which is conda-forge's newest, does not run it rightly
    reads_as: str | None = None  # the model_type that its files are read as, if transformers cannot build its own
    names_itself: bool = False  # its files hold the model_type, since they would be read as another family's

    # Names, where they are not a Llama's. If several modules have one name in llama.cpp, it is read as the last.
    names: Mapping[str, str] = field(default_factory=dict)  # llama.cpp's, for a layer's modules
    ends: Mapping[str, str] = field(default_factory=dict)  # likewise outside the layers
    layers: str = "model.layers"
    moe: str | None = None  # the module that holds the experts, which is empty if the layer itself does
    router: str = "gate"  # within `moe`
    expert_names: tuple[str, str, str] | None = None  # if they are not the family's
    split_rows: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # those of `names` that it holds as two
    mtp: Mtp | None = None  # if it drafts with that layer

    # Settings.
    keys: Mapping[str, str | None] = field(default_factory=dict)  # the setting that each key holds; None for none
    required_keys: tuple[str, ...] = ()
    default_keys: Mapping[str, float] = field(default_factory=dict)  # what it takes a missing key to be
    fixed_keys: Mapping[str, int] = field(default_factory=dict)  # transformers has no setting for these
    keys_by_layer: tuple[str, ...] = ()  # those that may have a value for each layer
    settings_by_layer: tuple[str, ...] = ()  # likewise, in transformers' `per_layer_config`
    # Settings of config.json for which it has no key. A model with another value, in any layer, is refused.
    fixed_settings: Mapping[str, float | bool | str] = field(default_factory=dict)
    assumed: tuple[str, ...] = ()  # likewise, where the value is the one that transformers works out by default
    bias_settings: Mapping[str, str] = field(default_factory=dict)  # settings that are on if the file has this tensor
    windows_every_layer: bool = False  # transformers applies `sliding_window` without asking `layer_types`

    # The graph.
    traits: tuple[TraitName, ...] = ()
    norms: tuple[str, ...] = ("attn_norm", "ffn_norm")
    norms_heads: Literal["no", "each", "together"] = "no"  # of queries and keys
    optional: tuple[str, ...] = ()  # a layer's tensors that it can do without
    shifts_norms: bool = False  # transformers adds 1 to their weights as it runs
    needs_head: bool = False  # it cannot use the embedding table as its head
    heads_fill_width: bool = False  # its queries are as wide as the model, whatever the keys say
    fuses_projections: bool = False  # queries, keys and values are one matrix, and so are gate and up
    takes_biases: bool = False  # on the attention's output and in dense MLPs
    takes_tensor_scales: bool = False  # NVFP4's. Other graphs load them and leave them unused
    takes_rope_factors: bool = False
    pairs_rotary: bool = False  # it rotates neighbours, where transformers rotates halves
    rotates_part: bool = False  # of each head, if the keys say so
    # Layers with a window have frequencies that are never scaled. This is the key of their base.
    local_rotary_base: str | None = None
    yarn: Literal["plain", "deepseek2", "deepseek32", "deepseek4", "mistral3"] = "plain"  # see formats.gguf.rotary
    widens_yarn_ramp: bool = False  # to whole dimensions, unlike the released models, in everyone's files
    window_period: int = 0  # by default, one layer in this many attends to everything. With 0 it has no window
    ignores_window: bool = False  # so the context is cut to the window, within which the results are the same
    # With this many layers it scales queries by the width over the heads, and otherwise by the head size.
    scales_queries_by_width_at: int | None = None
    experts_have_mlp_width: bool = False  # it reads feed_forward_length for them, and no key of their own
    has_expert_biases: bool = False  # and attention sinks
    tiles_value_heads: bool = False  # of linear attention: it cycles through the key heads, and transformers repeats
    has_70b_mix: bool = False  # its quantizer gives attn_v more bits in a model of 80 layers


@dataclass(frozen=True)
class Mlx:
    """What mlx-lm's model of a family holds and reads."""

    layer: tuple[str, ...]  # patterns of MLX's names for the tensors that a layer may hold beside norms and attention
    keys: tuple[str, ...] = ()  # those of config.json that it reads, beside the sizes that every model has
    model_type: str | None = None  # mlx-lm's, if that is another
    scales_rope: bool = True
    ignores_rope_parameters: bool = False  # it reads only the older rope_theta and rope_scaling
    # As in Qwen3.5, the decoder lies under `language_model`, convolutions are [C, K, 1], and norms hold 1 + w.
    wrapped: bool = False


@dataclass(frozen=True)
class Family:
    """All that is known of a family beyond what its tensors' names and shapes reveal."""

    model_type: str  # the decoder's, in config.json
    aliases: tuple[str, ...] = ()  # such as that of a model with images around it. A final * stands for any ending
    built_as: str | None = None  # another family's model_type, under which vLLM builds it with no remote code
    holds_plain_decoder: bool = False  # on text it is just the model in its text_config, whose own record applies

    # Names and layout in the files.
    expert_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    engines_skip_other_expert_names: bool = False  # without a word
    renames: tuple[tuple[str, str], ...] = ()  # a pattern of a name in memory, and its replacement in the files
    embedding: str | None = None  # the table's module, if the name of the list of layers does not tell it
    vision: str | None = None  # a pattern of the vision tower's tensors, if it has no name of its own
    stores_in_out: bool = False  # the layers' matrices are [in, out]
    interleaves_gate_up: bool = False  # gate and up alternate in a stack, instead of being its halves
    swaps_expert_lora: bool = False  # its stacks are [experts, in, out], and PEFT gives each factor the other's side
    fused: tuple[FusedRow, ...] = ()  # beside the general groups in `table`
    not_fused: tuple[str, ...] = ()  # the names of general groups that it lacks, although it has their members
    kept: tuple[KeepRow, ...] = ()

    # In transformers.
    runs_on_text: bool = True  # False if it needs more than token ids, or gives no logits for the next token
    run_settings: Mapping[str, int] = field(default_factory=dict)  # set in its config, so that it runs layer by layer
    copies_tokens: bool = False  # every expert is handed a copy of every token
    has_eager_attention: bool = False  # all of its attention scores are formed at once
    unstacks_compressed_experts: bool = False  # for compressed-tensors it builds a linear layer for each matrix
    earlier_keys: Mapping[str, str] = field(default_factory=dict)  # transformers 4's names for config.json's keys

    # In other programs. None means that the family has not been tried there.
    vllm: Vllm = Vllm()
    sglang: Sglang | None = None
    llama_cpp: LlamaCpp | None = None
    mlx: Mlx | None = None
    loads_in_sinq: bool = False  # stock SINQ on transformers 4.57, where routers are linear layers
