"""The screened output layer must pick what exact arithmetic picks, also where int8 alone would not."""

from functools import partial

import pytest
import torch

from graph_proposer.capture.replay import ReplayBackend
from graph_proposer.round.attention.cpu import CpuReader
from graph_proposer.round.operators.cpu import MAX_INT8_INPUTS, CpuOperators, ScreenedMax
from graph_proposer.round.operators.portable import Dense
from tests.support.block_rig import block_simulation
from tests.support.matrix import play_every_scenario
from tests.support.threads import two_threads as two_threads

pytestmark = pytest.mark.slow  # the first use compiles the kernels


def screened(weight):
    layer = ScreenedMax(weight)
    layer.copy.repack()
    return layer


def screenings(call):
    with torch.profiler.profile() as profile:
        call()
    return [event.name for event in profile.events()].count("graph_proposer::screened_max")


def assert_exact(layer, weight, x):
    (score, index), expected = layer(x), (x.double() @ weight.double().T).max(-1)
    assert index.equal(expected.indices)
    torch.testing.assert_close(score.double(), expected.values, atol=1e-4, rtol=1e-5)
    return index


@pytest.mark.parametrize("rows", [1, 3, 4, 5, 15, 48, 49, 100])
@pytest.mark.parametrize("shape", [(1, 5), (130, 37), (3000, 192)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_at_the_sizes_where_tiles_end(dtype, shape, rows):
    weight, x = torch.randn(shape).to(dtype), torch.randn(rows, 1, shape[1]).to(dtype)
    assert_exact(screened(weight), weight, x)


def test_columns_that_int8_cannot_tell_apart():
    weight, x = torch.randn(64) + 1e-2 * torch.randn(2000, 64), torch.randn(30, 64)
    index = assert_exact(screened(weight), weight, x)
    assert (CpuOperators(int8=True).linear_max(Dense(weight))(x)[1] != index).sum() > 15


def narrow_win(winner, x):
    """Each thread meets a column of one weight first, which scores a hair less than `winner`."""
    rival = torch.zeros_like(winner)
    rival[-1] = 0.9999 * (x @ winner) / x[-1]
    weight = rival.repeat(200, 1)
    weight[150] = winner
    assert assert_exact(screened(weight), weight, x[None]) == 150


def test_a_winner_whose_every_weight_rounds_against_it():
    x = torch.randn(256)
    x[0] = 0
    narrow_win(torch.cat([torch.tensor([127.0]), 0.499 * x[1:].sign()]), x)


@pytest.mark.parametrize("small", [0.4, 0.4 / 256], ids=["lost in int8", "lost in int16"])
def test_a_winner_that_lives_on_inputs_which_an_outlier_rounds_away(small):
    x, winner = torch.full((1024,), small), torch.ones(1024)
    x[0], winner[0] = 127, 0
    narrow_win(winner, x)


def test_few_columns_are_read_in_full():
    """They are spoilt after the copy is made, so that one which is read wins."""
    weight, x = torch.randn(4000, 256), torch.randn(1, 256)
    x[0, 0], weight[:, 0] = 50, 0  # an outlier, as real states have
    layer, expected = screened(weight), (x @ weight.T).argmax()
    torch.set_num_threads(1)
    read = 0
    for column in range(len(weight)):
        saved, weight[column] = weight[column].clone(), 1e3 * x[0]
        read += int(layer(x)[1]) == column
        weight[column] = saved
    assert layer(x)[1] == expected and 0 < read < 80


def test_the_first_of_equals_wins_and_junk_rows_pick_a_real_column():
    weight = torch.full((100_001, 2), -2.0)
    weight[60_000:] = -1  # in the runs of both threads. Padding columns score 0
    x = torch.tensor([[1.0, 1.0], [0.0, 0.0], [torch.nan, 1.0], [torch.inf, 1.0]])
    layer = screened(weight)
    assert {tuple(layer(x)[1].tolist()) for _ in range(20)} == {(60_000, 0, 0, 0)}


def test_sums_stay_within_int32_at_the_widest_input():
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, MAX_INT8_INPUTS)
    weight = torch.cat([x * 0.5, x])
    assert screened(weight)(x)[1].tolist() == [2, 3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_new_weights(dtype):
    weight, x, operators = torch.randn(500, 64).to(dtype), torch.randn(17, 64).to(dtype), CpuOperators()
    layer = operators.linear_max(Dense(weight))
    weight.normal_()
    operators.derived.refresh()
    assert screenings(lambda: assert_exact(layer, weight, x)) == 1


def test_layers_that_are_not_screened(monkeypatch):
    weight = torch.ones(2, 8)
    layers = [
        CpuOperators(int8=True).linear_max(Dense(weight)),
        CpuOperators().linear_max(Dense(weight, torch.ones(2))),
    ]
    layers.append(CpuOperators().linear_max(Dense(torch.ones(2, MAX_INT8_INPUTS + 1))))
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    layers.append(CpuOperators().linear_max(Dense(weight)))
    assert not any(isinstance(layer, ScreenedMax) for layer in layers)


def test_dflash_drafts_through_it_as_the_reference_does():
    simulate = partial(block_simulation, "dflash", 3, ReplayBackend(), [4], operators=CpuOperators(), reader=CpuReader)
    assert screenings(simulate)
    play_every_scenario(simulate())
