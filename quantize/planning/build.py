"""Applies a recipe to a source's headers, and refuses what cannot work."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache

from calibrators.registry import BEST, get_chain, without_data
from quantize.config.recipe import Recipe, Rule
from quantize.errors import QuantizeError, some
from quantize.families.family import KeepRow
from quantize.module_names import condense
from quantize.planning import tuning
from quantize.planning.budget import Budget
from quantize.planning.limits import Limits
from quantize.planning.plan import Choice, Draft, Fate, Plan, RuleSummary
from quantize.planning.select import rule_of_each, rule_of_followers
from quantize.serving import Assignment, Verdict, verdicts
from quantize.serving.kv_cache import nvfp4_fault
from quantize.source.derived import Derived, Encoded
from quantize.source.matrices import Matrix
from quantize.source.tensors import dtype_name, nbytes
from quantize.source.weights import Weights

_KV_SCALE_BYTES = 8
_MOST_ROLELESS = 0.1


def make_plan(recipe: Recipe, source: Weights, limits: Limits, tp: int | None = None) -> Plan:
    options = {name: _choice(name, rule, recipe, limits) for name, rule in recipe.rules.items()}
    owners = rule_of_followers(recipe.rules, limits.followers(source)) | rule_of_each(recipe.rules, source)
    wanted = {name: choice for name in source.matrices if (choice := options.get(owners.get(name, "")))}
    draft = _draft(recipe, source, wanted, limits)
    _refuse([*_problems(draft), *tuning.problems(draft)])
    _refuse(f"The {limits.name} export cannot store this: {problem}" for problem in limits.problems(draft))

    serve = limits.default_serve if recipe.serve is None else recipe.serve
    answers = verdicts(assignment_of(draft, limits.name), tp)
    if not answers and (serve or tp):
        key, way_out = ("recipe.serve", "set recipe.serve=[]") if serve else ("tp", "leave it out")
        raise QuantizeError(
            f"{key} is for serving engines, and none loads the {limits.name} export. "
            f"Use export=modelopt or export=compressed_tensors, or {way_out}."
        )
    _refuse(
        f"{engine} cannot serve this: {reason}. {_way_out(answers[engine])}"
        for engine in serve
        if answers[engine].status == "no"
        for reason in answers[engine].reasons
    )

    fates = _fates(draft) | dict(limits.fates(draft))
    taken = defaultdict(list)
    for matrix in (matrix for matrix in source.matrices.values() if matrix.name not in draft.kept):
        taken[owners.get(matrix.name)].append(matrix)
    rules = tuple(row for name in recipe.rules for row in _summaries(name, options[name], taken[name], draft, limits))
    kept = [name for name, fate in fates.items() if fate.kind in ("copied", "converted")]
    loose = sum(map(draft.unquantized_bytes, draft.unstacked))
    output_bytes = sum(limits.plain_bytes(source, name) for name in kept) + loose
    output_bytes += sum(rule.nbytes for rule in rules if options[rule.name])
    output_bytes += _KV_SCALE_BYTES * len(source.attention_blocks) if recipe.calibrates_kv else 0
    overhead_bytes = limits.overhead_bytes(draft)
    plan = Plan(
        source,
        recipe,
        draft.choices,
        draft.kept,
        draft.convolutions,
        export=limits.name,
        fates=fates,
        rules=rules,
        serve=serve,
        verdicts=answers,
        warnings=(*source.notes, *_warnings(draft, fates, serve, answers), *limits.warnings(draft)),
        parameters=sum(math.prod(source.tensors[name].shape) for name in fates if fates[name].kind != "dropped"),
        source_bytes=sum(map(nbytes, source.originals.values())),
        output_bytes=output_bytes + overhead_bytes,
        overhead_bytes=overhead_bytes,
        invocation=limits.invocation(draft),
    )
    return plan.noting(_budget_note(Budget(plan, limits))) if recipe.has_budget else plan


def _way_out(verdict: Verdict) -> str:
    start = f"Use a tp of {' or '.join(map(str, verdict.tp_sizes))}, change" if verdict.tp_sizes else "Change"
    return f"{start} the rules, or set recipe.serve=[] to write it all the same."


def _budget_note(budget: Budget) -> str:
    return (
        f"These rules are the floor, at {budget.floor_bits:.2f} bits for each weight that they take. The run measures "
        f"the model, and spends up to {budget.spare / 1e6:,.1f} MB more to reach {budget.asked}."
    )


def _refuse(problems: Iterable[str]) -> None:
    if lines := list(problems):
        raise QuantizeError("\n".join(lines))


def _choice(name: str, rule: Rule, recipe: Recipe, limits: Limits) -> Choice | None:
    if rule.scheme == "none":
        return None
    asked = rule.calibrator or recipe.calibrator
    try:
        scheme = limits.scheme(rule, recipe)
        chain = get_chain(asked, scheme, recipe.calibrator_options())
    except ValueError as error:
        raise QuantizeError(f"Rule {name!r}: {error}.") from None
    if chain.last.adapt(scheme) != scheme:
        raise QuantizeError(f"Rule {name!r}: the {limits.name} export cannot store what {chain.last.name} makes.")
    input_amax = recipe.input_amax if scheme.activations == "static" else None
    return Choice(name, scheme, chain, rule.scale_encoding, input_amax, asked == (BEST,))


def _draft(recipe: Recipe, source: Weights, wanted: Mapping[str, Choice], limits: Limits) -> Draft:
    kept, convolutions, misfits = {}, {}, defaultdict(list)
    fitted = {name: limits.fitted(source, recipe, source.matrices[name], choice) for name, choice in wanted.items()}
    for name, choice in fitted.items():
        matrix = source.matrices[name]
        if isinstance(choice, str):
            kept[name] = choice
        elif matrix.role == "conv":
            kept[name], convolutions[name] = "no engine reads a quantized convolution", choice
        elif len(matrix.shape) != 2 or matrix.tensor == name:
            kept[name] = "it is not the weight of a linear layer"
        elif matrix.tied and not limits.quantizes_tied_head:
            kept[name] = "it is tied to the embedding table and is stored with it"
        elif matrix.keep and _is_kept(matrix.keep, choice, recipe, limits):
            kept[name] = matrix.keep.reason
        elif _is_spared(matrix, choice, recipe):
            kept[name] = "engines absorb it into the attention when they decode, where its input cannot be rounded"
        elif matrix.shape[1] % choice.scheme.block:
            width, scheme = matrix.shape[1], choice.scheme
            misfits[f"its input width {width} is no multiple of {scheme.label}'s {scheme.block}"].append(name)
    if recipe.misfit == "error":
        _refuse(
            f"{', '.join(condense(names))}: {reason}. Use another scheme there, or set recipe.misfit=copy."
            for reason, names in misfits.items()
        )
    kept |= {name: reason for reason, names in misfits.items() for name in names}
    # Engines run a block's experts as one layer, so one misfit keeps them all.
    for block in source.expert_blocks.values():
        if any(matrix.name in kept for matrix in block):
            for matrix in (matrix for matrix in block if matrix.name in wanted):
                kept.setdefault(matrix.name, "other matrices of its expert block do not fit the scheme")
    choices = {name: choice for name, choice in fitted.items() if name not in kept and not isinstance(choice, str)}
    return _without_needless_fits(Draft(source, recipe, choices, kept, convolutions))


def _without_needless_fits(draft: Draft) -> Draft:
    """Let `best` do without data in MTP layers, which are never run, and where the source's codes can be kept."""

    @cache
    def plain(choice: Choice) -> Choice:
        chain = get_chain(without_data(choice.scheme), choice.scheme, draft.recipe.calibrator_options())
        return replace(choice, chain=chain)

    groups = (group for group in draft.groups.values() if group[0].part == "mtp" or draft.may_keep_codes(group))
    names = (matrix.name for group in groups for matrix in group)
    changed = {name: plain(draft.choices[name]) for name in names if draft.choices[name].is_best}
    return replace(draft, choices={**draft.choices, **changed}) if changed else draft


def _is_kept(row: KeepRow, choice: Choice, recipe: Recipe, limits: Limits) -> bool:
    if row.kind == "plain":
        return "vllm" in limits.default_serve and not recipe.rules[choice.rule].names
    return row.kind == "spare" or choice.scheme.activations != "none"


def _is_spared(matrix: Matrix, choice: Choice, recipe: Recipe) -> bool:
    rounds_input = choice.scheme.activations != "none"
    return recipe.keep_kv_b_proj and matrix.is_absorbed and rounds_input and not recipe.rules[choice.rule].names


def _problems(draft: Draft) -> Iterator[str]:
    matrices = draft.source.matrices
    if not draft.choices:
        roles = sorted({f"{m.role} ({m.part})" for m in matrices.values() if m.role})
        why = "".join(f" A selected matrix is kept because {reason}." for reason in sorted(set(draft.kept.values())))
        yield f"The recipe quantizes nothing in {draft.source.files.name}. Its roles are: {', '.join(roles)}.{why}"
    blind = [name for name, choice in draft.choices.items() if matrices[name].part == "mtp" and choice.needs_data]
    if blind:
        yield (
            f"{some(condense(blind))} would need calibration data, but transformers never runs MTP layers. "
            "Use a scheme and calibrator that need none there, such as nvfp4_w4a16 or mxfp8 with mse."
        )
    if draft.recipe.roleless == "error" and (roleless := _too_many_roleless(draft)):
        yield roleless
    if draft.recipe.kv_cache != "none" and not draft.source.attention_blocks:
        yield "The model has no attention layer, and so no KV cache. Set recipe.kv_cache=none."
    elif draft.recipe.kv_format == "nvfp4" and (fault := nvfp4_fault(draft.source)):
        yield f"An NVFP4 KV cache {fault}. Set recipe.kv_cache to fp8 or none."
    if draft.recipe.input_amax and not any(choice.input_amax for choice in draft.distinct_choices):
        yield "recipe.input_amax is for static input scales, as in nvfp4 and fp8, and no rule has one. Leave it out."


def _too_many_roleless(draft: Draft) -> str | None:
    source = draft.source
    sizes = {
        matrix.name: draft.unquantized_bytes(matrix)
        for matrix in source.matrices.values()
        if matrix.part == "text" and matrix.layer is not None and not matrix.keep and 1 not in matrix.shape
        if not matrix.is_lookup_table
    }
    named = rule_of_each(draft.recipe.rules, source) if any(not source.matrices[name].role for name in sizes) else {}
    left = [name for name in sizes if not (source.matrices[name].role or name in named or name in draft.choices)]
    share = sum(sizes[name] for name in left) / max(sum(sizes.values()), 1)
    if share <= _MOST_ROLELESS or not source.config:
        return None
    return (
        f"{share:.0%} of the bytes of the decoder's matrices would stay unquantized, because no role is known for "
        f"{some(condense(left))}. Take them with a rule's names, or set recipe.roleless=copy."
    )


def assignment_of(draft: Draft, export: str) -> Assignment:
    schemes = {name: choice.scheme for name, choice in draft.choices.items()}
    encoded = frozenset(name for name, choice in draft.choices.items() if choice.scale_encoding)
    recipe, has_cache = draft.recipe, draft.recipe.kv_cache != "none"
    return Assignment(export, draft.source, schemes, encoded, has_cache, recipe.calibrates_kv, recipe.kv_format)


def _fates(draft: Draft) -> dict[str, Fate]:
    source = draft.source
    fates = dict.fromkeys(source.tensors, Fate("copied"))
    for name, tensor in source.tensors.items():
        if isinstance(tensor, Derived):
            fates[name] = Fate("converted", f"it is {tensor.origin}, and no rule takes it")
    fates |= {name: Fate("dropped", reason) for name, reason in source.dropped.items()}
    for matrix in source.matrices.values():
        if matrix.tied:
            if f"{matrix.name}.weight" in fates:
                fates[f"{matrix.name}.weight"] = Fate("dropped", f"a second copy of {matrix.tensor}")
        elif matrix.name in draft.choices:
            fates[matrix.tensor] = Fate("quantized")
        elif matrix.name in draft.kept:
            fates[matrix.tensor] = Fate(fates[matrix.tensor].kind, draft.kept[matrix.name])
    split = Fate("quantized", "split by expert; the matrices that no rule takes keep their values")
    return fates | {matrix.tensor: split for matrix in draft.unstacked}


def _summaries(
    name: str, choice: Choice | None, taken: list[Matrix], draft: Draft, limits: Limits
) -> list[RuleSummary]:
    """Summarize a rule once for each scheme and chain that its matrices have in the end."""
    by_scheme = defaultdict(list)
    for matrix in taken:
        own = draft.choices[matrix.name] if choice else None
        by_scheme[own and (own.scheme.label, own.chain.label)].append(matrix)
    parts = [(draft.choices[group[0].name] if choice else None, tuple(group)) for group in by_scheme.values()]
    return [_summary(name, fitted, matrices, draft, limits) for fitted, matrices in parts or [(choice, ())]]


def _summary(name: str, choice: Choice | None, taken: tuple[Matrix, ...], draft: Draft, limits: Limits) -> RuleSummary:
    sizes = (limits.nbytes(m, draft.choices[m.name]) if choice else draft.unquantized_bytes(m) for m in taken)
    scheme, calibrator = (choice.scheme.label, choice.chain.label) if choice else ("none", "")
    return RuleSummary(name, scheme, calibrator, taken, sum(math.prod(m.shape) for m in taken), sum(sizes))


def _warnings(
    draft: Draft, fates: Mapping[str, Fate], serve: tuple[str, ...], answers: Mapping[str, Verdict]
) -> Iterator[str]:
    listed = defaultdict(list)
    for name, reason in draft.kept.items():
        kind = fates[draft.source.matrices[name].tensor].kind
        if kind != "dropped" and not (draft.source.matrices[name].tied and kind == "quantized"):
            listed[f"Kept unquantized, because {reason}"].append(name)
    for matrix in draft.source.matrices.values():
        if not matrix.role and matrix.name not in draft.choices and fates[matrix.tensor].kind == "copied":
            listed["Copied, because no role is known for them"].append(matrix.name)
    for name, fate in fates.items():
        if fate.kind == "converted" and isinstance(tensor := draft.source.tensors[name], Encoded):
            why = f"Written as {dtype_name(tensor.dtype)}, because they are {tensor.origin} and no rule takes them"
            listed[why].append(name)
    for group in draft.groups.values():
        for matrix in group:
            coded, choice = draft.source.encoded(matrix), draft.choices[matrix.name]
            if coded and coded.bits < 8 and (choice.chain.folds or not draft.may_keep_codes(group)):
                why = f"Rounded a second time, from {coded.origin} to {choice.scheme.label}, which adds to their error"
                listed[why].append(matrix.name)
    yield from (f"{why}: {', '.join(condense(names))}" for why, names in listed.items())
    yield from tuning.warnings(draft)
    if draft.unties:
        yield "lm_head is quantized, so it is no longer tied to the embeddings: tie_word_embeddings becomes false."
    for engine in serve:
        if answers[engine].status == "unknown":
            yield f"Whether {engine} can serve this is unknown: {'; '.join(answers[engine].reasons)}."
