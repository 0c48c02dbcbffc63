"""Which of a model's files reach a checkpoint, and what is taken out of them."""

import json

import pytest
import torch
from safetensors.torch import save_file

import quantize
from quantize.source.files import locate
from quantize.source.local_paths import file_without_paths, without_paths

TERMS = "Copyright the authors. Permission is hereby granted, without warranty."


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text if isinstance(text, str) else json.dumps(text))


def chosen(folder, files):
    write(folder, files)
    return set(locate(str(folder)).side_files())


def test_files_that_only_resemble_a_loaders_are_left_out(tmp_path):
    needed = [
        *("tokenizer.json", "tokenizer.model.v3", "vocab.json", "merges.txt", "video_preprocessor_config.json"),
        *("chat_template.jinja", "additional_chat_templates/tool_use.jinja"),
        *("LICENSE", "LICENSE-MODEL", "MODEL_LICENSE", "Notice.txt", "USE_POLICY.md", "LICENSE-APACHE-2.0.txt"),
    ]
    stray = [
        *("notices.jsonl", "notice_to_staff.txt", "vocab_customers.csv", "vocab.txt", "tokenizer_corpus.txt"),
        *("tokenizer.json.bak", "churn.model", "payment_processor_log.json", "licenses_sold.csv", "LICENSE_KEYS.txt"),
        *("chat_template_tests.jsonl", "additional_chat_templates/notes.txt", "copying_plan.md", "old/LICENSE"),
    ]
    assert chosen(tmp_path, dict.fromkeys([*needed, *stray], "{}")) == set(needed)


@pytest.mark.parametrize("name", ["LICENSE-ACME.md", "LICENSE.Acme", "Acme Open Model License.txt"])
def test_a_licence_with_an_unusual_name_is_known_by_its_words(tmp_path, name):
    assert chosen(tmp_path, {name: TERMS}) == {name}


@pytest.mark.parametrize("name", ["vocab.txt", "spiece.model", "own.model", "own.tiktoken"])
def test_the_only_vocabulary_is_kept_whatever_its_kind(tmp_path, name):
    assert chosen(tmp_path, {"tokenizer_config.json": {}, name: ""}) == {"tokenizer_config.json", name}


def test_a_tokenizers_code_brings_its_imports_and_the_vocabulary_that_it_names(tmp_path):
    needed = {
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["tokenization_own.Own", None]}},
        "tokenization_own.py": "from . import trie, merging\nFILES = {'vocab_file': 'own_v2.txt'}",
        **dict.fromkeys(["trie.py", "merging.py", "own_v2.txt"], ""),
    }
    assert chosen(tmp_path, needed | {"train.py": "", "own_v1.txt": ""}) == needed.keys()


@pytest.mark.parametrize("recipe", ["int4", "fp8_dynamic", "mlx_4bit"])
def test_the_modules_of_sentence_transformers_reach_the_checkpoint(own_model, run, recipe):
    source, kinds = own_model("llama"), {"": "Transformer", "1_Pooling": "Pooling", "head": "Dense", "3_N": "Normalize"}
    needed = {
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()
        ],
        "config_sentence_transformers.json": {"prompts": {"query": "/search/ for: "}},
        "sentence_bert_config.json": {"max_seq_length": 512},
        "1_Pooling/config.json": {"pooling_mode_lasttoken": True},
        "head/config.json": {"in_features": 128, "out_features": 8},
    }
    stray = {"head/notes.txt": "mine", "head/pytorch_model.bin": "a copy", "4_Unnamed/config.json": {}}
    write(source, needed | stray)
    save_file({"linear.weight": torch.ones(8, 128)}, source / "head/model.safetensors")
    done = run(recipe, source)
    for name in (*needed, "head/model.safetensors"):
        assert (done.checkpoint / name).read_bytes() == (source / name).read_bytes()
    assert done.metrics["left_out_files"] == sorted(stray) and quantize.verify(done.checkpoint).ok


def test_a_config_in_another_script_does_not_grow_as_its_path_is_removed():
    config = {"name_or_path": "/a/b", "additional_special_tokens": ["<|开始思考|>"] * 20}
    content = json.dumps(config, ensure_ascii=False).encode()
    assert len(file_without_paths("tokenizer_config.json", content)) < len(content)


def test_paths_leave_a_config_and_tokens_and_hub_ids_stay():
    kept = {
        "audio_tokenizer_name_or_path": "owner/codec",
        "mm_vision_tower": "owner/clip",
        "added_tokens_decoder": {"5": {"content": "/a/b"}},
        "additional_special_tokens": ["../", "/x/y"],
        "chat_template": "/no_think/ {{ messages }}",
        "tokenizer_file": None,
    }
    paths = {
        "_name_or_path": "runs/mine",
        "vocab_file": "runs/mine/vocab.json",
        "cache_dir": "cache",
        "train_files": ["/data/a.jsonl"],
        "teacher": r"D:\models\big",
        "init_from": "s3://bucket/step-9",
    }
    config = kept | paths | {"text_config": kept | paths, "auto_map": {"AutoModel": "/home/me/base--own.Model"}}
    assert without_paths(config) == kept | {"text_config": kept, "auto_map": {"AutoModel": "own.Model"}}
