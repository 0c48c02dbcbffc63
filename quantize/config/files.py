"""Finds recipes and data configs by name or path, reads their YAML, and resolves `extends`."""

import re
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf, grammar_parser
from omegaconf.errors import OmegaConfBaseException
from omegaconf.grammar.gen.OmegaConfGrammarParser import OmegaConfGrammarParser

from quantize.config.base import validate
from quantize.config.descriptions import INCIDENTAL
from quantize.config.expansion import DEEPEST, check_yaml
from quantize.config.locations import RECIPES, shipped
from quantize.config.recipe import Recipe
from quantize.config.text import read_text, user_path
from quantize.errors import QuantizeError, suggest
from quantize.jsonfile import Json
from quantize.lending import is_lent

YAML_SUFFIXES = (".yaml", ".yml")
MODELOPT = "modelopt:"
LIKE = "like:"

_MODELOPT_KEYS = re.compile(
    r"""^[ \t]*#[ \t]*modelopt-schema:|^["']?(quantize|auto_quantize|\$import)["']?[ \t]*:""", re.MULTILINE
)


def literal(text: str) -> str:
    """Escape `text`, so that OmegaConf does not read ${...} in it as an interpolation."""
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text)


def read_yaml(path: Path) -> Json:
    """Read a YAML mapping as Hydra would, but refuse resolvers: a file must not read the environment."""
    try:
        check_yaml(text := read_text(path), path)
        content: Any = OmegaConf.to_container(OmegaConf.create(text))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " (Quote globs that start with *.)" if "alias" in str(error) else ""
        raise QuantizeError(f"{path}{line}: not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, ValueError, RecursionError) as error:
        raise QuantizeError(f"{path} is not a valid YAML mapping. {str(error).partition(chr(10))[0]}") from None
    if not isinstance(content, dict):
        raise QuantizeError(f"{path} should be a YAML mapping of keys to values.")
    _refuse_resolvers(content, path)
    return content


def read_data_config(name: str) -> Json | None:
    """Return the content of a data config, or None if the path `name` is that of data."""
    path = user_path(name)
    if path.suffix.lower() not in YAML_SUFFIXES or path.is_dir():
        return None
    config = read_yaml(path)
    named = (value for key, value in config.items() if key not in ("weight", "auto"))
    if not any(named):  # it would stand for the built-in text
        raise QuantizeError(f"{path} names no data, so it is not a data config. Give it `tasks:`, `path:` or `hub:`.")
    return config


def _refuse_resolvers(value: Any, path: Path) -> None:
    if isinstance(value, str) and "${" in value and _calls_resolver(value, path):
        raise QuantizeError(f"{path}: {value} calls a resolver, which a file may not. Set it on the command line.")
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _refuse_resolvers(child, path)


def _calls_resolver(value: str, path: Path) -> bool:
    """Ask OmegaConf's own grammar, since a resolver's name may be interpolated and an escape may be escaped."""
    try:
        nodes = [grammar_parser.parse(value)]
    except OmegaConfBaseException as error:
        raise QuantizeError(f"{path}: {value} is no valid interpolation ({error}). Write \\${{ for the text.") from None
    for node in nodes:
        nodes += getattr(node, "children", None) or ()
    return any(isinstance(node, OmegaConfGrammarParser.InterpolationResolverContext) for node in nodes)


def is_modelopt_recipe(name: str) -> bool:
    return name.startswith(MODELOPT) or bool(_MODELOPT_KEYS.search(read_text(find_recipe(name))))


def find_modelopt_recipe(name: str) -> Path:
    """Return the file of a ModelOpt recipe: the user's, or one that ModelOpt ships if `name` is `modelopt:PATH`."""
    if not name.startswith(MODELOPT):
        path = find_recipe(name)
        with suppress(yaml.YAMLError):  # ModelOpt's loader explains it
            check_yaml(read_text(path), path)
        return path
    root = Path(str(files("modelopt_recipes")))
    paths = (path for path in sorted(root.rglob("*.y*ml")) if path.relative_to(root).parts[0] != "configs")
    known = {MODELOPT + path.relative_to(root).with_suffix("").as_posix(): path for path in paths}
    if (bare := re.sub(r"\.ya?ml$", "", name)) not in known:
        raise QuantizeError(
            f"ModelOpt ships no recipe {name}; docs/recipes.md lists the general ones.{suggest(name, known)}"
        )
    return known[bare]


def find_recipe(name: str, beside: Path | None = None) -> Path:
    """Return the file of a shipped recipe's name, or of a path, which is relative to `beside` if that is given."""
    known = shipped(RECIPES)
    if name in known:
        return known[name]
    if is_lent(name):
        return Path(name)
    path = (beside or Path()) / user_path(name)
    for candidate in (path, *(Path(f"{path}{suffix}") for suffix in YAML_SUFFIXES)):
        if candidate.is_file():
            return candidate
    raise QuantizeError(
        f"There is no recipe {name!r}: give a YAML file's path, or one of {', '.join(known)}.{suggest(name, known)}"
    )


def load_recipe(name: str, *, quick: bool = False) -> Recipe:
    path = find_recipe(name)
    return validate(Recipe, _inherit(path, ()), str(path), quick=quick)


def recipe_files(name: str) -> list[str]:
    """Return the resolved paths of a valid recipe's file and of the files that it extends."""
    if name.startswith((MODELOPT, LIKE)):
        return []
    paths = [find_recipe(name)]
    while not is_modelopt_recipe(name) and (parent := read_yaml(paths[-1]).get("extends")) is not None:
        paths.append(find_recipe(str(parent), paths[-1].parent))
    return [str(path if is_lent(path) else path.resolve()) for path in paths]


def _inherit(path: Path, descendants: tuple[Path, ...]) -> Json:
    """Return the content of the recipe at `path`, laid over that of the recipes which it extends."""
    if path.resolve() in descendants:
        raise QuantizeError(f"{path} extends itself, directly or through other recipes. Break the loop.")
    if len(descendants) > DEEPEST:
        raise QuantizeError(f"{descendants[0]} extends a chain of over {DEEPEST} recipes. Merge some of them.")
    content = read_yaml(path)
    parent_name = content.pop("extends", None)
    if parent_name is None:
        return content
    if str(parent_name).startswith((MODELOPT, LIKE)):
        raise QuantizeError(
            f"{path} extends {parent_name}, whose rules depend on the model. Give that as recipe=, with recipe.KEY=."
        )
    parent = _inherit(find_recipe(str(parent_name), path.parent), (*descendants, path.resolve()))
    if parent.get("description") and (changed := [str(key) for key in content if key not in INCIDENTAL]):
        parent["description"] = f"{literal(Path(str(parent_name)).stem)}, with {', '.join(changed)} changed"
    changes, rules = content.pop("rules", None) or {}, parent.pop("rules", None) or {}
    if not isinstance(changes, dict) or not isinstance(rules, dict):
        raise QuantizeError(f"{path}: rules should map each rule's name to its keys, here and in what it extends.")
    for name, rule in changes.items():
        if rules.pop(name, None) is None and rule is None:
            raise QuantizeError(f"{path} deletes rule {name!r}, which {parent_name} lacks.{suggest(str(name), rules)}")
        if rule is not None:
            rules[name] = rule
    for key, value in content.items():
        both_mappings = isinstance(value, dict) and isinstance(parent.get(key), dict)
        parent[key] = parent[key] | value if both_mappings else value
    return parent | {"rules": rules}
