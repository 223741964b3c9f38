"""What a check found."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

_LABELS = {"aux_layers": "aux layers", "rope": "RoPE"}
# vLLM runs a draft that has only these faults, though badly. With any other it may fail to load the draft, or crash.
_HARMLESS_TO_VLLM = "ignored_setting", "ignored_tensors", "ambiguous_setting", "aux_order", "missing_d2t", "not_finite"


@dataclass
class Problem:
    severity: Literal["fault", "warning"]
    code: str
    message: str
    cure: str
    stops_start_up: bool

    def __str__(self) -> str:
        return f"{self.message} {self.cure}"


@dataclass
class Report:
    target: str
    head: str
    family: str | None = None
    facts: dict[str, dict[str, Any]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    overrides: dict[str, Any] = field(default_factory=dict)  # what start-up sets in the head's config
    is_past_a_limit: bool = False
    draft_tokens: frozenset[int] | None = None  # the target's ids that `d2t` maps to, if the head has one
    _without_overrides: dict[str, Problem] = field(default_factory=dict)  # by the message of each override's warning

    def fact(self, topic: str, summary: str, **values: Any) -> None:
        self.facts[topic] = {"summary": summary, **values}

    def fault(self, code: str, message: str, cure: str, *, stops_start_up: bool = True) -> None:
        self.problems.append(Problem("fault", code, message, cure, stops_start_up))

    def warn(self, code: str, message: str, cure: str) -> None:
        self.problems.append(Problem("warning", code, message, cure, False))

    def override(self, code: str, evidence: str, key: str, value: Any, cure: str) -> None:
        self.overrides[key] = value
        setting = f"{json.dumps(key)} to {json.dumps(value)}"
        message = f"{evidence}, so graph-proposer sets {setting} at start-up."
        self.warn(code, message, cure)
        needs_us = f'Put "graph_" before the method, and graph-proposer sets {setting}.'
        self._without_overrides[message] = Problem("fault", code, f"{evidence}.", needs_us, stops_start_up=False)

    def leave_to_stock(self) -> None:
        """For a server without our prefix, which neither corrects nor refuses a draft."""
        self.problems = [self._without_overrides.get(problem.message, problem) for problem in self.problems]
        self.overrides = {}
        for problem in self.problems:
            problem.stops_start_up = False

    def waive_refusals(self) -> None:
        """For `check_checkpoint: false`."""
        for problem in self.refusals:
            problem.stops_start_up = False
            if problem.code in _HARMLESS_TO_VLLM:
                problem.severity = "warning"

    @property
    def refusals(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.stops_start_up]

    @property
    def ok(self) -> bool:
        return all(problem.severity != "fault" for problem in self.problems)

    def json(self) -> str:
        header = {"ok": self.ok, "target": self.target, "head": self.head, "family": self.family}
        findings: dict[str, object] = {"served": self.facts.get("served"), "overrides": self.overrides}
        findings |= {"problems": list(map(asdict, self.problems))}
        return json.dumps(header | self.facts | findings, indent=2)

    def text(self) -> str:
        rows = {"target": repr(self.target), "head": repr(self.head), "family": self.family or "unknown"}
        rows |= {_LABELS.get(topic, topic): fact["summary"] for topic, fact in self.facts.items()}
        lines = [f"{label:<12}{value}" for label, value in rows.items()]
        for problem in sorted(self.problems, key=lambda problem: problem.severity):
            lines += ["", f"{problem.severity.upper():<12}{problem.message}", f"{'  cure':<12}{problem.cure}"]
        faults = sum(problem.severity == "fault" for problem in self.problems)
        return "\n".join([*lines, "", f"{count(faults, 'fault')}, {count(len(self.problems) - faults, 'warning')}"])


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some(names: Iterable[str]) -> str:
    """Quoted, since a checkpoint's author chose them."""
    quoted = list(map(repr, names))
    return ", ".join(quoted[:4]) + (f" and {len(quoted) - 4} more" if len(quoted) > 4 else "")


def size(nbytes: int) -> str:
    unit, name = (2**30, "GiB") if nbytes >= 2**30 else (2**20, "MiB") if nbytes >= 2**20 else (2**10, "KiB")
    return f"{nbytes / unit:.1f} {name}"
