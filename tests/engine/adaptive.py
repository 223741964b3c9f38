"""Adaptive verification on costs that a test sets, so that no timing decides how many drafts are verified."""

ADAPTIVE = {"enable_adaptive_verification": True}


def set_costs(worker, of_a_draft):
    """A request's step costs 1."""
    draft_curve = [(size, size * (1 - of_a_draft)) for size in (1, 2)]
    verify_curve = [(size, size * of_a_draft) for size in (1, 2)]
    worker.model_runner.adaptive_verification.set_cost_curves(draft_curve, verify_curve)
