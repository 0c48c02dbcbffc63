"""An adapter's files over its base's, as transformers reads the result."""

import json
import shutil

import peft
import pytest
import transformers

from quantize.source.adapter_files import AdapterFiles
from quantize.source.files import locate
from quantize.source.licence import read_licence
from tests import tiny

PLACES = ("chat_template.jinja", "tokenizer_config.json", "chat_template.json")


def keep_template(folder, place, template):
    if place.endswith(".jinja"):
        (folder / place).write_text(template)
    else:
        earlier = json.loads((folder / place).read_text()) if (folder / place).exists() else {}
        (folder / place).write_text(json.dumps(earlier | {"chat_template": template}))


@pytest.fixture
def folders(model, tmp_path):
    """A base with a tokenizer and no template, and an empty adapter."""
    (adapter := tmp_path / "adapter").mkdir()
    ignored = shutil.ignore_patterns("*.safetensors", "*.jinja")
    return adapter, shutil.copytree(model("llama"), tmp_path / "base", ignore=ignored)


def merged(adapter, base):
    return AdapterFiles.over(locate(str(adapter)), locate(str(base)), None)


@pytest.mark.parametrize("of_base", PLACES)
@pytest.mark.parametrize("of_adapter", PLACES)
def test_the_adapters_template_wins_wherever_each_is_kept(folders, of_adapter, of_base):
    adapter, base = folders
    keep_template(base, of_base, "the base's")
    (base / "additional_chat_templates").mkdir()
    (base / "additional_chat_templates/tool_use.jinja").write_text("the base's, for tools")
    keep_template(adapter, of_adapter, "the adapter's")
    files = merged(adapter, base)
    assert transformers.AutoTokenizer.from_pretrained(files.folder()).chat_template == "the adapter's"
    assert transformers.ProcessorMixin.get_processor_dict(files.folder())[0]["chat_template"] == "the adapter's"
    assert not [file for file in files.side_files() if b"the base's" in files.path(file).read_bytes()]


def test_an_adapters_named_templates_all_win(folders):
    adapter, base = folders
    keep_template(base, PLACES[0], "the base's")
    keep_template(adapter, PLACES[1], [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}])
    files = merged(adapter, base)
    assert transformers.AutoTokenizer.from_pretrained(files.folder()).chat_template == {"default": "a", "tool_use": "b"}


@pytest.mark.parametrize("place", PLACES[:2])
def test_an_adapters_tokenizer_without_a_template_keeps_the_bases(folders, place):
    adapter, base = folders
    keep_template(base, place, "the base's")
    tiny.save_tokenizer(adapter)
    (adapter / PLACES[0]).unlink()
    files = merged(adapter, base)
    assert transformers.AutoTokenizer.from_pretrained(files.folder()).chat_template == "the base's"


def test_a_stray_file_in_an_adapter_does_not_displace_the_bases_tokenizer(folders):
    adapter, base = folders
    (adapter / "vocab_customers.csv").write_text("a,b")
    assert merged(adapter, base).side_files() == locate(str(base)).side_files()


def test_both_licences_are_kept_when_they_share_a_name(folders):
    for folder in folders:
        (folder / "LICENSE").write_text(f"The {folder.name}'s terms")
    files = merged(*folders)
    kept = {file: files.path(file).read_text() for file in read_licence(files).files}
    assert kept == {"LICENSE": "The adapter's terms", "BASE_LICENSE": "The base's terms"}


def test_a_run_of_an_adapter_publishes_its_template_and_neither_folders_name(own_model, run, tmp_path):
    base, adapter = own_model("llama"), tmp_path / "my-adapter"
    peft.get_peft_model(tiny.stock(base), peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(adapter)
    template = "{% for m in messages %}[{{ m.role }}] {{ m.content }}</s>{% endfor %}"
    shutil.copy(base / "tokenizer_config.json", adapter)
    keep_template(adapter, "tokenizer_config.json", template)
    checkpoint = run("int4", adapter, f"base_model={base}").checkpoint
    assert transformers.AutoTokenizer.from_pretrained(checkpoint).chat_template == template
    published = b"".join(path.read_bytes() for path in checkpoint.iterdir())
    assert b"my-adapter" not in published and tmp_path.name.encode() not in published
