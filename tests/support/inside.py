"""Ways into a worker's speculator, which may be ours or stock's."""

from dataclasses import replace

from graph_proposer.serving.options import Options
from graph_proposer.serving.states import HandedOver


def state_of(speculator):
    return speculator.proposer.lifecycle.state if hasattr(speculator, "proposer") else None


def dispatcher_of(speculator):
    drafter = getattr(state_of(speculator), "drafter", None)
    return drafter and drafter.dispatcher


def head_of(speculator):
    return dispatcher_of(speculator).round.head


def attentions_of(speculator):
    return state_of(speculator).heads.module.attentions


def hand_over_of(speculator):
    state = state_of(speculator)
    return state.reason if isinstance(state, HandedOver) else None


def settings_with(speculator, **options):
    """The speculator's settings, with these speculator_options in place of its own."""
    return replace(speculator.proposer.setup.settings, options=Options.parse(options))


def set_up_again(worker):
    """As at start-up, from the loaded weights on."""
    with worker.model_runner.draft_context():
        speculator = worker.model_runner.speculator
        speculator.proposer.lifecycle.load()
        speculator.capture()


def skip_first_checks(speculator):
    """From now on our round drafts every step that no audit takes, as in a server that has run for a while.

    Otherwise stock would draft the first steps, and those after an update, and a test would hold stock to itself.
    """
    if hasattr(speculator, "proposer"):
        live_check = speculator.proposer.setup.live_check
        live_check.series = None
        live_check.begin = lambda: None
