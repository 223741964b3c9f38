"""The life cycle's transitions, with a set-up that only writes down what it is asked."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest

from graph_proposer.serving.lifecycle import Lifecycle
from graph_proposer.serving.states import Bound, Drafting, HandedOver, Loaded, Unloaded

REAL = SimpleNamespace(is_dummy=False, has_cache=True, is_profile=False)
DUMMY = SimpleNamespace(is_dummy=True, has_cache=True, is_profile=False)
PROFILE = SimpleNamespace(is_dummy=True, has_cache=False, is_profile=True)


class World:
    def __init__(self, hands_over_at=None):
        self.hands_over_at, self.calls, self.events = hands_over_at, [], set()
        self.retired, self.buckets = set(), [1, 4]
        self.live_check = SimpleNamespace(has_failed=False)
        graphs = SimpleNamespace(capture=partial(self.calls.append, "stock's capture"), forget=lambda: None)
        stock = SimpleNamespace(
            graphs=graphs, take_weight_change=lambda: self.has("loaded weights"), syncing=nullcontext
        )
        self.lifecycle = Lifecycle(self, stock)
        self.lifecycle.load()

    def has(self, event):
        happened = event in self.events
        self.events.discard(event)
        return happened

    def move(self, call, state):
        self.calls.append(call)
        return HandedOver(call, "not_run") if call == self.hands_over_at else state

    def load(self):
        return self.move("load", Loaded(heads=None))

    def follow_weights(self, state):
        return self.move("refresh", not self.has("moved weights"))

    def profile(self, state):
        self.calls.append("profile")

    def bind(self, state, *, has_served):
        self.had_served = has_served
        cache = SimpleNamespace(has_moved=lambda: self.has("moved cache"))
        drafter = SimpleNamespace(cache=cache, dispatcher=self)
        return self.move("bind", Bound(state.heads, drafter, None, None, [], self.retired))

    def stock_needs_graphs(self, state):
        return self.has("stock stands by") or (isinstance(state, Drafting) and self.has("a bucket is dropped"))

    def capture(self, state):
        return self.move("capture", Drafting(state, state.drafter, "graphs", []))

    def release(self, state):
        return self.move("release", state.bound)

    def without_graphs_left(self, state):
        return self.move("retire", state)

    def note_late_hand_over(self):
        self.calls.append("stock takes over")

    def calls_for(self, step):
        self.calls.clear()
        self.ours = self.lifecycle.prepare(step)
        return self.calls


@pytest.fixture
def world():
    world = World()
    world.lifecycle.capture()
    return world


def test_a_start_up():
    world = World()
    assert world.calls == ["load"]
    assert world.calls_for(PROFILE) == ["profile"] and world.ours is None
    assert world.calls_for(DUMMY) == ["bind"] and not world.had_served
    world.lifecycle.capture()
    assert world.calls == ["bind", "capture"]
    assert world.calls_for(REAL) == [] and world.ours is world.lifecycle.state


def test_with_no_call_to_capture_the_round_stays_eager():
    world = World()
    assert world.calls_for(REAL) == ["bind"] and world.had_served
    assert world.calls_for(REAL) == [] and isinstance(world.lifecycle.state, Bound)


@pytest.mark.parametrize(
    ("events", "calls"),
    [
        ({"loaded weights"}, ["refresh"]),
        ({"loaded weights", "moved weights"}, ["refresh", "load", "bind", "capture"]),
        ({"moved cache"}, ["bind", "capture"]),
    ],
)
def test_a_change_is_followed_once_before_the_next_round(world, events, calls):
    world.events |= events
    assert world.calls_for(PROFILE) == []  # the cache may be asleep
    assert world.calls_for(REAL) == calls and isinstance(world.lifecycle.state, Drafting)
    assert world.calls_for(REAL) == []


def test_a_new_cache_lets_go_of_the_old_and_waits_to_be_asked_for_graphs(world):
    world.lifecycle.forget_cache()
    assert isinstance(world.lifecycle.state, Loaded)
    assert world.calls_for(DUMMY) == ["bind"]


def test_released_graphs_come_back_only_when_asked_for_and_with_no_new_check(world):
    world.lifecycle.release_graphs()
    assert world.calls[-1] == "release" and world.calls_for(DUMMY) == []
    world.lifecycle.capture()
    world.lifecycle.capture()
    assert world.calls == ["capture", "release", "capture"]


def test_stock_captures_first_if_it_needs_graphs_too():
    world = World()
    world.events.add("stock stands by")
    world.lifecycle.capture()
    assert world.calls == ["load", "bind", "stock's capture", "capture"]


def test_if_a_bucket_is_dropped_the_capture_starts_over_with_stock():
    world = World()
    world.events.add("a bucket is dropped")
    world.lifecycle.capture()
    assert world.calls == ["load", "bind", "capture", "release", "stock's capture", "capture"]


@pytest.mark.parametrize("move", ["load", "bind", "capture"])
def test_a_hand_over_is_for_good(move):
    world = World(hands_over_at=move)
    world.lifecycle.capture()
    assert world.calls[-2:] == [move, "stock's capture"]
    world.events |= {"loaded weights", "moved weights"}
    world.lifecycle.forget_cache()
    assert world.calls_for(REAL) == []
    assert world.ours is None and world.lifecycle.state == HandedOver(move, "not_run")


def test_stock_takes_over_once_the_last_graph_is_retired_and_captures_when_vllm_next_asks(world):
    world.hands_over_at, world.buckets = "retire", [4]
    world.retired.add(1)
    assert world.calls_for(REAL) == []
    world.retired.add(4)
    world.buckets = []
    assert world.calls_for(REAL) == ["retire", "stock takes over"] and world.ours is None
    assert world.calls_for(REAL) == []
    world.lifecycle.capture()
    assert world.calls == ["stock's capture"]


def test_shutdown_lets_go_of_everything(world):
    world.lifecycle.shut_down()
    assert world.lifecycle.state == Unloaded()
