"""What a proposer has done. Everything here is known to the host, so counting never waits for the device."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, get_args

from graph_proposer.reasons import Fallback

Arm = Literal["graph", "control"]
AuditResult = Literal["passed", "mismatch", "skipped"]
StockMode = Literal["full", "piecewise", "eager"]
Series = tuple[str, ...]  # a metric's name, then the value of each of its labels


class Metric(NamedTuple):
    labels: Sequence[str]
    description: str
    # Label values whose series start at 0. One that first appears at 19 shows Prometheus no increase of 19.
    known: Sequence[str] = ()


COUNTERS = {
    "replays": Metric(["bucket"], "Draft rounds that ran as one graph replay."),
    "fallbacks": Metric(["reason"], "Proposals that did eager work.", [reason.label for reason in Fallback]),
    "padded_rows": Metric(["bucket"], "Rows of replayed graphs that held no request."),
    "audits": Metric(["result"], "Verdicts on graphs, from comparing them with eager rounds.", get_args(AuditResult)),
    "captures": Metric([], "Attempts to capture a draft graph."),
    "stock_rounds": Metric(["mode"], "Rounds that vLLM's stock speculator drafted.", get_args(StockMode)),
    "control_rows": Metric(["arm"], "Verified drafts of stock's graphs, and of eager control rounds.", get_args(Arm)),
    "control_accepted": Metric(["arm"], "Draft tokens that the target accepted in those rows.", get_args(Arm)),
    "lookup_rows": Metric([], "Drafts that lookup replaced, one for each request and round."),
}
GAUGES = {
    "backend": Metric(["backend", "reason"], "1 for the backend that drafts, and why if it is not the one asked for."),
    "self_check": Metric(["result"], "1 for the way that the start-up check ended."),
    "graphs": Metric(["bucket"], "1 for each bucket that has a graph."),
    "info": Metric(["version", "method", "k", "options"], "1, with graph-proposer's version and settings."),
}


class Counts:
    """A prefill that is ingested eagerly and then replays counts as both a replay and a fallback."""

    def __init__(
        self, publish: Callable[[Series, int], None] | None = None, log: Callable[["Counts"], None] | None = None
    ) -> None:
        """`publish` is given each series as it appears or changes. `log` decides when a line is due."""
        self._publish = publish
        self._log = log
        self.values: dict[Series, int] = {}
        self.backend = ""
        for name, metric in COUNTERS.items():
            for series in [(name, value) for value in metric.known] if metric.labels else [(name,)]:
                self._set(series, 0)

    def of(self, name: str) -> Counter[str]:
        """Returns one counter's values that are above 0, by their label. With no label, the key is empty."""
        return +Counter({"".join(labels): value for (each, *labels), value in self.values.items() if each == name})

    def replay(self, bucket: int) -> None:
        self._add("replays", str(bucket))

    def fallback(self, reason: Fallback) -> None:
        self._add("fallbacks", reason.label)

    def padding(self, bucket: int, rows: int) -> None:
        self._add("padded_rows", str(bucket), amount=rows)

    def audit(self, result: AuditResult) -> None:
        self._add("audits", result)

    def capture(self) -> None:
        self._add("captures")

    def stock_round(self, mode: StockMode) -> None:
        self._add("stock_rounds", mode)

    def control_rows(self, arm: Arm, rows: int, accepted: int) -> None:
        self._add("control_rows", arm, amount=rows)
        self._add("control_accepted", arm, amount=accepted)

    def lookup_rows(self, rows: int) -> None:
        self._add("lookup_rows", amount=rows)

    def serving_with(self, buckets: Sequence[int]) -> None:
        """Records which buckets have a graph now."""
        self._raise_only("graphs", [(str(bucket),) for bucket in buckets])
        for name in (name for name, metric in COUNTERS.items() if metric.labels == ["bucket"]):
            for bucket in buckets:
                self._add(name, str(bucket), amount=0)

    def drafting_on(self, backend: str, reason: str, self_check: str) -> None:
        """Records the backend that drafts, why it is not the one asked for, and the self-check's result.

        An empty `backend` means that nothing drafts at present.
        """
        self.backend = backend
        self._raise_only("backend", [(backend, reason)] if backend else [])
        self._raise_only("self_check", [(self_check,)] if backend else [])

    def configured(self, version: str, method: str, k: int, options: str) -> None:
        self._raise_only("info", [(version, method, str(k), options)])

    def log_if_due(self) -> None:
        if self._log:
            self._log(self)

    def _add(self, *series: str, amount: int = 1) -> None:
        self._set(series, self.values.get(series, 0) + amount)

    def _raise_only(self, gauge: str, labels: Sequence[tuple[str, ...]]) -> None:
        raised = [(gauge, *each) for each in labels]
        for series in [series for series in self.values if series[0] == gauge] + raised:
            self._set(series, int(series in raised))

    def _set(self, series: Series, value: int) -> None:
        self.values[series] = value
        if self._publish:
            self._publish(series, value)
