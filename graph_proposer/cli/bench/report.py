"""A benchmark's results, as a table, JSON or a chart."""

import argparse
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from graph_proposer.cli.bench.timing import Timing
from graph_proposer.cli.output_files import chart


@dataclass
class Case:
    name: str
    contenders: dict[str, Timing]  # the baseline comes first
    floor_ms: float | None = None  # a prompt has none, since arithmetic bounds its time and memory does not
    dispatcher_us: float | None = None

    def speedup(self, contender: str) -> float:
        return next(iter(self.contenders.values())).median_ms / self.contenders[contender].median_ms


@dataclass
class Report:
    setup: dict[str, object]
    start_up_s: dict[str, float] = field(default_factory=dict)
    cases: list[Case] = field(default_factory=list)

    @staticmethod
    def describing(args: argparse.Namespace) -> "Report":
        device = torch.get_device_module()
        cpu = f"{torch.cpu.get_capabilities().get('cpu_name', 'CPU')} ({torch.backends.cpu.get_cpu_capability()})"
        setup = {
            "head": args.head or f"{args.shape} (random, stored in {args.stored})",
            "method": args.method,
            "device": device.get_device_name() if torch.accelerator.is_available() else cpu,
            "threads": torch.get_num_threads(),
            "clock": "the thread's CPU time" if args.cpu_time else None,
            "torch": torch.__version__,
            **{name: getattr(args, name) for name in ("dtype", "k", "quantization", "window", "rounds")},
        }
        return Report({name: value for name, value in setup.items() if value is not None})

    def table(self) -> str:
        rows = [("case", "contender", "median ms", "quartiles", "speed-up", "floor ms", "x floor")]
        for case in self.cases:
            for name, (median, lower, upper) in case.contenders.items():
                floor = (f"{case.floor_ms:.2f}", f"{median / case.floor_ms:.2f}") if case.floor_ms else ("", "")
                quartiles = f"{lower:.2f}-{upper:.2f}"
                rows.append((case.name, name, f"{median:.2f}", quartiles, f"{case.speedup(name):.2f}x", *floor))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            [
                ", ".join(f"{name}: {value}" for name, value in self.setup.items()),
                *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
                *(f"dispatcher, {case.name}: {case.dispatcher_us:.0f} us" for case in self.cases if case.dispatcher_us),
                *(f"start-up, {name}: {seconds:.1f} s" for name, seconds in self.start_up_s.items()),
            ]
        )

    def json(self) -> str:
        report = asdict(self)
        for entry, case in zip(report["cases"], self.cases, strict=True):
            entry["contenders"] = {
                name: timing._asdict() | {"speedup": case.speedup(name)} for name, timing in case.contenders.items()
            }
        return json.dumps(report, indent=2) + "\n"

    def draw(self, path: Path) -> None:
        bars = sum(len(case.contenders) + 1.5 for case in self.cases)
        title = "{head}, {dtype}, k={k}, {device}".format_map(self.setup)
        with chart(path, title, inches=(8, 0.7 + 0.36 * bars), rows=len(self.cases)) as plots:
            for axes, case in zip(plots, self.cases, strict=True):
                medians = {name: timing.median_ms for name, timing in case.contenders.items()}
                colours = ["#9aa0a6"] + ["#1a73e8"] * (len(medians) - 1)
                labels = [f"{median:.1f} ms ({case.speedup(name):.1f}x)" for name, median in medians.items()]
                axes.bar_label(axes.barh(list(medians), list(medians.values()), color=colours), labels, padding=4)
                if case.floor_ms:
                    axes.axvline(case.floor_ms, color="black", linestyle=":", label="memory floor")
                    axes.legend(loc="lower right")
                axes.set_title(case.name)
                axes.invert_yaxis()
                axes.margins(x=0.25)
                axes.set_xticks([])
                axes.spines["bottom"].set_visible(False)
