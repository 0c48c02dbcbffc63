"""The loop of a tuning: steps on the training text, and checks on the held-out text that choose the state to keep."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from quantize import heap
from quantize.data.sampling.holding_out import TuningText
from quantize.engine.compute import Compute
from quantize.engine.model.meta_model import MetaModel
from quantize.engine.ranks import ALONE, Communicator
from quantize.engine.record import TuningRecord
from quantize.engine.store.activations import ActivationStore
from quantize.engine.tuning.amounts import CHECKS, MOST_PASSES, batch_samples
from quantize.engine.tuning.journal import DAMAGED, Position, TuningJournal
from quantize.engine.tuning.optimizer import Optimizer
from quantize.engine.tuning.student import Student
from quantize.engine.tuning.teacher import Teacher
from quantize.engine.tuning.trainables import find_trainables
from quantize.errors import QuantizeError
from quantize.jsonfile import digest
from quantize.progress import log, progress
from quantize.source.tensors import Lazy
from quantize.source.weights import Weights

# The rates are for this many steps. More steps are smaller, so that their noise adds up to the same.
_USUAL_STEPS, _FEWEST_STEPS = 64, 16


class Tuned(NamedTuple):
    weights: Weights  # their tuned tensors are read from the tuning's folder
    record: TuningRecord
    warnings: list[str]


@dataclass(frozen=True)
class Tuning:
    """A tuning has its text, its amount and its means. It can be run on any quantized model of its source."""

    source: Weights
    text: TuningText
    tokens: int
    teacher_folder: Path  # for this source and this `compute` alone
    compute: Compute
    rate: float = 1.0
    seed: int = 0
    batch_size: int | None = None
    trust_remote_code: bool = False
    store: Callable[[], ActivationStore] = ActivationStore
    ranks: Communicator = ALONE

    def run(self, quantized: Weights, folder: Path, basis: object = None) -> Tuned:
        """Tune a model, going on from what `folder` holds. `basis` identifies the model. All ranks call it."""
        ranks, order = self.ranks, self._order()
        journal = TuningJournal(folder, digest([basis, self.text.sha256, len(order), self.rate, self.seed]), ranks)
        position, meta_model = journal.position, MetaModel(quantized, self.compute, self.trust_remote_code)
        if resumed := position.steps:
            log.info("Resuming: %s steps of tuning are reused.", f"{resumed:,}")
        with closing(self.store()) as store:
            optimizer = Optimizer(find_trainables(meta_model, self.rate), self.compute.device, store, ranks)
            if position.samples < len(order):
                teacher = self.teacher()
                student = Student(meta_model, optimizer, store, self._rows * self.text.length)
                with closing(optimizer), closing(student):
                    optimizer.start(journal.state(position.samples))
                    self._train(student, teacher, optimizer, journal, order)
        heap.trim()
        best = journal.state(position.best)
        tensors: dict[str, Lazy] = dict(optimizer.tuned(best)) if best else {}
        record = self._record(position, list(tensors), resumed)
        tuned = replace(quantized, tensors={**quantized.tensors, **tensors})
        return Tuned(tuned, record, [DAMAGED] if journal.was_damaged else [])

    def teacher(self) -> Teacher:
        """Return the source's distributions on the text, and first compute those that the folder lacks."""
        teacher = Teacher(
            self.source, self.teacher_folder, self.compute, self.trust_remote_code, self.store, self.ranks
        )
        teacher.learn([*self.text.held_out, *self.text.training], self.batch_size)
        return teacher

    @property
    def _rows(self) -> int:
        return batch_samples(self.text.length, self.batch_size, self.ranks.size)

    def _order(self) -> Tensor:
        """Return the indices of the samples to train on. Each pass over the text has an order of its own."""
        count, draws = len(self.text.training), torch.Generator().manual_seed(self.seed % 2**63)
        passes = [torch.randperm(count, generator=draws) for _ in range(MOST_PASSES)]
        return torch.cat(passes)[: math.ceil(self.tokens / self.text.length)]

    def _train(
        self, student: Student, teacher: Teacher, optimizer: Optimizer, journal: TuningJournal, order: Tensor
    ) -> None:
        position, total, rows = journal.position, len(order), self._rows
        size = rows * self.ranks.size
        peak_rate = math.sqrt(_USUAL_STEPS / max(total / size, _FEWEST_STEPS))
        with progress("Tuning", total) as advance:
            advance(-position.samples)
            if not position.checks:
                self._check(student, teacher, position)
            while (done := position.samples) < total:
                # The last step is filled up from the first, so that every rank has a batch.
                batch = self.text.training[order[(done + self.ranks.rank * rows + torch.arange(rows)) % total]]
                optimizer.begin_step(position.steps + 1, peak_rate * (1 - done / total))
                student.train(batch, teacher.read(batch))
                position.steps, position.samples = position.steps + 1, min(done + size, total)
                if CHECKS * position.samples // total > CHECKS * done // total:
                    self._check(student, teacher, position)
                if position.samples in (position.best, total) or journal.is_due():
                    journal.save(optimizer)
                advance(position.samples - done)

    def _check(self, student: Student, teacher: Teacher, position: Position) -> None:
        batches: Sequence[Tensor] = self.text.held_out.split(self._rows)
        here = [student.kl(batch, teacher.read(batch)) for batch in self.ranks.mine(batches, len)]
        kl = sum(self.ranks.gather(sum(map(float, here)))) / self.text.held_out.numel()
        if not position.samples and not math.isfinite(kl):
            raise QuantizeError(
                "The quantized model gives NaN or infinite logits, so it cannot be tuned. Give it more bits."
            )
        log.info("KL on the held-out text, after %s tokens: %.4g", f"{position.samples * self.text.length:,}", kl)
        position.add_check(kl if math.isfinite(kl) else None)

    def _record(self, position: Position, tensors: list[str], resumed: int) -> TuningRecord:
        length, kls = self.text.length, dict(position.checks)
        return TuningRecord(
            sha256=self.text.sha256,
            text_tokens=self.text.training.numel(),
            held_out_tokens=self.text.held_out.numel(),
            tokens=position.samples * length,
            steps=position.steps,
            resumed_steps=resumed,
            checks=[{"tokens": samples * length, "kl": kl} for samples, kl in position.checks],
            kept_tokens=position.best * length,
            start_kl=kls[0] or 0.0,
            kept_kl=kls[position.best] or 0.0,
            tensors=tensors,
        )
