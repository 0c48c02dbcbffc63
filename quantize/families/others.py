"""Gemma, GPT, and the families that have no relatives here."""

from quantize.families import parts
from quantize.families.family import Family, FusedRow, KeepRow, LlamaCpp, Vllm

_NOT_RUN_ON_TEXT = (
    *("blip", "blip-2", "diffusion_gemma", "evolla", "gemma4_assistant", "gemma4_unified_assistant", "idefics"),
    *("instructblip", "instructblipvideo", "kosmos-2", "musicgen", "musicgen_melody", "pi0"),
)
_HEAD_NOT_EXCLUDED = ("bert", "ernie", "exaone_moe", "modernbert-decoder", "roc_bert")

FAMILIES = (
    Family("gemma2", vllm=Vllm(window_period=2)),
    Family(
        "gemma3_text",
        aliases=("gemma3",),
        vllm=Vllm(loads="text only", window_period=6),
        llama_cpp=LlamaCpp(
            "gemma3",
            names=parts.POST_NORM_NAMES
            | {"pre_feedforward_layernorm": "ffn_norm", "post_feedforward_layernorm": "post_ffw_norm"},
            keys=parts.WINDOW_KEYS | {"final_logit_softcapping": "final_logit_softcapping"},
            norms=(*parts.POST_NORMS, "ffn_norm", "post_ffw_norm"),
            norms_heads=True,
            shifts_norms=True,
            has_local_rotary=True,
            window_period=6,
            scales_queries_by_width_at=62,
        ),
    ),
    Family("gemma4_text", aliases=("gemma4_unified_text",), vllm=Vllm(has_unequal_heads=True)),
    Family("gpt2", aliases=("imagegpt",), stores_in_out=True),
    Family("openai-gpt", stores_in_out=True, vllm=Vllm(loads="no")),
    Family("gpt_neo", vllm=Vllm(loads="no")),
    Family(
        "gpt_oss",
        interleaves_gate_up=True,
        has_eager_attention=True,
        vllm=Vllm(needs_stacked_experts=True),
        llama_cpp=LlamaCpp(
            "gpt-oss",
            names={
                **parts.POST_NORM_NAMES,
                "self_attn.sinks": "attn_sinks.weight",
                "mlp.experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
                "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
            },
            keys=parts.LOCAL_EXPERT_KEYS | parts.WINDOW_KEYS | {"expert_feed_forward_length": "intermediate_size"},
            moe="mlp",
            router="router",
            required_keys=(*parts.EXPERT_COUNTS, "expert_feed_forward_length", *parts.WINDOW_KEYS),
            fixed_settings={"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
            norms=parts.POST_NORMS,
            needs_head=True,
            widens_yarn_ramp=True,
            window_period=2,
            has_expert_biases=True,
        ),
    ),
    Family("axk2", vllm=Vllm(ignores_indexer=True)),
    Family("bailing", aliases=("bailing*",), fused=(FusedRow("qkvb_proj", (*parts.QKV, "b_proj"), "b_proj.weight"),)),
    Family("beam", fused=(FusedRow("qkv_gate_proj", (*parts.QKV, "gate_proj"), "q_proj.weight"),)),
    Family("bloom", embedding="transformer.word_embeddings"),
    Family("cohere2", vllm=Vllm(window_period=4)),
    Family("cosmos3_omni", vision=r"^\.(blocks|merger|deepstack_merger_list|pos_embed|patch_embed)\."),
    Family("falcon", embedding="transformer.word_embeddings"),
    Family("hy_v4_flash", aliases=("hy_v4_flash*",), kept=(KeepRow(r"indexer\.key_(value|gate)_projection$"),)),
    Family("idefics3", vllm=Vllm(loads="yes")),
    Family("inkling2", aliases=("inkling2*",), kept=(KeepRow(r"\.attn\."),)),
    Family("lfm2_moe", expert_names=parts.NUMBERED_EXPERTS),
    Family("minicpm3", vllm=Vllm(expands_latent=True)),
    Family("mpt", vllm=Vllm(loads="no")),
    Family("olmo_hybrid", fused=(FusedRow("in_proj_qkvz", (*parts.QKV, "g_proj"), "g_proj.weight"),)),
    Family("olmoe", earlier_keys={"num_local_experts": "num_experts"}, loads_in_sinq=True),
    Family("ricursive", fused=(FusedRow("qkg_proj", ("q_proj", "k_proj", "g_proj")),)),
    # RWKV would divide its weights in place against float16's overflow, and its norms take that out again.
    Family("rwkv", run_settings={"rescale_every": 0}),
    Family("starcoder2", vllm=Vllm(windows_every_layer=True)),
    Family("step5", aliases=("step5*",), kept=(KeepRow(r"\.sparse_indexer_w$"),)),
    Family("zaya", vllm=Vllm(needs_stacked_experts=True)),
    *(Family(model_type, runs_on_text=False) for model_type in _NOT_RUN_ON_TEXT),
    *(Family(model_type, vllm=Vllm(excludes_head=False)) for model_type in _HEAD_NOT_EXCLUDED),
)
