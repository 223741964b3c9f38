"""The parity matrix: scenarios that every backend, reader and set of operators must pass."""

from hypothesis import strategies as st

from tests.support.rig import MAX_NUM_REQS


def every_batch_size(sim):
    """Each bucket, the sizes between and the sizes above, with a small batch after each large one."""
    requests = sim.started(*range(2, 2 + MAX_NUM_REQS))
    for size in (10, 1, 8, 5, 9, 2, 7, 3, 6, 4):
        chosen = sim.random.sample(requests, size)
        sim.step(*(request.verify(sim.k, sim.random.randint(0, sim.k)) for request in chosen))


def every_accepted_count(sim):
    first, second = sim.started(5, 9)
    for accepted in range(sim.k + 1):
        sim.step(first.verify(sim.k, accepted), second.verify(sim.k, sim.k - accepted))


def fewer_drafts_than_k(sim):
    first, second = sim.started(7, 3)
    for drafts in range(sim.k):
        sim.step(first.verify(drafts, drafts), second.verify(sim.k, 0))
    sim.step(second.verify(0, 0), first.verify(0, 0))


def block_boundaries(sim):
    """Contexts that end before, on and after a block's edge, and tails that straddle it."""
    requests = sim.started(*(sim.block_size + offset for offset in (-2, -1, 0)))
    for accepted in (0, 0, sim.k, 1):
        sim.step(*(request.verify(sim.k, accepted) for request in requests))


def the_length_limit(sim):
    longest, neighbour = sim.started(sim.max_model_len - sim.k - 2, 4)
    sim.step(longest.verify(sim.k, 0), neighbour.verify(sim.k, 1))
    sim.step(neighbour.verify(sim.k, 0), longest.verify(sim.k, sim.k))
    assert longest.length == sim.max_model_len
    sim.started(sim.max_model_len)


def short_prompts(sim):
    """One token, and every length up to and past the k + 1 that looks like a decode."""
    for length in range(1, sim.k + 3):
        (request,) = sim.started(length)
        sim.step(request.verify(sim.k, length % (sim.k + 1)))


def chunked_prefill_beside_decodes(sim):
    (decoding,) = sim.started(6)
    for chunk in (1, sim.k + 1, sim.block_size + 1):
        request = sim.request(2 * chunk + 1)
        sim.step(request.prefill(chunk), wants_drafts=False)
        sim.step(decoding.verify(sim.k, 0), request.prefill(chunk))
        sim.step(request.prefill(), decoding.verify(sim.k, 1))  # one token, which runs as a decode
        sim.step(request.verify(sim.k, sim.k), decoding.verify(sim.k, 0), wants_drafts=False)
        sim.step(request.verify(sim.k, 0))
        sim.finish(request)


SCENARIOS = [
    every_batch_size,
    every_accepted_count,
    fewer_drafts_than_k,
    block_boundaries,
    the_length_limit,
    short_prompts,
    chunked_prefill_beside_decodes,
]

# A batch is a list of (seat, size, accepted): requests come and go in the seats, in any order.
_row = st.tuples(st.integers(0, MAX_NUM_REQS - 1), st.integers(1, 40), st.integers(0, 5))
SCHEDULES = st.lists(st.lists(_row, min_size=1, max_size=6, unique_by=lambda row: row[0]), min_size=4, max_size=10)


def play(sim, schedule):
    seats = {}
    for batch in schedule:
        rows = []
        for seat, size, accepted in batch:
            if seat in seats and (seats[seat].length + sim.k >= sim.max_model_len or size == 40):
                sim.finish(seats.pop(seat))
            if seat not in seats:
                seats[seat] = sim.request(size)
            request = seats[seat]
            if request.length < request.prompt_len:
                rows.append(request.prefill(size if accepted < 4 else 1 + size // 2))
            else:
                drafts = sim.k if size % 4 else size % (sim.k + 1)
                rows.append(request.verify(drafts, min(accepted, drafts)))
        sim.step(*rows)


def play_every_scenario(simulation):
    blocks = simulation.free_blocks
    for scenario in SCENARIOS:
        simulation.rig.wipe()
        simulation.free_blocks = list(blocks)
        scenario(simulation)
