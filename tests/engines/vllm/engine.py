"""The whole of `vllm.LLM` on a CPU, in float32, with stand-ins for its compiled kernels."""

import gc
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from unittest import mock

import torch
from torch.nn.functional import cross_entropy

from tests.engines.vllm.environment import importable
from tests.engines.vllm.stand_ins import DEQUANTIZED

STAND_INS = ("machine", "runner", "attention", "linear_attention", "linear", "experts")


@contextmanager
def on_cpu(folder):
    """Patch vLLM to run on a CPU. `serve` works only inside this context."""
    with ExitStack() as stack:
        stack.enter_context(importable(folder))
        for name in STAND_INS:
            for patch in import_module(f"tests.engines.vllm.stand_ins.{name}").patches():
                stack.enter_context(patch)
        yield


@contextmanager
def serve(checkpoint, *, length=128, cache_bytes=2**25, **options):
    """Yield an engine that takes the quantization and the KV cache's type from the checkpoint alone."""
    from vllm import LLM

    # vLLM collects garbage many times as it starts and stops, which takes longer than a tiny model's whole test.
    with mock.patch.multiple(gc, collect=lambda *_: 0, freeze=lambda: None):
        llm = LLM(
            str(checkpoint),
            dtype="float32",
            enforce_eager=True,
            compilation_config={"custom_ops": ["none"]},
            kernel_config={"enable_jit_warmup": False},
            kv_cache_memory_bytes=cache_bytes,
            max_model_len=length,
            max_num_seqs=16,
            max_logprobs=-1,
            enable_prefix_caching=False,
            use_tqdm_on_load=False,
            **options,
        )
        try:
            yield Engine(llm)
        finally:
            llm.llm_engine.engine_core.shutdown()
            DEQUANTIZED.clear()  # vLLM's reference cycles would keep gigabytes of them alive


@dataclass(frozen=True)
class Answer:
    """`ids` are the prompt's and then the answer's. Log-probabilities are [positions, vocabulary]."""

    ids: torch.Tensor
    text: str
    prompt_logprobs: torch.Tensor | None
    """Row i follows token i."""
    logprobs: torch.Tensor
    """Row i gave the answer's token i. The first comes from the prompt's pass, and the rest from decoding."""


class Engine:
    def __init__(self, llm):
        self.llm = llm
        (self.model,) = llm.apply_model(lambda model: model)

    def answer(self, prompts, tokens, score_prompts=False):
        """Answer all prompts greedily, in one batch. A prompt is a tensor of token ids, or anything that vLLM takes."""
        outputs = self._generate(
            prompts, tokens, logprobs=-1, prompt_logprobs=-1 if score_prompts else None, flat_logprobs=True
        )
        return [self._answer(output, score_prompts) for output in outputs]

    def prompt_logits(self, ids):
        """Return the logits [len(ids), vocabulary] through a hook, since vLLM reports one Python object a number."""
        seen = []
        with self.model.logits_processor.register_forward_hook(lambda *call: seen.append(call[-1].clone())):
            (output,) = self._generate([ids], 1, prompt_logprobs=0)
        (logits,) = (rows for rows in seen if len(rows) == len(ids))
        reported = [row[token].logprob for row, token in zip(output.prompt_logprobs[1:], ids[1:].tolist(), strict=True)]
        losses = cross_entropy(logits[:-1], ids[1:], reduction="none")
        assert torch.allclose(-losses, torch.tensor(reported), atol=1e-3), "these are not the logits that vLLM used"
        return logits

    def _generate(self, prompts, tokens, **options):
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": item.tolist()} if torch.is_tensor(item) else item for item in prompts]
        sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options)
        return self.llm.generate(prompts, sampling, use_tqdm=False)

    def _answer(self, output, score_prompt):
        (completion,) = output.outputs
        return Answer(
            torch.tensor([*output.prompt_token_ids, *completion.token_ids]),
            self.llm.get_tokenizer().decode(completion.token_ids),
            _table(output.prompt_logprobs[1:]) if score_prompt else None,
            _table(completion.logprobs),
        )


def _table(rows):
    """Return [positions, vocabulary] from vLLM's rows, which list the chosen token and then all tokens by rank."""
    tokens, logprobs = (
        torch.tensor(column[:]).view(len(rows), -1)[:, 1:] for column in (rows.token_ids, rows.logprobs)
    )
    return torch.full_like(logprobs, torch.nan).scatter(1, tokens, logprobs)
