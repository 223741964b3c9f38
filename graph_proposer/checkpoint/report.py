"""What a check found."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from graph_proposer.checkpoint.inventory import Inventory
from graph_proposer.checkpoint.policy import Action, Finding, Needs

_LABELS = {"aux_layers": "aux layers", "rope": "RoPE"}
_FIELDS_OF_A_PROBLEM = "severity", "code", "message", "cure", "stops_start_up"


@dataclass
class Problem:
    finding: Finding
    severity: Literal["fault", "warning"]
    message: str
    cure: str
    stops_start_up: bool

    @property
    def code(self) -> str:
        return self.finding.code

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
    inventory: Inventory | None = None  # if the weights were read
    _without_overrides: dict[str, Problem] = field(default_factory=dict)  # by the message of each override's warning

    def fact(self, topic: str, summary: str, **values: Any) -> None:
        self.facts[topic] = {"summary": summary, **values}

    def add(self, finding: Finding, message: str, cure: str) -> None:
        severity: Literal["fault", "warning"] = "warning" if finding.action is Action.WARN else "fault"
        self.problems.append(Problem(finding, severity, message, cure, stops_start_up=finding.action is Action.REFUSE))

    def override(self, finding: Finding, evidence: str, key: str, value: Any, cure: str) -> None:
        """Notes that start-up sets `key` in the head's config."""
        self.overrides[key] = value
        setting = as_text({key: value})
        message = f"{evidence}, so graph-proposer sets {setting} at start-up."
        self.add(finding, message, cure)
        needs_us = f'Put "graph_" before the method, and graph-proposer sets {setting}.'
        self._without_overrides[message] = Problem(finding, "fault", f"{evidence}.", needs_us, stops_start_up=False)

    def keep_sure_refusals(self, *, is_known: bool, loads_these_files: bool) -> None:
        """Start-up only logs a fault that rests on something that this check lacked."""
        is_met = {Needs.NOTHING: True, Needs.KNOWN_CLASS: is_known, Needs.WEIGHTS: is_known and loads_these_files}
        for problem in self.problems:
            problem.stops_start_up &= is_met[problem.finding.needs]

    def leave_to_stock(self) -> None:
        """Makes this the report for a server without our prefix, which neither corrects nor refuses a draft."""
        self.problems = [self._without_overrides.get(problem.message, problem) for problem in self.problems]
        self.overrides = {}
        for problem in self.problems:
            problem.stops_start_up = False

    def waive_refusals(self) -> None:
        """Makes this the report for a server with `"check_checkpoint": false`."""
        for problem in self.refusals:
            problem.stops_start_up = False
            if problem.finding.is_harmless:
                problem.severity = "warning"

    @property
    def refusals(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.stops_start_up]

    @property
    def ok(self) -> bool:
        return all(problem.severity != "fault" for problem in self.problems)

    def json(self) -> str:
        header = {"ok": self.ok, "target": self.target, "head": self.head, "family": self.family}
        problems = [{name: getattr(problem, name) for name in _FIELDS_OF_A_PROBLEM} for problem in self.problems]
        findings = {"served": self.facts.get("served"), "overrides": self.overrides, "problems": problems}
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


def as_text(settings: dict[str, Any]) -> str:
    """Returns the words that follow "Set" in a cure, such as `"head_dim" to 32 and "mlp_bias" to true`."""
    return " and ".join(f"{json.dumps(key)} to {json.dumps(value)}" for key, value in settings.items())
