"""This module defines the findings and the report that `check` returns."""

import dataclasses
import html
import textwrap
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Finding:
    """A finding is one mistake that `check` has found.

    Attributes:
        code: The name of this kind of mistake.
        severity: An error is wrong. A warning is probably wrong, but could be meant.
        message: Where the mistake is, and the evidence for it.
        fix: What to change.
    """

    code: str
    severity: Literal["error", "warning"]
    message: str
    fix: str


class NotRun(Exception):
    """A rule cannot judge this program. The text says why."""


def error(message: str, fix: str) -> Finding:
    """Make a finding of an error. It gets the rule's name as its code."""
    return Finding("", "error", message, fix)


def warning(message: str, fix: str) -> Finding:
    return Finding("", "warning", message, fix)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """A report is what `check` returns. Print it to read it.

    Attributes:
        findings: The mistakes that were found. Causes come before their symptoms.
        passed: The codes of the rules that found nothing.
        not_run: For each rule that could not judge the program, the reason.
        raised: The rules that were not run because they met an exception.
        timed_out: The rules that were not run because the time ran out.
    """

    findings: list[Finding]
    passed: list[str]
    not_run: dict[str, str]
    raised: list[str] = dataclasses.field(default_factory=list)
    timed_out: list[str] = dataclasses.field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether no finding is an error, and no rule has raised. There may be warnings."""
        return not self.raised and all(finding.severity != "error" for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    @property
    def summary(self) -> str:
        errors = sum(finding.severity == "error" for finding in self.findings)
        return (
            f"{_counted(errors, 'error')}, {_counted(len(self.findings) - errors, 'warning')}; "
            f"{_counted(len(self.passed), 'rule')} passed, {len(self.not_run)} not run"
            + f"; {_counted(len(self.raised), 'rule')} raised" * bool(self.raised)
            + f"; the time ran out before {len(self.timed_out)}" * bool(self.timed_out)
        )

    def _not_run_lines(self) -> list[str]:
        rules: dict[str, list[str]] = {}
        for code, reason in self.not_run.items():
            rules.setdefault(reason, []).append(code)
        return [f"Not run, as {reason}: {', '.join(codes)}" for reason, codes in rules.items()]

    def __repr__(self) -> str:
        def wrapped(text: str, first: str = "  ") -> str:
            return textwrap.fill(
                text, 100, initial_indent=first, subsequent_indent="  ", break_long_words=False
            )

        blocks = [
            f"{f.severity.upper()} {f.code}\n{wrapped(f.message)}\n{wrapped(f'Fix: {f.fix}')}"
            for f in self.findings
        ]
        return "\n\n".join(
            [
                self.summary,
                *blocks,
                *(wrapped(unread_reason, "") for unread_reason in self._not_run_lines()),
            ]
        )

    def _repr_html_(self) -> str:
        colours = {"error": "#d33", "warning": "#c80"}
        blocks = [
            f'<p style="border-left: 4px solid {colours[f.severity]}; padding-left: 0.7em">'
            f"<b>{f.severity.upper()}</b> <code>{f.code}</code><br>{html.escape(f.message)}"
            f"<br><b>Fix:</b> {html.escape(f.fix)}</p>"
            for f in self.findings
        ]
        gaps = [
            f"<p><small>{html.escape(unread_reason)}</small></p>"
            for unread_reason in self._not_run_lines()
        ]
        return "".join([f"<p><b>{self.summary}</b></p>", *blocks, *gaps])
