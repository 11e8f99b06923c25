"""The table that `pytest -m published` ends with."""


def table_of(reports):
    """Return its lines, given pytest's reports. A model that was skipped is not run, and never passed."""
    rows = []
    for report in reports:
        found = dict(getattr(report, "user_properties", ()))
        if report.when == "call" and "model" in found:
            reason = report.longrepr[2].removeprefix("Skipped: ") if report.skipped else ""
            verdict = {"passed": "Passed", "failed": "**Failed**", "skipped": f"Not run: {reason}"}[report.outcome]
            rows.append(f"| {found['model']} | {found.get('tokens', '')} | {found.get('divergence', '')} | {verdict} |")
    head = [
        "| Model | Tokens as in transformers, exact mode | KL divergence, default mode | Result |",
        "|---|---|---|---|",
    ]
    return [*head, *sorted(rows)] if rows else []
