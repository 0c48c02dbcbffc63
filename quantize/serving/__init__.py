"""Whether each serving engine can serve an assignment. The plan and `verify` ask the same rules."""

from quantize.serving.assignment import Assignment, Verdict
from quantize.serving.rules import verdicts

__all__ = ["Assignment", "Verdict", "verdicts"]
