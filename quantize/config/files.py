"""Recipes and presets as YAML files: finding them by name or path, and resolving `extends`."""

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
from quantize.config.text import read_text
from quantize.errors import QuantizeError, suggest
from quantize.jsonfile import Json

YAML_SUFFIXES = (".yaml", ".yml")
MODELOPT = "modelopt:"

_MODELOPT_KEYS = re.compile(
    r"""^[ \t]*#[ \t]*modelopt-schema:|^["']?(quantize|auto_quantize|\$import)["']?[ \t]*:""", re.MULTILINE
)


def literal(text: str) -> str:
    """Escaped, so that OmegaConf does not read ${...} in it as an interpolation."""
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text)


def read_yaml(path: Path) -> Json:
    """A YAML mapping, parsed as Hydra would. Resolvers are refused: a file must not read the environment."""
    try:
        check_yaml(text := read_text(path), path)
        content: Any = OmegaConf.to_container(OmegaConf.create(text))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise QuantizeError(
            f"{path}{line}: not valid YAML: {error.problem}. (Quote globs that start with *.)"
        ) from None
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, ValueError, RecursionError) as error:
        raise QuantizeError(f"{path} is not a valid YAML mapping. {str(error).partition(chr(10))[0]}") from None
    if not isinstance(content, dict):
        raise QuantizeError(f"{path} should be a YAML mapping of keys to values.")
    _refuse_resolvers(content, path)
    return content


def _refuse_resolvers(value: Any, path: Path) -> None:
    if isinstance(value, str) and "${" in value and _calls_resolver(value, path):
        raise QuantizeError(f"{path}: {value} calls a resolver, which a file may not. Set it on the command line.")
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _refuse_resolvers(child, path)


def _calls_resolver(value: str, path: Path) -> bool:
    """By OmegaConf's own grammar: a resolver's name may itself be interpolated, and an escape may be escaped."""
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
    """A file, or `modelopt:` and the path of one that ModelOpt ships."""
    if not name.startswith(MODELOPT):
        path = find_recipe(name)
        with suppress(yaml.YAMLError):  # ModelOpt's loader explains it
            check_yaml(read_text(path), path)
        return path
    root = Path(str(files("modelopt_recipes")))
    found = (path for path in sorted(root.rglob("*.y*ml")) if path.relative_to(root).parts[0] != "configs")
    known = {MODELOPT + path.relative_to(root).with_suffix("").as_posix(): path for path in found}
    if (bare := re.sub(r"\.ya?ml$", "", name)) not in known:
        raise QuantizeError(
            f"ModelOpt ships no recipe {name}; docs/recipes.md lists the general ones.{suggest(name, known)}"
        )
    return known[bare]


def find_recipe(name: str, beside: Path | None = None) -> Path:
    """A shipped recipe by name, or a file by path (relative to the folder `beside`, if given)."""
    known = shipped(RECIPES)
    if name in known:
        return known[name]
    path = (beside or Path()) / Path(name).expanduser()
    for candidate in (path, *(Path(f"{path}{suffix}") for suffix in YAML_SUFFIXES)):
        if candidate.is_file():
            return candidate
    raise QuantizeError(
        f"There is no recipe {name!r}: give a YAML file's path, or one of {', '.join(known)}.{suggest(name, known)}"
    )


def load_recipe(name: str) -> Recipe:
    path = find_recipe(name)
    return validate(Recipe, _inherit(path, ()), str(path))


def recipe_files(name: str) -> list[str]:
    """The resolved paths of a valid recipe's file and of the files that it extends."""
    if name.startswith(MODELOPT):
        return []
    paths = [find_recipe(name)]
    while not is_modelopt_recipe(name) and (parent := read_yaml(paths[-1]).get("extends")) is not None:
        paths.append(find_recipe(str(parent), paths[-1].parent))
    return [str(path.resolve()) for path in paths]


def _inherit(path: Path, descendants: tuple[Path, ...]) -> Json:
    if path.resolve() in descendants:
        raise QuantizeError(f"{path} extends itself, directly or through other recipes. Break the loop.")
    if len(descendants) > DEEPEST:
        raise QuantizeError(f"{descendants[0]} extends a chain of over {DEEPEST} recipes. Merge some of them.")
    content = read_yaml(path)
    parent_name = content.pop("extends", None)
    if parent_name is None:
        return content
    if str(parent_name).startswith(MODELOPT):
        raise QuantizeError(
            f"{path} extends {parent_name}, whose rules depend on the model. Give that as recipe=, with recipe.KEY=."
        )
    parent = _inherit(find_recipe(str(parent_name), path.parent), (*descendants, path.resolve()))
    if parent.get("description") and (changed := [str(key) for key in content if key not in INCIDENTAL]):
        parent["description"] = f"{literal(Path(str(parent_name)).stem)}, with {', '.join(changed)} changed"
    own, rules = content.pop("rules", None) or {}, parent.pop("rules", None) or {}
    if not isinstance(own, dict) or not isinstance(rules, dict):
        raise QuantizeError(f"{path}: rules should map each rule's name to its keys, here and in what it extends.")
    for name, rule in own.items():
        if rules.pop(name, None) is None and rule is None:
            raise QuantizeError(f"{path} deletes rule {name!r}, which {parent_name} lacks.{suggest(str(name), rules)}")
        if rule is not None:
            rules[name] = rule
    for key, value in content.items():
        both_mappings = isinstance(value, dict) and isinstance(parent.get(key), dict)
        parent[key] = parent[key] | value if both_mappings else value
    return parent | {"rules": rules}
