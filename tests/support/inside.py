"""Ways into a worker's speculator, which may be ours or stock's."""

from graph_proposer.serving.lifecycle import HandedOver


def state_of(speculator):
    return speculator.lifecycle.state if hasattr(speculator, "lifecycle") else None


def dispatcher_of(speculator):
    drafter = getattr(state_of(speculator), "drafter", None)
    return drafter and drafter.dispatcher


def head_of(speculator):
    return dispatcher_of(speculator).round.head


def attentions_of(speculator):
    return state_of(speculator).heads.draft.attentions


def hand_over_of(speculator):
    state = state_of(speculator)
    return state.reason if isinstance(state, HandedOver) else None


def set_up_again(worker):
    """As at start-up, from the loaded weights on."""
    with worker.model_runner.draft_context():
        speculator = worker.model_runner.speculator
        speculator.lifecycle.state = speculator.start_up.load()
        speculator.capture()
