"""KL from a real model's source over the whole vocabulary, on the tokens that a run's own scores use."""

import math
from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM

from quantize import data
from quantize.source.files import locate

# The first token of each sample is not predicted, which leaves 8,192.
SAMPLES, SEQ_LEN = 32, 257
ENGINE = {"length": 2 * SEQ_LEN, "cache_bytes": 2**29}
CALIBRATION = ("calib.samples=16", "calib.seq_len=256")
SCORING = (f"eval.samples={SAMPLES}", f"eval.seq_len={SEQ_LEN}", "eval.fixtures=false")


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float

    @classmethod
    def of(cls, by_sample):
        """The tokens of one sample are not independent, so the standard error is taken across samples."""
        return cls(by_sample.mean().item(), by_sample.std().item() / math.sqrt(len(by_sample)))

    def __str__(self):
        return f"{self.mean:.4f} ± {self.error:.4f}"


@torch.no_grad()
def logprobs(model, ids):
    """Return a transformers model's log-probabilities [samples, length - 1, vocabulary] for `ids`."""
    return torch.cat([model(rows).logits[:, :-1].log_softmax(-1) for rows in ids.split(8)])


def kl(expected, got):
    """Return each sample's KL, as the mean over its positions."""
    return torch.stack([(p.exp() * (p - q)).sum(-1).mean() for p, q in zip(expected, got, strict=True)])


class Source:
    """The source model as stock transformers runs it, in float32."""

    def __init__(self, name, text):
        files = locate(name)
        for file in (file for file in files.sizes if file.startswith("model") and ".safetensors" in file):
            files.path(file)
        folder = files.folder()
        samples = data.scoring(str(text), data.Encoder(folder), samples=SAMPLES, seq_len=SEQ_LEN)
        self.record = samples.record
        self.ids = torch.cat([batch.inputs["input_ids"] for batch in samples.batches])
        self._folder = folder
        self.logprobs = logprobs(self.load(), self.ids)

    def load(self):
        """Load the model anew, so that it is never in memory while an engine is."""
        return AutoModelForCausalLM.from_pretrained(self._folder, dtype=torch.float32).eval()

    def served_kl(self, engine):
        return kl(self.logprobs, (engine.prompt_logits(ids)[:-1].log_softmax(-1) for ids in self.ids))

    def reported_kl(self, metrics):
        """Return the KL in a run's metrics, which must have been scored on the same tokens."""
        scores = metrics["eval"]["scores"]
        assert metrics["eval"]["data"]["sha256"] == self.record["sha256"]
        assert scores["tokens"] == self.ids[:, 1:].numel()
        return Estimate(scores["kl"], scores["kl_stderr"])
