"""Formats the output of `qvl perplexity`. Lines that llama-perplexity also prints keep its layout, for scripts."""

import json
from collections.abc import Iterator
from typing import Any

from qvl.evaluate.tally import Tally

COMPARISON_HEADING = (
    "chunk             PPL               ln(PPL(Q)/PPL(base))          KL Divergence              Δp RMS            "
    "Same top p"
)
_PERCENTILE_NAMES = {"100": "Maximum", "50": "Median ", "0": "Minimum"}


def running_line(tally: Tally, number: int, position: int | None) -> str:
    """Return the running figures to print after passage `number`.

    With a token `position`, the layout is that of `--ppl-output-type 1`.
    """
    means = tally.means()
    if "kl_divergence" in means:
        layouts = {"perplexity": "9.4f", "log_perplexity_ratio": "10.5f", "kl_divergence": "10.5f"}
        plain = [" ± ".join(f"{each:{layout}}" for each in means[name]) for name, layout in layouts.items()]
        shares = [
            " ± ".join(f"{100 * each:6.3f}" for each in means[name]) + " %"
            for name in ("rms_probability_change", "same_top_token")
        ]
        return "    ".join([f"{number:4}", *plain, *shares]) + "\n"
    if position is None:
        return f"[{number}]{means['perplexity'].value:.4f},"
    return f"{position:8}  {means['perplexity'].value:.4f}  {tally.loss.value:f}  {tally.loss.error:f}\n"


def closing_line(summary: dict[str, Any]) -> str:
    """Return the final perplexity with its standard error, for a run without a base model."""
    return f"Final estimate: PPL = {summary['perplexity']:.4f} +/- {summary['perplexity_error']:.5f}"


def comparison_lines(summary: dict[str, Any]) -> Iterator[str]:
    """Yield the perplexity, KL divergence and token probability statistics against the base model."""

    def mean(name: str) -> str:
        return f"{summary[name]:10.6f} ± {summary[f'{name}_error']:10.6f}"

    def share(name: str) -> str:
        return f"{100 * summary[name]:6.3f} ± {100 * summary[f'{name}_error']:5.3f} %"

    def label(percentile: str) -> str:
        return _PERCENTILE_NAMES.get(percentile) or f"{float(percentile):4.1f}%  "

    yield "====== Perplexity statistics ======"
    yield f"Mean PPL(Q)                   : {mean('perplexity')}"
    yield f"Mean PPL(base)                : {mean('base_perplexity')}"
    yield f"Cor(ln(PPL(Q)), ln(PPL(base))): {100 * summary['correlation']:6.2f}%"
    yield f"Mean ln(PPL(Q)/PPL(base))     : {mean('log_perplexity_ratio')}"
    yield f"Mean PPL(Q)/PPL(base)         : {mean('perplexity_ratio')}"
    yield f"Mean PPL(Q)-PPL(base)         : {mean('perplexity_difference')}"
    yield "\n====== KL divergence statistics ======"
    yield f"Mean    KLD: {mean('kl_divergence')}"
    for percentile, value in summary["kl_divergence_percentiles"].items():
        if percentile not in ("75", "25"):
            yield f"{label(percentile)} KLD: {value:10.6f}"
    yield "\n====== Token probability statistics ======"
    yield f"Mean    Δp: {share('probability_change')}"
    for percentile, value in summary["probability_change_percentiles"].items():
        yield f"{label(percentile)} Δp: {100 * value:6.3f}%"
    yield f"RMS Δp    : {share('rms_probability_change')}"
    yield f"Same top p: {share('same_top_token')}"


def diagnosis_lines(diagnosis: dict[str, Any], compares: bool) -> Iterator[str]:
    """Yield the report of `--diagnose`: the worst tokens, each layer's activation range, and the findings."""

    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    yield f"====== Worst tokens, by {'KL divergence' if compares else 'loss'} ======"
    for worst in diagnosis["worst_tokens"]:
        before, token, expected = (quoted(worst[key]) for key in ("before", "token", "expected"))
        yield f"{worst['badness']:8.3f}  {worst['place']}: after {before} came {token}; the model expected {expected}"

    yield "\n====== Activations ======"
    yield f"{'after':26}{'lowest':>12}{'highest':>12}" + f"{'from base':>12}" * ("base" in diagnosis)
    for point in diagnosis["points"]:
        bounds = "".join(
            f"{'-' if point[key] is None else format(point[key], '.4g'):>12}" for key in ("lowest", "highest")
        )
        distance = "" if point["distance"] is None else f"{point['distance']:.2%}"
        yield f"{point['point']:26}{bounds}{distance:>12}  {point['flag'] or ''}".rstrip()

    yield "\n====== Findings ======"
    if not diagnosis["points"]:
        yield "The model was not run, since its base failed first."
    for subject, findings in (
        ("The model", diagnosis["points"] and diagnosis),
        ("The base model", diagnosis.get("base")),
    ):
        if findings and findings["first_past_f16"]:
            yield f"{subject} first passes f16's range at {findings['first_past_f16']}."
            yield "  That breaks an engine that keeps them in f16. In qvl only the KV cache does: see -ctk and -ctv."
        if findings and findings["first_non_finite"]:
            yield f"{subject} first holds NaN or infinity at {findings['first_non_finite']}."
        if findings and not findings["first_past_f16"] and not findings["first_non_finite"]:
            yield f"{subject} stays finite and within f16's range."
    if diagnosis.get("parts_at"):
        yield f"The two models part ways at {diagnosis['parts_at']}."
    elif diagnosis.get("compared"):
        yield "The two models part ways at no one layer."
    else:
        yield "To compare layers, give --base-model a model of the same shape that answers well."
