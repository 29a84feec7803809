"""Why a trained copy may not be called hardened."""

from collections.abc import Iterator

from uapforge.intervals import wilson
from uapforge.pipelines.checks import attack_doubt
from uapforge.schemas.options import Hardening
from uapforge.schemas.results import Diagnostic, Result

_MEMORISED_FROM = 0.99
_KEEP_MORE = "Give more images, a smaller xi or a higher harden.clean_weight"


def of_answers(limits: Hardening, before: Result, after: Result, changed: float) -> Iterator[Diagnostic]:
    old, new = before.clean_accuracy, after.clean_accuracy
    if old is None or new is None:
        if changed > limits.max_changed_answers:
            message = (
                f"The copy changes {changed:.1%} of the clean answers; {limits.max_changed_answers:.1%} is allowed."
            )
            yield Diagnostic.of("answers_changed", message, f"{_KEEP_MORE}, or raise harden.max_changed_answers.")
    elif round(old - new, 9) > limits.max_accuracy_loss:
        message = f"Accuracy fell from {old:.1%} to {new:.1%}; {100 * limits.max_accuracy_loss:g} points are allowed."
        remedy = f"{_KEEP_MORE}, or raise harden.max_accuracy_loss."
        if old >= _MEMORISED_FROM:
            memorised = "If the original was trained on these images, that overstates the loss"
            remedy = f"{memorised}: give others as eval_dataset. {remedy}"
        yield Diagnostic.of("accuracy_fell", message, remedy)


def of_attacks(before: Result, after: Result, transferred: float) -> Iterator[Diagnostic]:
    """`transferred` is the rate of the original's δ on the copy, which needs none of the copy's gradients."""
    remedy = "Do not read the copy's rate as robustness."
    if after.gradients_from != "model":
        message = "The copy's gradients lead nowhere, where the original's did."
        yield Diagnostic.of("masked_gradients", message, remedy)
    elif transferred > after.ci95[1]:
        message = f"The original's δ fools the copy on {transferred:.1%}, more than the δ fitted on the copy does."
        yield Diagnostic.of("masked_gradients", message, remedy)
    elif doubt := attack_doubt([after]):
        yield Diagnostic.of("weak_attack", f"On the copy, {doubt.rstrip('.')}.", remedy)
    if max(after.ci95[1], wilson(transferred, after.images)[1]) >= before.ci95[0]:
        message = f"The copy is not clearly harder to fool than the original, on {after.images:,} images."
        yield Diagnostic.of("no_gain", message, "Raise the budget, or score on more images.")
